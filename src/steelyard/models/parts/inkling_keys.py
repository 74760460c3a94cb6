"""The config keys of Inkling 2: their defaults, and their other spellings."""

from steelyard.models.config import Config

DEFAULTS = {
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "hidden_size": 2304,
    "num_hidden_layers": 24,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "swa_num_attention_heads": 24,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 128,
    "sliding_window_size": 1024,
    "d_rel": 16,
    "rel_extent": 1024,
    "log_scaling_n_floor": 8192,
    "log_scaling_alpha": 0.1,
    "qk_l2_clip_threshold": 22.627416997969522,
    "rel_l2_clip_threshold": 8.0,
    "conv_kernel_size": 4,
    "moe_intermediate_size": 1152,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "route_scale": 8.0,
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "final_logit_softcapping": 30.0,
    "n_layers_per_attn_res_block": 6,
    "loop_layer_index_start": 6,
    "loop_layer_index_end": 18,
    "loop_num_passes": 3,
    "loop_gate_rank": 64,
    "eos_token_id": 200006,
}

_ALIASES = {
    "sliding_window_size": "sliding_window",
    "n_routed_experts": "num_local_experts",
    "conv_kernel_size": "sconv_kernel_size",
    "max_position_embeddings": "model_max_length",
    "moe_intermediate_size": "intermediate_size",
    "route_scale": "routed_scaling_factor",
}
_LOOP = {
    "loop_layer_index_start": "core_start",
    "loop_layer_index_end": "core_end",
    "loop_num_passes": "num_passes",
    "loop_gate_rank": "gate_rank",
}
# The release's own code reads these, and `transformers` knows only these values.
_FIXED = {
    "q_bias": False,
    "o_bias": False,
    "n_shared_experts": 0,
    "use_value_norm_no_gamma": True,
    "attn_res_normalize_values": True,
}


def with_usual_keys(config: Config) -> Config:
    for key, value in _FIXED.items():
        config.require(key, value, "that is all that `transformers` defines")
    loop = config.section("loop_config")
    from_loop = {key: loop.count(inner) for key, inner in _LOOP.items() if loop.has(inner)}
    # The experts' activation is fixed, whatever hidden_act says.
    return config.with_aliases(**_ALIASES).with_values(**from_loop, hidden_act="silu")

"""Nemotron-H as llama.cpp writes it: under one architecture name with experts, and another without."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import LAYER_NORM_EPSILON, RMS_EPSILON, Gguf, size_by_layer
from steelyard.models.parts.recurrent import ATTENTION, RECURRENT, quotient

_EPSILON_KEYS = RMS_EPSILON, LAYER_NORM_EPSILON  # the converter files it under the second, though the norms are RMS

MAMBA_MODULES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_MIXER = (
    MAMBA_MODULES
    | {
        "q_proj": "attn_q",
        "k_proj": "attn_k",
        "v_proj": "attn_v",
        "o_proj": "attn_output",
        "gate": "ffn_gate_inp",
        "gate.e_score_correction_bias": "exp_probs_b.bias",
        "fc1_latent_proj": "ffn_latent_down",
        "fc2_latent_proj": "ffn_latent_up",
    }
    | {
        f"{where}{matrix}_proj": f"ffn_{matrix}{suffix}"
        for matrix in ("up", "down")
        for where, suffix in {"": "", "experts.{}.": "_exps", "shared_experts.": "_shexp"}.items()
    }
)
_MODULES = {
    "backbone.embeddings": "token_embd",
    "backbone.norm_f": "output_norm",
    "norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
} | {f"mixer.{module}": name for module, name in _MIXER.items()}


def _read(keys: Config, feed_forward: str = "mlp") -> dict[str, Any]:
    widths = size_by_layer(keys, "feed_forward_length")
    kv_heads = size_by_layer(keys, "attention.head_count_kv")
    layers = zip(widths, kv_heads, strict=True)
    return {
        "layers_block_type": [feed_forward if width else ATTENTION if heads else RECURRENT for width, heads in layers],
        "layer_norm_epsilon": keys.number(keys.first(*_EPSILON_KEYS)),
        "num_attention_heads": keys.count("attention.head_count"),
        "num_key_value_heads": max(kv_heads, default=0),
        "head_dim": keys.count("attention.key_length"),
        "intermediate_size": max(widths, default=0),
        "mamba_num_heads": keys.count("ssm.time_step_rank"),
        "mamba_head_dim": quotient(keys, "ssm.inner_size", "ssm.time_step_rank"),
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in keys.names),
        "mlp_bias": any(name.endswith((".ffn_up.bias", ".ffn_up_shexp.bias")) for name in keys.names),
    }


def _read_with_experts(keys: Config) -> dict[str, Any]:
    return _read(keys, "moe") | {
        "n_routed_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.count("moe_latent_size", 0, least=0) or None,
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "n_group": keys.count("expert_group_count", 1),
        "topk_group": keys.count("expert_group_used_count", 1),
    }


DIALECTS = (
    Gguf("nemotron_h", _read, _MODULES, epsilon_keys=_EPSILON_KEYS),
    Gguf("nemotron_h_moe", _read_with_experts, _MODULES, epsilon_keys=_EPSILON_KEYS),
)

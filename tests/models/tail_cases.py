"""Tiny models of the long tail: the families that are another's blocks, rearranged or under other names."""

import functools

from models.attention_cases import FULL, SLIDING
from models.relative_cases import GRANITE, randomised_model

BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"sliding_window": 16, "layer_types": [SLIDING, FULL]}
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 256}
OLMO3_ROPES = {FULL: YARN, SLIDING: {"rope_type": "default", "rope_theta": 5e5}}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
GROUPED = {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
DENSE_FIRST = {"first_k_dense_replace": 1}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
LLAMA4 = {"head_dim": 16, "num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 96}
# The chunk is no whole number of pages, and the epsilon shows whether the norm of q and k comes after RoPE's magnitude.
SHORT_CHUNKS = {
    "attention_chunk_size": 20,
    "no_rope_layer_interval": 2,
    "floor_scale": 3,
    "attn_scale": 0.5,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 0.05,
    "rope_parameters": YARN | {"factor": 512.0},
}
SHARED = GRANITE | {"num_local_experts": 6, "intermediate_size": 24, "shared_intermediate_size": 40}
MAMBA = {
    "layer_types": ["linear_attention", FULL],
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
NO_EXPERTS = {"num_local_experts": 0, "intermediate_size": 40}
CONVOLUTION = {"layer_types": ["conv", FULL]}
LFM3 = {"head_dim": 32, "num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL], "sliding_window": 16}
LAGUNA = QWEN_EXPERTS | WINDOW | {"head_dim": 32, "layer_types": [FULL, SLIDING], "moe_routed_scaling_factor": 2.5}
LAGUNA_ROPES = {FULL: YARN | {"partial_rotary_factor": 0.5}, SLIDING: {"rope_type": "default", "rope_theta": 1e3}}
GLIMMER = {"head_dim": 32, "sliding_window": 16, "qk_scale_factor": 1.5, "output_multiplier": 0.7}
GLM5 = LATENT | GROUPED | DENSE_FIRST | {"index_topk": 24, "index_n_heads": 8, "index_head_dim": 32}
GLM5_NEXT = GLM5 | {"qk_rope_head_dim": 0, "swiglu_limit": 0.8, "rms_norm_eps": 0.05, "index_n_heads": 32}
GLM5_NEXT |= {"layer_types": ["linear_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]}
KIMI_DELTA = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -3.0}
GLM5_NEXT_UNUSUAL = {
    "num_hidden_layers": 3,
    "layer_types": [FULL, "indexed_attention", "linear_attention"],
    "mlp_layer_types": ["sparse", "dense", "sparse"],
    "index_topk_pattern": "FSS",
    "index_kpool": 3,
    "index_kpool_always_select_tail": False,
    "linear_num_heads": 2,
    "linear_head_dim": 24,
    "linear_conv_kernel_dim": 2,
    "linear_lower_bound": None,
    "hc_mult": 3,
    "hidden_act": "gelu",
    "attention_bias": True,
}
MIMO = {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}
MIMO |= {"moe_intermediate_size": 24, "sliding_window_size": 16}
MIMO_UNUSUAL = (
    GROUPED | WINDOW | {"n_shared_experts": None, "sliding_window_size": None, "rope_parameters": LAGUNA_ROPES}
)
MIMO_UNUSUAL |= {"v_head_dim": 48, "attention_value_scale": None, "attention_bias": True, "num_key_value_heads": 2}
MINIMAX = {"head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 24}
MINIMAX |= {"dense_intermediate_size": 96, "shared_intermediate_size": 24}
MINIMAX_BLOCKS = {
    "sparse_attention_freq": [0, 1],
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 16,
    "sparse_block_size": 8,
    "sparse_topk_blocks": 6,
    "sparse_local_block": 1,
}
MINIMAX_RELEASED = {"sparse_attention_config": MINIMAX_BLOCKS, "moe_layer_freq": [0, 1], "partial_rotary_factor": 0.5}
MINIMAX_RELEASED |= {"rotary_dim": 16}
MINIMAX_UNUSUAL = {"layer_types": ["indexed_attention", "minimax_m3_sparse"], "rope_parameters": YARN}
MINIMAX_UNUSUAL |= {"index_n_heads": 2, "index_head_dim": 40, "index_block_size": 5, "index_topk_blocks": 14}
MINIMAX_UNUSUAL |= {"index_local_blocks": 0, "swiglu_limit": 1.5, "shared_intermediate_size": 40}

# A family's first case is the one that CI runs.
CASES = {
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", WINDOW | {"rope_parameters": OLMO3_ROPES}),
    "olmoe": ("olmoe", EXPERTS),
    "flex-olmo": ("flex_olmo", EXPERTS | {"norm_topk_prob": True}),
    "seed-oss": ("seed_oss", BIASES | {"head_dim": 32, "attention_out_bias": True}),
    "qwen2-moe": (
        "qwen2_moe",
        QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": 16, "mlp_only_layers": [0]},
    ),
    "qwen2-moe-plain": ("qwen2_moe", QWEN_EXPERTS),
    "glm-9b": ("glm", {"head_dim": 32}),
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4-flash": ("glm4_moe_lite", LATENT | GROUPED | DENSE_FIRST),
    "llama4": ("llama4_text", LLAMA4 | SHORT_CHUNKS | {"moe_layers": [0], "attention_bias": True}),
    "llama4-wrapped": ("llama4", LLAMA4 | {"num_hidden_layers": 4, "interleave_moe_layer_step": 2}),
    "cohere": ("cohere", {"logit_scale": 0.7}),
    "cohere2": ("cohere2", {"num_hidden_layers": 4, "sliding_window": 16, "logit_scale": 0.7, "rotary_pct": 1.0}),
    "gemma": ("gemma", {"head_dim": 32, "hidden_act": "gelu"}),
    "vaultgemma": ("vaultgemma", WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0}),
    "arcee": ("arcee", BIASES),
    "ernie": ("ernie4_5", {"head_dim": 32, "use_bias": True}),
    "helium": ("helium", BIASES | {"head_dim": 16}),
    "cwm": ("cwm", {"head_dim": 32, "bos_token_id": 1, "sliding_window": 16, "mlp_bias": True}),
    "exaone": ("exaone", {}),
    "exaone4": ("exaone4", {"sliding_window": 16, "sliding_window_pattern": 2}),
    "internlm3": ("internlm3", BIASES | {"head_dim": 32}),
    "iquestcoder": ("iquestcoder", {"head_dim": 32}),
    "hyperclovax": ("hyperclovax", GRANITE | BIASES),
    "dots1": ("dots1", GROUPED | DENSE_FIRST),
    "solar": ("solar_open", GROUPED | {"head_dim": 32, "attention_bias": True, "partial_rotary_factor": 1.0}),
    "youtu": ("youtu", LATENT),
    "sarvam": ("sarvam_mla", LATENT | GROUPED | {"q_lora_rank": None}),
    "granite-shared": ("granitemoeshared", SHARED),
    "granite4": ("granitemoehybrid", SHARED | MAMBA),
    "granite4-dense": ("granitemoehybrid", SHARED | MAMBA | NO_EXPERTS),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 48, "conv_bias": True}),
    "lfm2-plain": ("lfm2", CONVOLUTION | {"block_multiple_of": 48}),
    "lfm2-moe": ("lfm2_moe", CONVOLUTION | EXPERTS | {"moe_intermediate_size": 24, "num_dense_layers": 1}),
    "lfm3": ("lfm3", LFM3),
    "lfm3-plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    "laguna": ("laguna", LAGUNA | {"num_attention_heads_per_layer": [4, 8], "rope_parameters": LAGUNA_ROPES}),
    "laguna-per-element": ("laguna", LAGUNA | {"gating": "per-element"}),
    "glimmer": ("muse_glimmer", GLIMMER | {"final_logit_softcapping": 3.0}),
    "glimmer-yarn": ("muse_glimmer", GLIMMER | {"rope_parameters": YARN, "rms_norm_eps": 0.05, "attention_bias": True}),
    "glm5": ("glm_moe_dsa", GLM5 | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
    "glm5-one-indexer": ("glm_moe_dsa", GLM5 | {"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    "glm5-next": ("glm5_next", GLM5_NEXT | {"index_kpool": 4, "linear_attn_config": KIMI_DELTA, "mla_use_nope": True}),
    "glm5-next-unusual": ("glm5_next", GLM5_NEXT | GLM5_NEXT_UNUSUAL),
    "mimo": ("mimo_v2_flash", MIMO),
    "mimo-unusual": ("mimo_v2_flash", MIMO | MIMO_UNUSUAL),
    "minimax-m3": ("minimax_m3_vl", MINIMAX | MINIMAX_RELEASED),
    "minimax-m3-text": (
        "minimax_m3_vl_text",
        MINIMAX | MINIMAX_UNUSUAL,
    ),
}
LLAMA4_TOWER = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "image_size": 28}
TOWERS = {
    "llama4": LLAMA4_TOWER | dict.fromkeys(("intermediate_size", "projector_input_dim", "projector_output_dim"), 8),
    "muse_glimmer": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "minimax_m3_vl": {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1},
    "glm5_next": {"depth": 0, "num_heads": 1}
    | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"), 8),
}

ADAPTERS = {
    "muse_glimmer": {"out_hidden_size": 32, "projector_hidden_size": 8},
    "minimax_m3_vl": {"projector_hidden_size": 8},
}
# Those that the converter knows, without the windows and biases that it drops.
CONVERTIBLE = (
    "olmo2",
    "olmo3",
    "olmoe",
    "seed-oss",
    "qwen2-moe-plain",
    "glm4",
    "glm4-flash",
    "llama4-wrapped",
    "cohere",
    "cohere2",
    "gemma",
    "arcee",
    "ernie",
    "dots1",
    "solar",
    "granite-shared",
    "granite4",
    "granite4-dense",
    "lfm2-plain",
    "lfm2-moe",
    "lfm3",
    "laguna",
    "laguna-per-element",
    "glimmer",
    "glm5",
    "glm5-next",
    "mimo",
    "minimax-m3",
)
# What the converter reads in a released config. With an unknown type it reads the file as it is.
RELEASED_KEYS = {
    "mimo": {"model_type": "unknown", "hybrid_layer_pattern": [0, 1], "topk_method": "noaux_tc", "rope_parameters": {}}
    | {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 48, "swa_v_head_dim": 32},
    "minimax-m3": MINIMAX_RELEASED
    | {"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "n_shared_experts": 1, "scoring_func": "sigmoid"},
}
# Each family's first case.
FAMILIES = {family: case for case, (family, _) in reversed(CASES.items()) if family not in TOWERS}
FAMILIES["muse_glimmer_text"] = "glimmer"  # which has no head but in its wrapper
FAMILIES["glm5_next_text"] = "glm5-next"  # likewise


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    family, options = CASES[case]
    model = randomised_model(family, options, TOWERS, **ADAPTERS.get(family, {}))
    for name, weight in model.named_parameters():
        if family.startswith("minimax_m3") and "norm" in name:
            weight -= 1  # these scale by 1 + weight
    return model

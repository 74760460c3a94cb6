"""The LFM families as llama.cpp writes them: LFM2 without experts and with them, and LFM3."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import RMS_EPSILON, Gguf, expert_keys, hybrid_keys, per_layer

_MODULES = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
} | {
    f"feed_forward.{where}{module}": f"ffn_{matrix}{suffix}"
    for module, matrix in {"w1": "gate", "w3": "up", "w2": "down"}.items()
    for where, suffix in {"": "", "experts.{}.": "_exps"}.items()
}


_THIRD_MODULES = _MODULES | {
    "model.embedding_norm": "output_norm",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


def _read(keys: Config) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0, "this family has no window")
    return hybrid_keys(keys, "conv") | {
        "norm_eps": keys.number(RMS_EPSILON),
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # the converter has done it
    }


def _read_with_experts(keys: Config) -> dict[str, Any]:
    routing = {
        "num_experts": keys.count("expert_count"),
        "num_dense_layers": keys.count("leading_dense_block_count", 0, least=0),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in keys.names),
    }
    return _read(keys) | expert_keys(keys, "moe_intermediate_size", sigmoid=True) | routing


def _read_third(keys: Config) -> dict[str, Any]:
    """Proportional RoPE is stored as divisors, so its settings here are plain."""
    plain = hybrid_keys(keys, "conv")
    windowed = per_layer(keys, "attention.sliding_window_pattern")
    kinds = zip(plain["layer_types"], windowed, strict=False)
    near = {"rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    return plain | {
        "layer_types": ["sliding_attention" if window else kind for kind, window in kinds],
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": {"full_attention": plain["rope_parameters"], "sliding_attention": near},
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in keys.names,
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in keys.names),
    }


DENSE = Gguf("lfm2", _read, _MODULES)
SPARSE = Gguf("lfm2moe", _read_with_experts, _MODULES)
THIRD = Gguf("lfm3", _read_third, _THIRD_MODULES)

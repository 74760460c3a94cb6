"""Laguna as llama.cpp writes it."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, expert_keys, per_layer, window_keys
from steelyard.models.gguf.rope import rope_keys


def _ropes(keys: Config, head_size: int) -> dict[str, Any]:
    """The windowed layers' RoPE is never scaled."""
    full = rope_keys(keys)
    return {
        "full_attention": full | {"partial_rotary_factor": keys.count("rope.dimension_count", head_size) / head_size},
        "sliding_attention": {
            "rope_theta": keys.number("rope.freq_base_swa", full["rope_theta"]),
            "partial_rotary_factor": keys.count("rope.dimension_count_swa", head_size) / head_size,
        },
    }


def _read(keys: Config) -> dict[str, Any]:
    """Only the gate's shape says whether it has a channel for each head."""
    heads = per_layer(keys, "attention.head_count")
    head_size = keys.count("attention.key_length")
    keys.require("attention.value_length", head_size, "values are as wide as keys in this family")
    keys.require("expert_weights_norm", True, "this family always normalizes its experts' weights")
    dense = keys.count("leading_dense_block_count", least=0)
    gate = keys.headers.get("blk.0.attn_gate.weight")
    return expert_keys(keys, "moe_intermediate_size", sigmoid=True) | {
        "num_attention_heads_per_layer": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv"),
        "head_dim": head_size,
        "gating": "per-element" if gate and gate.shape[0] > max(heads) else "per-head",
        **window_keys(keys, 4, full_first=True),
        "rope_parameters": _ropes(keys, head_size),
        "intermediate_size": keys.count("feed_forward_length"),
        "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(len(heads))],
        "num_experts": keys.count("expert_count"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "moe_routed_scaling_factor": keys.number("expert_weights_scale", 1),
    }


GGUF = Gguf("laguna", _read, {"self_attn.g_proj": "attn_gate"})

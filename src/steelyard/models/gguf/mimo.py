"""MiMo as llama.cpp writes it."""

from typing import Any

from steelyard.models.config import Config
from steelyard.models.gguf import Gguf, expert_keys, per_layer
from steelyard.models.gguf.rope import rope_keys

_KV_HEADS = "attention.head_count_kv"


def _kv_heads(keys: Config, windowed: list[int], kind: int) -> int:
    """The KV heads of one kind of layer, or 1 if there is no such layer."""
    counts = {count for count, each in zip(per_layer(keys, _KV_HEADS), windowed, strict=True) if each == kind}
    if len(counts) > 1:
        raise keys.refuse(_KV_HEADS, "the same in all windowed layers, and in all the others")
    return max(counts, default=1)


def _read(keys: Config) -> dict[str, Any]:
    """No key says which layers have experts, but their tensors do."""
    windowed = per_layer(keys, "attention.sliding_window_pattern")
    head_size = keys.count("attention.key_length")
    full = rope_keys(keys) | {"partial_rotary_factor": keys.count("rope.dimension_count") / head_size}
    sliding = full | {"rope_theta": keys.number("rope.freq_base_swa", 10000)}
    sparse = [f"blk.{index}.ffn_gate_inp.weight" in keys.names for index in range(len(windowed))]
    return expert_keys(keys, "moe_intermediate_size", sigmoid=True) | {
        "num_attention_heads": keys.count("attention.head_count"),
        "num_key_value_heads": _kv_heads(keys, windowed, 0),
        "swa_num_key_value_heads": _kv_heads(keys, windowed, 1),
        "head_dim": head_size,
        "v_head_dim": keys.count("attention.value_length"),
        "attention_value_scale": keys.number("attention.value_scale", 1),
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in windowed],
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "intermediate_size": keys.count("feed_forward_length"),
        "mlp_layer_types": ["sparse" if each else "dense" for each in sparse],
        "routed_scaling_factor": keys.number("expert_weights_scale", 0, above=-1) or 1,  # 0 means unset
    }


GGUF = Gguf("mimo2", _read, {"self_attn.sinks": "attn_sinks.weight", "self_attn.qkv_proj": "attn_qkv"})

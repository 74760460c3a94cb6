"""Gemma 4's attention, which differs from layer to layer: in window, RoPE, head size, KV heads and whose cache."""

from dataclasses import replace
from functools import cache

from steelyard.blocks.attention import Attention
from steelyard.models import gemma2
from steelyard.models.config import Config
from steelyard.models.parts.dense import Parts, layer_windows
from steelyard.models.parts.rope import kind_rope

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER = ("head_dim", "num_key_value_heads")


def first_kv_shared_layer(config: Config) -> int:
    """The first layer without a KV cache. From it on, each reads that of the last layer of its kind that has one."""
    return config.layers - config.count("num_kv_shared_layers", 0, least=0, most=config.layers - 1)


def attentions(config: Config) -> list[Attention]:
    windows = layer_windows(config, lambda index: (index + 1) % 6 != 0)
    windows[-1] = None  # whatever layer_types says, as in `transformers`
    overrides = _overrides(config, windows)
    first_shared = first_kv_shared_layer(config)

    @cache
    def parts_of(windowed: bool, head_dim: int, kv_heads: int) -> Parts:
        kind = "sliding_attention" if windowed else "full_attention"
        layer_config = kind_rope(config, kind, _ROPES)
        layer_config = layer_config.with_values(head_dim=head_dim, num_key_value_heads=kv_heads)
        if windowed:
            layer_config = replace(layer_config, names=())  # a GGUF's stored divisors are for the full layers
        return Parts(layer_config)

    layers: list[Attention] = []
    lenders: dict[int | None, Attention] = {}
    for index, window in enumerate(windows):
        sizes = config.with_values(**overrides.get(index, {}))
        parts = parts_of(window is not None, *(sizes.count(key) for key in _PER_LAYER))
        block = gemma2.attention(parts, f"model.layers.{index}", window, head_norms=True)
        if index < first_shared:
            k_is_v = window is None and config.flag("attention_k_eq_v")
            block = replace(block, qkv=block.qkv[:2] if k_is_v else block.qkv, v_norm_eps=parts.eps)
            lenders[window] = block
        elif (lender := lenders.get(window)) and lender.cache.heads == block.cache.heads:
            block = replace(block, qkv=block.qkv[:1], k_norm=None, cache=lender.cache)
        else:
            raise config.refuse(
                "num_kv_shared_layers", f"small enough that layer {index} has a KV cache of its shape to share"
            )
        layers.append(block)
    return layers


def _overrides(config: Config, windows: list[int | None]) -> dict[int, dict[str, int]]:
    """Each layer's own sizes: `per_layer_config`, or the older keys that `transformers` turns into it."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return {index: full for index, window in enumerate(windows) if window is None}
    listed = config.section("per_layer_config")
    overrides = {}
    indices = {str(index): index for index in range(config.layers)}
    for key in listed.values:
        sizes = listed.section(key)
        index = indices.get(key.lstrip("0") or "0")
        if index is None or sizes.values.keys() - _PER_LAYER:
            raise listed.refuse(key, f"the index of a layer, with no keys but {' and '.join(_PER_LAYER)}")
        overrides[index] = {name: sizes.count(name) for name in sizes.values}
    return overrides

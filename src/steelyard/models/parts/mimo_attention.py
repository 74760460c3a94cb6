"""MiMo's attention. Its windowed layers have sinks, more KV heads and a RoPE of their own."""

from dataclasses import replace

from steelyard.blocks.attention import Attention
from steelyard.models.config import Config
from steelyard.models.parts.dense import Parts
from steelyard.models.parts.rope import kind_rope, rope_settings
from steelyard.spec.weights import Axis, Linear, Weight

_TURNED = 0.334
_ROPES = {"full_attention": {"rope_theta": 5e6}, "sliding_attention": {"rope_theta": 1e4}}
_IGNORED = "`transformers` ignores this key"


def layer_parts(config: Config, windowed: bool) -> Parts:
    """The parts of one kind of layer. Where the released config repeats a setting under its own key, it must agree."""
    own = kind_rope(config, "sliding_attention" if windowed else "full_attention", _ROPES)
    own = own.with_values(rope_theta=None, partial_rotary_factor=None)
    if rope_settings(own).values["rope_type"] in (None, "default"):
        own = own.with_values(partial_rotary_factor=_TURNED)
    rope = rope_settings(own)
    config.require("swa_rope_theta" if windowed else "rope_theta", rope.number("rope_theta"), _IGNORED)
    config.require("partial_rotary_factor", rope.number("partial_rotary_factor", 1), _IGNORED)
    config.require("add_swa_attention_sink_bias" if windowed else "add_full_attention_sink_bias", windowed, _IGNORED)
    if windowed:
        for key in ("num_attention_heads", "head_dim", "v_head_dim"):
            config.require(f"swa_{key}", config.count(key), _IGNORED)
        kv_heads = config.count("swa_num_key_value_heads", 2 * config.count("num_key_value_heads"))
        own = own.with_values(num_key_value_heads=kv_heads)
    return Parts(own, partial_rope=True)


def attention(parts: Parts, layer: str, window: int | None) -> Attention:
    config = parts.config
    name = f"{layer}.self_attn"
    heads, kv_heads = parts.heads
    size = config.count("v_head_dim", most=heads.width)
    bias = config.flag("attention_bias")
    usual = parts.attention(layer, window, qkv_bias=bias)
    values = kv_heads.widened(size)
    qkv = (*usual.qkv[:2], Linear.named(f"{name}.v_proj", values, parts.hidden, bias=bias))
    if config.from_gguf and "blk.0.attn_qkv.weight" in config.names:
        fused = Axis.fused("queries, keys and values", heads, kv_heads, values)
        qkv = (Linear.named(f"{name}.qkv_proj", fused, parts.hidden, bias=bias),)
    return replace(
        usual,
        qkv=qkv,
        o=Linear.named(f"{name}.o_proj", parts.hidden, heads.widened(size)),
        cache=replace(usual.cache, narrow_values=size if size < heads.width else None),
        sinks=Weight(f"{name}.sinks", (heads.widened(1),)) if window else None,
        value_scale=config.number("attention_value_scale", 1),
    )

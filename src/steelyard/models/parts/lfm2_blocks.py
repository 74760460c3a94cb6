"""The layers of LFM2, with or without experts, and those that LFM3 shares."""

from collections.abc import Callable
from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.mlp import FeedForward, Mlp
from steelyard.blocks.short_convolution import ShortConvolution
from steelyard.models.config import Config
from steelyard.models.parts.dense import Parts, layer_kinds, refuse_windows
from steelyard.models.parts.recurrent import ATTENTION
from steelyard.spec.ops import Convolution
from steelyard.spec.weights import Axis, Linear, Sharding

GATE_UP_DOWN = ("w1", "w3", "w2")


def operator(parts: Parts, name: str, kind: str) -> Block:
    if kind == ATTENTION:
        norm = parts.norm(f"{name}.operator_norm")
        heads, _ = parts.heads
        head = Axis.replicated("head", heads.width)
        q_norm, k_norm = (parts.norm(f"{name}.self_attn.{x}_layernorm", head) for x in "qk")
        out = Linear.named(f"{name}.self_attn.out_proj", parts.hidden, heads)
        return replace(parts.attention(name), norm=norm, q_norm=q_norm, k_norm=k_norm, o=out)
    return convolution(parts, name)


def convolution(parts: Parts, name: str) -> ShortConvolution:
    bias = parts.config.flag("conv_bias")
    channels = Axis("convolution channels", parts.hidden.size, split=Sharding.REFUSE)
    return ShortConvolution(
        parts.norm(f"{name}.operator_norm"),
        Linear.named(
            f"{name}.conv.in_proj", Axis.fused("b, c and x", channels, channels, channels), parts.hidden, bias=bias
        ),
        Convolution.named(f"{name}.conv.conv", channels, parts.config.count("conv_L_cache", least=2), "identity", bias),
        Linear.named(f"{name}.conv.out_proj", parts.hidden, channels, bias=bias),
    )


def mlp(parts: Parts, name: str, width: int) -> Mlp:
    inner = Axis("MLP channels", width, split=Sharding.REFUSE)
    matrices = FeedForward.named(f"{name}.feed_forward", parts.hidden, inner, modules=GATE_UP_DOWN)
    return Mlp(parts.norm(f"{name}.ffn_norm"), matrices)


def decoder(config: Config, feed_forward: Callable[[Parts, str, int], Block]) -> Decoder:
    refuse_windows(config.with_values(layer_types=None))
    config = config.with_aliases(tie_word_embeddings="tie_embedding")
    parts = Parts(config.with_values(rms_norm_eps=config.number("norm_eps"), hidden_act="silu"))
    attending = config.counts("full_attn_idxs") if config.has("full_attn_idxs") else range(config.layers)
    kinds = layer_kinds(config, "layer_types", (ATTENTION, "conv"), lambda i: ATTENTION if i in attending else "conv")
    whole = parts.decoder(lambda name, i: (operator(parts, name, kinds[i]), feed_forward(parts, name, i)))
    return whole.with_lm_head(norm=parts.norm("model.embedding_norm"))

"""LFM3: LFM2 with windows, a gate on each head, a RoPE for each kind of layer, and a norm after each branch."""

from dataclasses import replace
from functools import cache

from steelyard.blocks.attention import Attention, OutputGate
from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.lfm2 import THIRD
from steelyard.models.parts.dense import Parts, layer_kinds
from steelyard.models.parts.lfm2_blocks import convolution, mlp
from steelyard.models.parts.rope import kind_rope
from steelyard.spec.weights import Linear

FULL = "full_attention"
SLIDING = "sliding_attention"
DEFAULTS = {
    "vocab_size": 128000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
    "tie_word_embeddings": True,
    "eos_token_id": 124900,
}
_ROPES = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_theta": 1e4},
}
_RELEASED_NAMES = ((r"\.g_proj\.", ".gate_proj."),)


def usual_kind(index: int) -> str:
    return {0: SLIDING, 2: FULL}.get(index % 4, "conv") if index else "conv"


def attention(parts: Parts, name: str, kind: str) -> Attention:
    config = parts.config
    window = config.count("sliding_window") if kind == SLIDING else None
    bias = config.flag("attention_bias")
    block = parts.attention(name, window, qkv_bias=bias, out_bias=bias, head_norms=True)
    if config.flag("use_attention_gate"):
        gate = Linear.named(f"{name}.self_attn.g_proj", parts.heads[0].widened(1), parts.hidden)
        block = replace(block, output_gate=OutputGate(gate))
    return replace(block, norm=parts.norm(f"{name}.operator_norm"))


def describe(config: Config) -> Decoder:
    eps = config.number(config.first("rms_norm_eps", "norm_eps"))
    config = config.with_values(rms_norm_eps=eps, rope_theta=1e6)
    parts = Parts(config)
    kinds = layer_kinds(config, "layer_types", (FULL, SLIDING, "conv"), usual_kind)

    @cache
    def parts_of(kind: str) -> Parts:
        layer_config = kind_rope(config, kind, _ROPES)
        return Parts(layer_config if kind == FULL else replace(layer_config, names=()))  # without a GGUF's divisors

    def layer(name: str, index: int) -> tuple[Block, ...]:
        kind = kinds[index]
        operator = convolution(parts, name) if kind == "conv" else attention(parts_of(kind), name, kind)
        feed_forward = mlp(parts, name, config.count("intermediate_size"))
        if config.flag("use_sandwich_norm"):
            operator = replace(operator, post_norm=parts.norm(f"{name}.post_operator_norm"))
            feed_forward = replace(feed_forward, post_norm=parts.norm(f"{name}.post_ffn_norm"))
        return operator, feed_forward

    context = parts_of(FULL).rope[1] if FULL in kinds else config.count("max_position_embeddings")
    whole = parts.decoder(layer, context).with_lm_head(norm=parts.norm("model.embedding_norm"))
    return replace(whole, spellings=(_RELEASED_NAMES,))


LFM3 = Family("lfm3", describe, DEFAULTS, THIRD)

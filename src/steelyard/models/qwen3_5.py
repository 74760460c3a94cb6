"""Qwen3.5's text models, dense and with experts. For text, the three axes of its RoPE agree, so it is the plain one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.delta_net import Projections
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf import Gguf
from steelyard.models.parts import qwen_hybrid
from steelyard.models.parts.qwen_hybrid import HybridParts, read_gguf, read_gguf_with_experts, stores_in_gguf
from steelyard.models.parts.sparse import MAX_EXPERTS
from steelyard.spec.formats import F32
from steelyard.spec.weights import Role

_SHARED = qwen_hybrid.DEFAULTS | {"vocab_size": 248320}
DENSE = _SHARED | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
SPARSE = _SHARED | {"hidden_size": 2048, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
# A text model that is saved alone may keep the multimodal model's names.
AS_IF_WRAPPED = ((r"^model\.", "model.language_model."),)
GGUF_MODULES = qwen_hybrid.GGUF_MODULES | {
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "attn_qkv_gate",
    "linear_attn.in_proj_ba": "ssm_beta_alpha",
}


def projections(parts: HybridParts, name: str) -> tuple[Projections, Projections]:
    """A delta net's four input matrices, of which llama.cpp's converter may have joined each pair."""
    values = parts.values
    heads = parts.value_heads
    wide = parts.apart(name, Role.LINEAR, qkv=parts.qkv, z=values)
    narrow = parts.apart(name, Role.SENSITIVE, b=heads, a=heads)
    if stores_in_gguf(parts.config, "attn_qkv_gate"):
        wide = parts.together(f"{name}.in_proj_qkvz", Role.LINEAR, *parts.qkv.pieces, values, by_head=False)
    if stores_in_gguf(parts.config, "ssm_beta_alpha"):
        narrow = parts.together(f"{name}.in_proj_ba", Role.SENSITIVE, heads, heads, by_head=False)
    return wide, narrow


def mlp(parts: HybridParts, name: str, index: int) -> Block:
    return parts.mlp(name)


def experts(parts: HybridParts, name: str, index: int) -> Block:
    stacked = not parts.config.has("quantization_config")  # quantizers take the experts apart
    return parts.experts(name, parts.config.count("num_experts", most=MAX_EXPERTS), stacked=stacked)


def describe(feed_forward: Callable[[HybridParts, str, int], Block], config: Config) -> Decoder:
    parts = HybridParts.of(config, tiled=config.from_gguf, gate_format=F32)
    return replace(parts.hybrid(projections, feed_forward), spellings=(AS_IF_WRAPPED,))


QWEN3_5 = Family(
    "qwen3_5_text",
    partial(describe, mlp),
    DENSE,
    Gguf("qwen35", read_gguf, GGUF_MODULES),
    wrapped_in=("qwen3_5",),
    prediction_layer=partial(qwen_hybrid.prediction_layer, mlp),
)
QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    partial(describe, experts),
    SPARSE,
    Gguf("qwen35moe", read_gguf_with_experts, GGUF_MODULES),
    wrapped_in=("qwen3_5_moe",),
    prediction_layer=partial(qwen_hybrid.prediction_layer, experts),
)

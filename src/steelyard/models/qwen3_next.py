"""Qwen3-Next: a hybrid with experts, whose delta nets store their projections fused head by head."""

from functools import partial

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.delta_net import Projections
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf import Gguf
from steelyard.models.parts import qwen_hybrid
from steelyard.models.parts.qwen_hybrid import HybridParts, read_gguf_with_experts, stores_in_gguf
from steelyard.models.parts.sparse import MAX_EXPERTS, is_sparse_layer
from steelyard.spec.weights import Role

DEFAULTS = qwen_hybrid.DEFAULTS | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
GGUF_MODULES = qwen_hybrid.GGUF_MODULES | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}


def projections(parts: HybridParts, name: str) -> tuple[Projections, Projections]:
    keys = parts.keys
    values = parts.values
    heads = parts.value_heads
    # llama.cpp's converter takes the wide one apart, though its first versions did not.
    if parts.config.from_gguf and not stores_in_gguf(parts.config, "ssm_in"):
        wide = parts.apart(name, Role.LINEAR, qkv=parts.qkv, z=values)
    else:
        wide = parts.together(f"{name}.in_proj_qkvz", Role.LINEAR, keys, keys, values, values, by_head=True)
    return wide, parts.together(f"{name}.in_proj_ba", Role.SENSITIVE, heads, heads, by_head=True)


def feed_forward(parts: HybridParts, name: str, index: int) -> Block:
    config = parts.config
    experts = config.count("num_experts", least=0, most=MAX_EXPERTS)
    if not (experts and is_sparse_layer(config, index)):
        return parts.mlp(name)
    return parts.experts(name, experts, config.flag("norm_topk_prob"))


def describe(config: Config) -> Decoder:
    return HybridParts.of(config).hybrid(projections, feed_forward)


QWEN3_NEXT = Family(
    "qwen3_next",
    describe,
    DEFAULTS,
    Gguf("qwen3next", read_gguf_with_experts, GGUF_MODULES),
    prediction_layer=partial(qwen_hybrid.prediction_layer, feed_forward),
)

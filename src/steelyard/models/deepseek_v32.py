"""DeepSeek-V3.2: V3 with an indexer that chooses the entries which each token attends to."""

from collections.abc import Callable
from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.latent_attention import Indexer, SharedIndexer
from steelyard.models import deepseek_v3
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.gguf.deepseek import DEEPSEEK32
from steelyard.models.parts.dense import MAX_HEAD_SIZE, layer_kinds
from steelyard.models.parts.latent import INNER_EPS, LatentParts, rope_head_dim
from steelyard.models.parts.sparse import corrected_router
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, Role, Sharding

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts")


def indexer(parts: LatentParts, name: str, interleaved: bool = False) -> Indexer:
    """A layer's indexer. It is whole on every rank, so that all choose the same entries without a collective."""
    config = parts.config
    turned = rope_head_dim(config)
    heads = Axis.replicated("index heads", config.count("index_n_heads"))
    key = Axis("index key", 1, config.count("index_head_dim", least=turned, most=MAX_HEAD_SIZE), Sharding.REPLICATE)
    query = Axis.replicated("query latent", config.count("q_lora_rank"))
    return Indexer(
        q=Linear.named(f"{name}.wq_b", heads.widened(key.width), query),
        k=Linear.named(f"{name}.wk", key, parts.hidden),
        k_norm=LayerNorm.named(f"{name}.k_norm", key, INNER_EPS),
        head_weights=Linear.named(f"{name}.weights_proj", heads, parts.hidden, role=Role.SENSITIVE),
        rope=replace(parts.rope[0], interleaved=interleaved, unturned=key.width - turned),
        cache=PagedCache(name, key, planes=1, sensitive=True),
        top_k=Axis.replicated("top k", config.count("index_topk")),
    )


def decoder(config: Config, indexer_of: Callable[[LatentParts, str, int], Indexer | SharedIndexer]) -> Decoder:
    parts = LatentParts(config, expert_count_aliases=_EXPERT_COUNTS)
    dense = config.count("first_k_dense_replace", least=0)
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda i: "dense" if i < dense else "sparse")
    layer_kinds(config, "layer_types", ("indexed_attention",), lambda _: "indexed_attention")

    def layer(name: str, index: int) -> tuple[Block, ...]:
        attention = replace(parts.latent_attention(name), indexer=indexer_of(parts, f"{name}.self_attn.indexer", index))
        feed_forward = parts.mlp(name) if kinds[index] == "dense" else parts.experts(name, corrected_router)
        return attention, feed_forward

    return parts.decoder(layer)


def describe(config: Config) -> Decoder:
    return decoder(config, lambda parts, name, _: indexer(parts, name))


def prediction_layer(config: Config, interleaved: bool = False) -> PredictionLayer:
    parts = LatentParts(config, expert_count_aliases=_EXPERT_COUNTS)
    name = parts.layer_after_last
    attention = replace(parts.latent_attention(name), indexer=indexer(parts, f"{name}.self_attn.indexer", interleaved))
    return PredictionLayer.in_layer(parts, name, attention, parts.experts(name, corrected_router))


DEEPSEEK_V32 = Family("deepseek_v32", describe, DEFAULTS, DEEPSEEK32, prediction_layer=prediction_layer)

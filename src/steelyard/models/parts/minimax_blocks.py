"""The blocks of MiniMax-M3, and the released config's own names for their settings."""

from dataclasses import replace

from steelyard.blocks.block_indexer import BlockIndexer
from steelyard.blocks.experts import Experts
from steelyard.blocks.mlp import FeedForward
from steelyard.models.config import Config
from steelyard.models.parts.dense import MAX_HEAD_SIZE, Parts
from steelyard.models.parts.sparse import MAX_EXPERTS, corrected_router, routed_experts
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, Sharding

_SPARSE_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}


def with_released_keys(config: Config) -> Config:
    """The config, with `sparse_attention_config` and `moe_layer_freq` read into the keys of `transformers`."""
    sparse = config.section("sparse_attention_config")
    sparse.require("sparse_init_block", 0, "no block at the start is always chosen")
    sparse.require("sparse_score_type", "max", "a block's score is its best key's")
    values = {key: sparse.values[its] for key, its in _SPARSE_KEYS.items() if its in sparse.values}
    if (indexed := sparse.counts("sparse_attention_freq")) and not config.has("layer_types"):
        values["layer_types"] = ["indexed_attention" if each else "full_attention" for each in indexed]
    if (routed := config.counts("moe_layer_freq")) and not config.has("mlp_layer_types"):
        values["mlp_layer_types"] = ["sparse" if each else "dense" for each in routed]
    return config.with_values(**values)


def indexer(parts: Parts, layer: str) -> BlockIndexer:
    config = parts.config
    name = f"{layer}.self_attn.indexer"
    kv_heads = parts.heads[1]
    config.require("index_n_heads", kv_heads.parts, "each KV head has its own, so it follows num_key_value_heads")
    turned = 2 * len(parts.rope[0].frequencies)
    key = Axis("index key", 1, config.count("index_head_dim", least=turned, most=MAX_HEAD_SIZE), Sharding.REPLICATE)
    top_k = config.count("index_topk_blocks")
    return BlockIndexer(
        q=Linear.named(f"{name}.q_proj", kv_heads.widened(key.width), parts.hidden),
        k=Linear.named(f"{name}.k_proj", key, parts.hidden),
        q_norm=parts.norm(f"{name}.q_norm", key),
        k_norm=parts.norm(f"{name}.k_norm", key),
        rope=replace(parts.rope[0], unturned=key.width - turned),
        cache=PagedCache(name, key, planes=1, sensitive=True),
        run=config.count("index_block_size"),
        top_k=top_k,
        local_blocks=config.count("index_local_blocks", least=0, most=top_k),
    )


def _clamped(config: Config, usual: FeedForward) -> FeedForward:
    config.require("swiglu_alpha", 1.702, "the slope of the gate is fixed")
    return replace(usual, activation="offset_swiglu", limit=config.number("swiglu_limit"))


def feed_forward(parts: Parts, name: str, width_key: str) -> FeedForward:
    """An MLP whose gate and up are apart, as released, or in one matrix, as `transformers` has them."""
    usual = parts.feed_forward(name, parts.config.count(width_key))
    if any(stored.endswith(".gate_up_proj.weight") for stored in parts.config.names):
        fused = Axis.fused("gate and up", usual.down.inputs, usual.down.inputs)
        usual = replace(usual, inner=(Linear.named(f"{name}.gate_up_proj", fused, parts.hidden),))
    return _clamped(parts.config, usual)


def experts(parts: Parts, layer: str) -> Experts:
    config = parts.config
    name = f"{layer}.mlp"
    count = config.count(config.first("num_experts", "num_local_experts"), most=MAX_EXPERTS)
    return Experts(
        parts.norm(f"{layer}.post_attention_layernorm"),
        corrected_router(parts, f"{name}.gate", count),
        _clamped(config, routed_experts(parts, f"{name}.experts", count, config.count("intermediate_size"))),
        feed_forward(parts, f"{name}.shared_experts", "shared_intermediate_size"),
    )

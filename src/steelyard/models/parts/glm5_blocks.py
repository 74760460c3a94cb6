"""The blocks of GLM-5.3-Flash: Kimi delta attention, and latent attention to the runs that an indexer chooses."""

import math
from dataclasses import replace

from steelyard.blocks.experts import Experts
from steelyard.blocks.kimi_delta import KimiDeltaAttention
from steelyard.blocks.latent_attention import LatentAttention, PoolingIndexer, SharedIndexer
from steelyard.blocks.mlp import Mlp
from steelyard.models.config import Config
from steelyard.models.parts.dense import MAX_HEAD_SIZE, Parts, activation
from steelyard.models.parts.latent import INNER_EPS, LatentParts
from steelyard.models.parts.recurrent import quotient
from steelyard.models.parts.sparse import corrected_router
from steelyard.spec.formats import F32
from steelyard.spec.ops import Convolution, Decay
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, Role, Sharding, Weight

_USUAL_FLOOR = -5.0
_NESTED_KEYS = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}


def with_linear_keys(config: Config) -> Config:
    """The config, in which `linear_attn_config` overrules the flat keys."""
    if not config.has("linear_attn_config"):
        return config
    nested = config.section("linear_attn_config")
    flat = config.with_values(**{key: nested.values[its] for key, its in _NESTED_KEYS.items() if its in nested.values})
    if nested.flag("safe_gate", True) and not flat.has("linear_lower_bound"):
        return flat.with_values(linear_lower_bound=_USUAL_FLOOR)
    return flat


def _decay(config: Config, name: str, channels: Axis) -> Decay:
    floor = config.number("linear_lower_bound", above=-math.inf) if config.has("linear_lower_bound") else None
    if floor is not None and floor >= 0:
        raise config.refuse("linear_lower_bound", "negative, or null: it bounds the logarithm of a decay")
    rate = Weight(f"{name}.A_log", (channels.widened(1),), usual_format=F32)
    return Decay(rate, Weight(f"{name}.dt_bias", (channels,), usual_format=F32), config.from_gguf, floor=floor)


def delta_attention(parts: Parts, layer: str) -> KimiDeltaAttention:
    config = parts.config
    name = f"{layer}.self_attn"
    head = Axis.replicated("head", config.count("linear_head_dim", most=MAX_HEAD_SIZE))
    heads = Axis("delta attention heads", config.count("linear_num_heads"), head.size, Sharding.REFUSE)
    channels = {f"{x}_conv1d": heads for x in "qkv"}
    if any(stored.endswith(f".{name.removeprefix('model.')}.conv1d.weight") for stored in config.names):
        channels = {"conv1d": Axis.fused("queries, keys and values", heads, heads, heads)}
    taps = config.count("linear_conv_kernel_dim")

    def low_rank(x: str) -> tuple[Linear, Linear]:
        return Linear.named(f"{name}.{x}_a_proj", head, parts.hidden), Linear.named(f"{name}.{x}_b_proj", heads, head)

    return KimiDeltaAttention(
        norm=parts.norm(f"{layer}.input_layernorm"),
        qkv=tuple(Linear.named(f"{name}.{x}_proj", heads, parts.hidden) for x in "qkv"),
        convolutions=tuple(
            Convolution.named(f"{name}.{x}", each, taps, activation(config)) for x, each in channels.items()
        ),
        beta=Linear.named(f"{name}.b_proj", heads.widened(1), parts.hidden, role=Role.SENSITIVE),
        dt=low_rank("f"),
        gate=low_rank("g"),
        decay=_decay(config, name, heads),
        state=FixedState(name, (heads.widened(1), head, head), F32),
        head_norm=parts.norm(f"{name}.o_norm", head),
        out=Linear.named(f"{name}.o_proj", parts.hidden, heads),
    )


def _indexer(parts: Parts, name: str) -> PoolingIndexer:
    """It is whole on every rank, so that all choose the same runs without a collective."""
    config = parts.config
    run = Axis.replicated("run", config.count("index_kpool"))
    heads = Axis.replicated("index heads", config.count("index_n_heads"))
    key = Axis("index key", 1, config.count("index_head_dim", most=MAX_HEAD_SIZE), Sharding.REPLICATE)
    query = Axis.replicated("query latent", config.count("q_lora_rank"))
    return PoolingIndexer(
        q=Linear.named(f"{name}.wq_b", heads.widened(key.width), query),
        k=Linear.named(f"{name}.wk", key, parts.hidden),
        k_norm=LayerNorm.named(f"{name}.k_norm", key, INNER_EPS),
        gate=Linear(Weight(f"{name}.index_kpool_compress_gate", (key, parts.hidden))),
        position_bias=Weight(f"{name}.index_kpool_compress_ape", (run, key)),
        head_weights=Linear.named(f"{name}.weights_proj", heads, parts.hidden, role=Role.SENSITIVE),
        pending=FixedState(name, (Axis.replicated("key and gate", 2), run, key), F32),
        cache=PagedCache(name, key, planes=1, ratio=run.size, sensitive=True),
        top_k=Axis.replicated("top k", quotient(config, "index_topk", "index_kpool")),
    )


def indexed_attention(parts: LatentParts, layer: str, own_indexer: bool) -> LatentAttention:
    return replace(
        parts.latent_attention(layer),
        indexer=_indexer(parts, f"{layer}.self_attn.indexer") if own_indexer else SharedIndexer(),
        run=parts.config.count("index_kpool"),
        tail=parts.config.flag("index_kpool_always_select_tail"),
    )


def feed_forward(parts: LatentParts, layer: str, dense: bool) -> Mlp | Experts:
    """Every gate and up is clamped. Routed experts take SiLU, whatever hidden_act says."""
    limit = parts.config.number("swiglu_limit")
    if dense:
        mlp = parts.mlp(layer)
        return replace(mlp, feed_forward=replace(mlp.feed_forward, limit=limit))
    experts = parts.experts(layer, corrected_router)
    shared = experts.shared and replace(experts.shared, limit=limit)
    return replace(experts, routed=replace(experts.routed, activation="silu", limit=limit), shared=shared)

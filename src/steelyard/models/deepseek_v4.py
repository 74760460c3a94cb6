"""DeepSeek-V4: compressed attention and experts, joined by hyper-connections. The first layers route by token."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.experts import Experts
from steelyard.blocks.hyper_connections import Merge
from steelyard.models.config import Config
from steelyard.models.drafts.stream_mtp import StreamPredictionLayer, projections
from steelyard.models.family import Family
from steelyard.models.gguf.deepseek import DEEPSEEK4
from steelyard.models.parts.compressed import SLIDING, CompressedParts, attention_kinds
from steelyard.models.parts.deepseek_v4_names import RELEASED, SAVED
from steelyard.models.parts.dense import Parts, layer_kinds
from steelyard.models.parts.sparse import MAX_EXPERTS, routed_experts, router_scores
from steelyard.models.parts.streams import connected, hyper_connected, mixer, stream_axis
from steelyard.spec.formats import DTYPES, F32
from steelyard.spec.ops import Router, recent_states
from steelyard.spec.weights import Axis, Weight

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "max_position_embeddings": 1048576,
    "compress_rope_theta": 160000,
    "sliding_window": 128,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "eos_token_id": 1,
}


def router(parts: Parts, name: str, experts: int, by_token: bool) -> Router:
    """A router that chooses by corrected scores, or with `by_token` looks each token's experts up in a table."""
    config = parts.config
    scores = router_scores(parts, name, experts)
    top_k = config.count("num_experts_per_tok", most=experts)
    scoring = config.choice("scoring_func", ("sqrtsoftplus", "sigmoid"))
    plain = Router(scores, top_k, scoring, scale=config.number("routed_scaling_factor"))
    if by_token:
        table = (Axis.replicated("tokens", parts.vocabulary.size), Axis.replicated("top k", top_k))
        return replace(plain, by_token=Weight(f"{name}.tid2eid", table, usual_format=DTYPES["I64"]))
    return replace(plain, correction=Weight(f"{name}.e_score_correction_bias", (scores.outputs,), usual_format=F32))


def experts(parts: Parts, layer: str, by_token: bool) -> Experts:
    """Routed experts and one shared expert, whatever n_shared_experts says."""
    config = parts.config
    name = f"{layer}.mlp"
    limit = config.number("swiglu_limit")
    count = config.count(config.first("num_local_experts", "n_routed_experts"), most=MAX_EXPERTS)
    width = config.count(config.first("intermediate_size", "moe_intermediate_size"))
    return Experts(
        parts.norm(f"{layer}.post_attention_layernorm"),
        router(parts, f"{name}.gate", count, by_token),
        replace(routed_experts(parts, f"{name}.experts", count, width, ("w1", "w3", "w2")), limit=limit),
        replace(parts.feed_forward(f"{name}.shared_experts", width, config.flag("mlp_bias")), limit=limit),
    )


def describe(config: Config) -> Decoder:
    parts = CompressedParts(config)
    attention = attention_kinds(config)
    hashed = config.count("num_hash_layers", 3, least=0)
    routing = layer_kinds(config, "mlp_layer_types", ("hash_moe", "moe"), lambda i: "hash_moe" if i < hashed else "moe")
    merge = Merge(mixer(parts, "model.hc_head.hc_", writes=False))

    def layer(name: str, index: int) -> tuple[Block, ...]:
        attn = parts.compressed_attention(name, attention[index])
        ffn = experts(parts, name, by_token=routing[index] == "hash_moe")
        return hyper_connected(parts, name, index, attn, ffn, merge)

    decoder = parts.decoder(layer)
    return replace(decoder, ignored=(*decoder.ignored, r"(^|\.)mtp\."), spellings=(RELEASED, SAVED))


def prediction_layer(config: Config) -> StreamPredictionLayer:
    """Its attention has only a window."""
    parts = CompressedParts(config)
    name = parts.layer_after_last if config.from_gguf else "mtp.0"
    attention = parts.compressed_attention(name, SLIDING)
    attention = replace(attention, window=replace(attention.window, may_roll=False))
    streams = stream_axis(parts)
    return StreamPredictionLayer(
        embedding_norm=parts.norm(f"{name}.enorm"),
        hidden_norm=parts.norm(f"{name}.hnorm"),
        recent=recent_states(name, streams),
        streams=streams,
        projections=projections(parts, name, f"{name}.e_proj", f"{name}.h_proj"),
        blocks=connected(parts, name, attention, experts(parts, name, by_token=False)),
        merge=Merge(mixer(parts, "model.hc_head.hc_" if config.from_gguf else f"{name}.hc_head_", writes=False)),
        norm=parts.norm(f"{name}.shared_head.norm" if config.from_gguf else f"{name}.norm"),
    )


DEEPSEEK_V4 = Family("deepseek_v4", describe, DEFAULTS, DEEPSEEK4, prediction_layer=prediction_layer)

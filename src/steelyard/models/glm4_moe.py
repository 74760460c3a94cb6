"""GLM-4.5 and its successors: grouped attention with RoPE on half a head, and DeepSeek-V3's kind of experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.experts import Experts
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.gguf import Gguf, expert_keys, plain_keys
from steelyard.models.parts.dense import Parts, refuse_windows
from steelyard.models.parts.sparse import MAX_EXPERTS, corrected_router, routed_experts

DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
}
AIR = {"head_dim": 128, "attention_bias": True}  # GLM-4.5-Air


def feed_forward(parts: Parts, name: str, index: int) -> Block:
    config = parts.config
    if index < config.count("first_k_dense_replace", least=0):
        return parts.mlp(name)
    experts = config.count(config.first("num_local_experts", "n_routed_experts"), most=MAX_EXPERTS)
    width = config.count("moe_intermediate_size")
    shared = config.count("n_shared_experts", least=0)
    return Experts(
        parts.norm(f"{name}.post_attention_layernorm"),
        corrected_router(parts, f"{name}.mlp.gate", experts),
        routed_experts(parts, f"{name}.mlp.experts", experts, width),
        parts.feed_forward(f"{name}.mlp.shared_experts", shared * width) if shared else None,
    )


def without_empty_experts(decoder: Decoder, config: Config) -> Decoder:
    """Where there are no shared experts, `transformers` saves matrices of no rows for them."""
    empty = () if config.count("n_shared_experts", least=0) else (r"\.shared_experts\.",)
    return replace(decoder, ignored=(*decoder.ignored, *empty))


def _layer(parts: Parts, name: str, index: int) -> tuple[Block, ...]:
    options = {"qkv_bias": parts.config.flag("attention_bias"), "head_norms": parts.config.flag("use_qk_norm")}
    return parts.attention(name, None, **options), feed_forward(parts, name, index)


def describe(config: Config) -> Decoder:
    refuse_windows(config)
    # `transformers` ignores the released models' prediction layer even where the config says that there is none.
    predicting = config.count(config.first("num_nextn_predict_layers", "num_mtp_layers"), 1, least=0)
    parts = Parts(config.with_values(num_nextn_predict_layers=max(predicting, 1)), partial_rope=True)
    return without_empty_experts(parts.decoder(partial(_layer, parts)), config)


def prediction_layer(config: Config) -> PredictionLayer:
    parts = Parts(config, partial_rope=True)
    name = parts.layer_after_last
    return PredictionLayer.in_layer(parts, name, *_layer(parts, name, config.layers))


def read_gguf(keys: Config) -> dict[str, Any]:
    routing = {
        "n_shared_experts": keys.count("expert_shared_count", least=0),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "n_group": keys.count("expert_group_count", 1),
        "topk_group": keys.count("expert_group_used_count", 1),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in keys.names,
    }
    return plain_keys(keys) | expert_keys(keys, "moe_intermediate_size", sigmoid=True) | routing


_GGUF_MODULES = {"post_attention_layernorm": "post_attention_norm"}

GLM4_MOE = Family(
    "glm4_moe",
    describe,
    DEFAULTS,
    Gguf("glm4moe", read_gguf, _GGUF_MODULES),
    prediction_layer=prediction_layer,
    example=AIR,
)

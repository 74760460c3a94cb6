"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which have experts."""

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models import deepseek_v3
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.parts.dense import layer_kinds, refuse_windows
from steelyard.models.parts.sparse import corrected_router

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
_ALIASES = {"qk_rope_head_dim": "head_dim"}


def describe(config: Config) -> Decoder:
    refuse_windows(config)
    parts = deepseek_v3.parts_of(config.with_aliases(**_ALIASES))
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda index: "sparse" if index else "dense")

    def layer(name: str, index: int) -> tuple[Block, ...]:
        feed_forward = parts.mlp(name) if kinds[index] == "dense" else parts.experts(name, corrected_router)
        return parts.latent_attention(name), feed_forward

    return parts.decoder(layer)


def prediction_layer(config: Config) -> PredictionLayer:
    return deepseek_v3.prediction_layer(config.with_aliases(**_ALIASES))


GLM4_MOE_LITE = Family("glm4_moe_lite", describe, DEFAULTS, gguf_as="deepseek_v2", prediction_layer=prediction_layer)

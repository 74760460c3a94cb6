"""DeepSeek-V3, R1 and Kimi K2: V2 with a corrected sigmoid router, and a prediction layer after the last."""

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models import deepseek_v2
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.parts.dense import refuse_windows
from steelyard.models.parts.latent import LatentParts
from steelyard.models.parts.sparse import corrected_router

DEFAULTS = deepseek_v2.DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "norm_topk_prob": True,
    "eos_token_id": 1,
}


def parts_of(config: Config) -> LatentParts:
    return LatentParts(config, interleaved=config.flag("rope_interleave"), expert_count_aliases=("num_local_experts",))


def describe(config: Config) -> Decoder:
    refuse_windows(config)
    parts = parts_of(config)
    dense = config.count("first_k_dense_replace", least=0)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        feed_forward = parts.mlp(name) if index < dense else parts.experts(name, corrected_router)
        return parts.latent_attention(name), feed_forward

    return parts.decoder(layer)


def prediction_layer(config: Config) -> PredictionLayer:
    parts = parts_of(config)
    name = parts.layer_after_last
    return PredictionLayer.in_layer(parts, name, parts.latent_attention(name), parts.experts(name, corrected_router))


DEEPSEEK_V3 = Family(
    "deepseek_v3", describe, DEFAULTS, also=("kimi_k2",), gguf_as="deepseek_v2", prediction_layer=prediction_layer
)

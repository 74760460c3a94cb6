"""GLM-5.3-Flash: Kimi delta attention between layers of sparse latent attention, joined by hyper-connections."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.hyper_connections import Average
from steelyard.models import glm_moe_dsa
from steelyard.models.config import Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.gguf.deepseek import GLM5_NEXT as GGUF
from steelyard.models.parts.dense import layer_kinds
from steelyard.models.parts.glm5_blocks import delta_attention, feed_forward, indexed_attention, with_linear_keys
from steelyard.models.parts.latent import LatentParts
from steelyard.models.parts.recurrent import ATTENTION, RECURRENT
from steelyard.models.parts.streams import hyper_connected

DEFAULTS = glm_moe_dsa.DEFAULTS | {
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "n_routed_experts": 288,
    "swiglu_limit": 10,
    "index_kpool": 16,
    "index_kpool_always_select_tail": True,
    "linear_head_dim": 128,
    "linear_num_heads": 64,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "eos_token_id": None,
}
_INDEXED = "indexed_attention"
_RELEASED = ((r"\.(attn|ffn)_hc\.", r".hc_\1_"),)
_SAVED = ((r"\.(f_[ab]_proj|dt_bias|A_log)", r".forget_gate.\1"),)


def _parts(config: Config) -> LatentParts:
    eps = config.number("rms_norm_eps")
    return LatentParts(config, expert_count_aliases=("num_local_experts",), inner_eps=eps, has_rope=False)


def describe(config: Config) -> Decoder:
    config = with_linear_keys(config)
    config.require("qk_rope_head_dim", 0, "this family has no RoPE")
    config.require("mhc", True, "this family always has hyper-connections")
    parts = _parts(config)
    kinds = layer_kinds(
        config, "layer_types", (RECURRENT, _INDEXED, ATTENTION), lambda i: _INDEXED if i % 4 == 3 else RECURRENT
    )
    mlps = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda i: "dense" if i < 3 else "sparse")
    first_indexed = next((index for index, kind in enumerate(kinds) if kind != RECURRENT), len(kinds))
    indexers = glm_moe_dsa.indexer_types(config, first_indexed)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        own_indexer = indexers[index] == "full"
        recurrent = kinds[index] == RECURRENT
        attn = delta_attention(parts, name) if recurrent else indexed_attention(parts, name, own_indexer)
        return hyper_connected(parts, name, index, attn, feed_forward(parts, name, mlps[index] == "dense"), Average())

    decoder = parts.decoder(layer, config.count("max_position_embeddings"))
    return replace(decoder, ignored=(*decoder.ignored, r"layers\.45\."), spellings=(_RELEASED, _SAVED))


def prediction_layer(config: Config) -> PredictionLayer:
    """It has one residual stream, and takes the mean of the model's."""
    parts = _parts(config)
    name = parts.layer_after_last
    attention = indexed_attention(parts, name, own_indexer=True)
    return PredictionLayer.in_layer(parts, name, attention, feed_forward(parts, name, dense=False))


GLM5_NEXT = Family(
    "glm5_next_text",
    describe,
    DEFAULTS,
    GGUF,
    wrapped_in=("glm5_next",),
    example={"index_kpool": 4},
    prediction_layer=prediction_layer,
)

"""MiniMax-M3's text model: attention to the blocks of tokens that an indexer chooses, and gates as in gpt-oss."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.mlp import Mlp
from steelyard.models import minimax_m2, mixtral
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.minimax import GGUF
from steelyard.models.parts.dense import Parts, layer_kinds
from steelyard.models.parts.minimax_blocks import experts, feed_forward, indexer, with_released_keys

DEFAULTS = minimax_m2.DEFAULTS | {
    "hidden_size": 6144,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "shared_intermediate_size": 3072,
    "num_hidden_layers": 60,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "max_position_embeddings": 524288,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2,
    "swiglu_limit": 7,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_block_size": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
}
_FIXED: dict[str, bool | str] = {
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
}
_RELEASED = (
    (r"\.mlp\.gate\.e_score", ".block_sparse_moe.e_score"),
    (r"\.mlp\.(experts|gate|shared_experts)\.", r".block_sparse_moe.\1."),
    *mixtral.ORIGINAL[1:],
    (r"\.indexer\.", ".index_"),
)


def describe(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value, "`transformers` runs it in no other way")
    config = with_released_keys(config).with_values(hidden_act="silu", norm_topk_prob=True, n_group=1, topk_group=1)
    parts = Parts(config, norm_offset=0.0 if config.from_gguf else 1.0, partial_rope=True)  # the converter has added it
    kinds = layer_kinds(config, "layer_types", ("full_attention", "indexed_attention"), lambda _: "full_attention")
    mlps = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"), lambda _: "sparse")

    def layer(name: str, index: int) -> tuple[Block, ...]:
        attention = parts.attention(name, head_norms=True)
        if kinds[index] == "indexed_attention":
            attention = replace(attention, indexer=indexer(parts, name))
        if mlps[index] == "sparse":
            return attention, experts(parts, name)
        dense = feed_forward(parts, f"{name}.mlp", "dense_intermediate_size")
        return attention, Mlp(parts.norm(f"{name}.post_attention_layernorm"), dense)

    decoder = parts.decoder(layer)
    return replace(decoder, ignored=(*decoder.ignored, r"^patch_merge_mlp\.", r"(^|\.)mtp\."), spellings=(_RELEASED,))


_EXAMPLE = {"partial_rotary_factor": 0.5, "layer_types": ["full_attention"] * 3 + ["indexed_attention"] * 57}
MINIMAX_M3 = Family("minimax_m3_vl_text", describe, DEFAULTS, GGUF, wrapped_in=("minimax_m3_vl",), example=_EXAMPLE)

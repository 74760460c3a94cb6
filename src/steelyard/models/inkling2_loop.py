"""Inkling 2 Mini: experts and convolved attention on attention residuals, with middle layers that run several times."""

from dataclasses import replace

from steelyard.blocks.attention_residuals import Loop, MergeSums, NormalizeEmbedding, ResidualLayer
from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.config import MAX_LAYERS, Config
from steelyard.models.family import Family
from steelyard.models.gguf.inkling import INKLING2_LOOP as GGUF
from steelyard.models.parts.dense import layer_kinds
from steelyard.models.parts.inkling_blocks import InklingParts
from steelyard.models.parts.inkling_keys import DEFAULTS, with_usual_keys
from steelyard.models.parts.inkling_names import RELEASED
from steelyard.spec.ops import Query
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.tree import rebuilt
from steelyard.spec.weights import Weight

SLIDING = "hybrid_sliding"
_MESSAGE_WEIGHTS = r"_message_gate\.|\.controllers\.|\.message_input\.|_cross_pass_|\.loop_"


def with_own_caches(layer: ResidualLayer) -> ResidualLayer:
    """The same weights, with a new copy of each cache and state."""
    leaves = (Weight, PagedCache, FixedState)
    return rebuilt(layer, leaves, lambda leaf: leaf if isinstance(leaf, Weight) else replace(leaf), {})


def describe(config: Config) -> Decoder:
    config = with_usual_keys(config)
    parts = InklingParts(config)
    local = config.counts("local_layer_ids") if config.has("local_layer_ids") else None

    def usual_kind(index: int) -> str:
        return SLIDING if (index % 6 < 5 if local is None else index in local) else "hybrid"

    kinds = layer_kinds(config, "layer_types", (SLIDING, "hybrid"), usual_kind)
    layers = [parts.layer(f"model.layers.{index}", index, kind == SLIDING) for index, kind in enumerate(kinds)]
    looped = parts.looped
    repeats = config.count("loop_num_passes", most=MAX_LAYERS // max(len(looped), 1)) - 1
    again = [parts.with_messages(layers[index], index) for index in looped]
    later_passes = (tuple(map(with_own_caches, again)) for _ in range(repeats))
    loop = Loop((tuple(layers[looped.start : looped.stop]), *later_passes))

    in_order: list[Block] = [*layers[: looped.start], loop, *layers[looped.stop :]]
    blocks: list[tuple[Block, ...]] = [(block,) for block in in_order]
    blocks[0] = (NormalizeEmbedding(parts.norm("model.embed_tokens.embed_norm")), *blocks[0])
    blocks[-1] += (MergeSums(Query(parts.queries("model.final_input.query"))),)
    decoder = parts.decoder(lambda name, index: (), context=config.count("max_position_embeddings"))

    # The release pads its head as it does its embedding, and `transformers` drops those rows.
    tokens = config.count("unpadded_vocab_size", most=parts.vocabulary.size)
    rows = parts.vocabulary if parts.as_released or config.from_gguf else replace(parts.vocabulary, parts=tokens)
    table = replace(decoder.lm_head.table, axes=(rows, parts.hidden))
    cap = config.number("final_logit_softcapping")
    decoder = decoder.with_lm_head(table=table, tied=False, soft_cap=cap, padding=rows.size - tokens)
    ignored = (*decoder.ignored, r"(^|\.)mtp\.", *([] if repeats else [_MESSAGE_WEIGHTS]))
    return replace(decoder, layers=tuple(blocks), ignored=ignored, spellings=(RELEASED,), plain_residual=False)


INKLING2_LOOP = Family(
    "inkling2_loop_text", describe, DEFAULTS, GGUF, wrapped_in=("inkling2_loop",), modelopt_by_amax=True
)

"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's layers on gated residual streams, with sparse attention and n-gram tables."""

from dataclasses import replace
from functools import partial
from typing import Any

from steelyard.blocks.decoder import Block, Decoder
from steelyard.blocks.gated_streams import Branch, GatedResidual
from steelyard.blocks.hyper_connections import Fork
from steelyard.models import qwen3_5
from steelyard.models.config import Config
from steelyard.models.drafts.stream_mtp import StreamPredictionLayer, projections
from steelyard.models.family import Family
from steelyard.models.gguf.qwen4 import QWEN4EXP
from steelyard.models.parts.dense import activation, layer_kinds
from steelyard.models.parts.ngrams import ngram_inputs
from steelyard.models.parts.qwen4_blocks import Qwen4Parts
from steelyard.models.parts.recurrent import ATTENTION, RECURRENT
from steelyard.models.parts.sparse import MAX_EXPERTS
from steelyard.spec.ops import recent_states

_STREAMS = {"partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320}
_NGRAMS = {"ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "ple_conv_kernel_size": 4}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 512}
_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
EXPERIMENTAL = qwen3_5.SPARSE | _STREAMS | _NGRAMS | {"num_experts": 512, "num_experts_per_tok": 10}
DENSE = qwen3_5.SPARSE | _STREAMS | _INDEXER | {"intermediate_size": 12288, "indexer_n_heads": 16}
_DERIVED = r"\.ngram_heads_(offsets|vocab_sizes)$"  # the config gives these, and the table's shape confirms them


def _feed_forward(sparse: bool, parts: Qwen4Parts, name: str) -> Branch:
    if not sparse:
        return parts.mlp(name)
    config = parts.config
    count = config.count("num_experts", most=MAX_EXPERTS)
    stacked = not config.has("quantization_config")  # quantizers take the experts apart
    return parts.experts(name, count, config.flag("norm_topk_prob", True), stacked)


def _gated(parts: Qwen4Parts, name: str, mixer: Branch, feed_forward: Branch) -> tuple[Block, Block]:
    return (
        GatedResidual(parts.stream_gates(f"{name}.attn_hyper_connection"), mixer),
        GatedResidual(parts.stream_gates(f"{name}.mlp_hyper_connection"), feed_forward),
    )


def describe(sparse: bool, config: Config) -> Decoder:
    if config.from_mlx:
        raise config.refuse("quantization", "left out: which of this family's norms mlx-lm shifts is not known")
    parts = Qwen4Parts.of(config, tiled=config.from_gguf)
    interval = config.count("full_attention_interval", 4)
    known = (RECURRENT, "indexed_attention", ATTENTION)
    kinds = layer_kinds(config, "layer_types", known, lambda index: RECURRENT if (index + 1) % interval else ATTENTION)
    gate = config.choice("output_gate_type", ("sigmoid", "silu"), activation(config))
    with_ngrams = sorted({number - 1 for number in config.counts("ple_layer_ids")}) if sparse else []
    if not all(0 <= index < config.layers and kinds[index] == RECURRENT for index in with_ngrams):
        raise config.refuse("ple_layer_ids", f"a list of {RECURRENT} layers, counted from 1")

    def mixer(name: str, index: int) -> Branch:
        if kinds[index] != RECURRENT:
            return parts.indexed_attention(name)
        return replace(parts.delta_net(name, *qwen3_5.projections(parts, f"{name}.linear_attn")), gate_activation=gate)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        blocks: list[Block] = [Fork(parts.streams)] if index == 0 else []
        if index in with_ngrams:
            blocks.append(ngram_inputs(parts, name, with_ngrams.index(index), parts.streams))
        blocks += _gated(parts, name, mixer(name, index), _feed_forward(sparse, parts, name))
        if index == config.layers - 1:
            blocks.append(parts.stream_gates("model.hyper_connection_mixer", writes_back=False))
        return tuple(blocks)

    decoder = parts.decoder(layer).with_lm_head(norm=None)
    ignored = (*decoder.ignored, r"^(model\.)?mtp\.", _DERIVED)
    return replace(decoder, ignored=ignored, spellings=(qwen3_5.AS_IF_WRAPPED,), plain_residual=False)


def prediction_layer(sparse: bool, config: Config) -> StreamPredictionLayer:
    gguf = config.from_gguf
    parts = Qwen4Parts.of_prediction_layer(config)
    name = parts.layer_after_last if gguf else "mtp.layers.0"
    return StreamPredictionLayer(
        embedding_norm=parts.norm(f"{name}.enorm" if gguf else "mtp.pre_fc_norm_embedding"),
        hidden_norm=parts.norm(f"{name}.hnorm" if gguf else "mtp.pre_fc_norm_hidden", parts.streams),
        recent=recent_states(name, parts.streams),
        streams=parts.streams,
        projections=projections(parts, name, "mtp.fc_embedding", "mtp.fc_hidden"),
        blocks=_gated(parts, name, parts.indexed_attention(name), _feed_forward(sparse, parts, name)),
        merge=parts.stream_gates(f"{name if gguf else 'mtp'}.hyper_connection_mixer", writes_back=False),
        norm=None,
    )


def _family(name: str, sparse: bool, defaults: dict[str, Any], **others: Any) -> Family:
    layer = partial(prediction_layer, sparse)
    return Family(
        f"{name}_text", partial(describe, sparse), defaults, wrapped_in=(name,), prediction_layer=layer, **others
    )


_EXAMPLE = _INDEXER | {"ple_layer_ids": [2], "eos_token_id": 0}
QWEN4_EXP = _family("qwen4_exp", True, EXPERIMENTAL, gguf=QWEN4EXP, example=_EXAMPLE)
QWEN4_MOE = _family("qwen4_moe", True, EXPERIMENTAL | _INDEXER)
QWEN4 = _family("qwen4", False, DENSE)

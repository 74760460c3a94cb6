"""Qwen4's hashed n-gram tables, which its config calls per-layer embeddings (PLE)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from steelyard.blocks.gated_streams import NgramInputs
from steelyard.models.config import Config
from steelyard.models.parts.dense import Parts
from steelyard.spec.formats import DTYPES, F32
from steelyard.spec.ops import Convolution, NgramHash
from steelyard.spec.state import FixedState
from steelyard.spec.weights import MAX_COUNT, Axis, Linear, Role, Weight

_MAX_HEADS = 256  # in all the layers together, each of which takes a search for a prime
_MAX_VOCABULARY = 1 << 24  # whose tokens float32 holds


def _primes_from(least: int) -> Iterator[int]:
    numbers = count(max(least, 2))
    return (number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))


def _boundary(config: Config) -> int:
    """The text model's first end token. A multimodal config's own overrules that in generation only."""
    text = config.section("text_config") if config.has("text_config") else config
    key = text.first("ple_eos_token_id", "eos_token_id")
    if isinstance(text.values.get(key), list) and (tokens := text.counts(key)):
        return tokens[0]
    return text.count(key, least=0)


def _rule(config: Config, name: str, number: int) -> NgramHash:
    """The rule of the model's table of that number, from 0. A GGUF has its constants as keys."""
    config.count("vocab_size", most=_MAX_VOCABULARY)
    length = config.count("ngram_size", least=2, most=_MAX_HEADS)
    history = FixedState(name, (Axis.replicated("earlier tokens", length - 1),), F32)
    if config.from_gguf:
        multipliers, sizes = (tuple(config.values[key]) for key in ("ple_multipliers", "ple_sizes"))
        return NgramHash(None, multipliers, sizes, _boundary(config), history)
    heads = (length - 1) * config.count("heads_per_ngram")
    if heads * (number + 1) > _MAX_HEADS:
        raise config.refuse("heads_per_ngram", f"so few that the n-gram tables have at most {_MAX_HEADS} heads in all")
    sizes = tuple(islice(_primes_from(config.count("ngram_vocab_size_base")), number * heads, (number + 1) * heads))
    stored = Weight(f"{name}.layer_multipliers", (Axis.replicated("tokens", length),), usual_format=DTYPES["I64"])
    return NgramHash(stored, (), sizes, _boundary(config), history)


def _table(config: Config, name: str, rule: NgramHash) -> Weight:
    """The rows of all the heads, padded. They are stored in shards, unless the checkpoint has them as one tensor."""
    if config.from_gguf:
        rows = config.count("ple_rows", least=sum(rule.sizes))
    else:
        multiple = config.count("make_ngram_vocab_size_divisible_by")
        rows = -(-sum(rule.sizes) // multiple) * multiple
    if rows > MAX_COUNT:
        raise config.refuse("ngram_vocab_size_base", f"so small that a table has at most {MAX_COUNT:,} rows")
    width = config.count("ple_embed_dim", config.count("hidden_size"))
    if width % rule.heads:
        raise config.refuse("ple_embed_dim", f"a multiple of the {rule.heads} n-gram heads")
    channels = Axis.replicated("n-gram channels", width // rule.heads)
    if config.from_gguf or any(each.endswith("ngram_embedding.weight") for each in config.names):
        return Weight(f"{name}.weight", (Axis.replicated("n-grams", rows), channels), Role.TABLE)
    shards = config.count("split_ngram_parts")
    if rows % shards:
        raise config.refuse("split_ngram_parts", f"a divisor of the table's {rows:,} rows")
    axes = (Axis.replicated("shards", shards), Axis.replicated("n-grams", rows // shards), channels)
    return Weight(f"{name}.shard_{{}}.weight", axes, Role.TABLE)


def ngram_inputs(parts: Parts, layer: str, number: int, streams: Axis) -> NgramInputs:
    config = parts.config
    name = f"{layer}.ple"
    rule = _rule(config, f"{name}.ple_embedding", number)
    table = _table(config, "model.ngrams" if config.from_gguf else f"{name}.ple_embedding.ngram_embedding", rule)
    scale = None
    if any(each.endswith("ngram_embedding.weight_scale") for each in config.names):  # one for all of an FP8 table
        scale = Weight(f"{name}.ple_embedding.ngram_embedding.weight_scale", (Axis.replicated("scale", 1),))
        table = replace(table, role=Role.OTHER)
    embedded = Axis.replicated("n-grams", rule.heads * table.width)
    taps = config.count("ple_conv_kernel_size")
    return NgramInputs(
        rule,
        table,
        scale,
        key=Linear.named(f"{name}.key_proj", streams, embedded),
        value=Linear.named(f"{name}.value_proj", parts.hidden, embedded),
        query_norm=parts.norm(f"{name}.norm_query", streams),
        key_norm=parts.norm(f"{name}.norm_key", streams),
        conv_norm=parts.norm(f"{name}.norm_conv", streams),
        convolution=Convolution.named(f"{name}.conv1d", streams, taps, "silu", dilation=rule.length),
    )

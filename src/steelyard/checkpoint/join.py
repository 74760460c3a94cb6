"""The check: stored tensors joined with described ones, in both directions and by shape."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from steelyard.blocks.decoder import Decoder, Spelling
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.files import MAX_TENSORS
from steelyard.checkpoint.quantization import Quantization, gguf_quantization, mlx, read_quantization
from steelyard.checkpoint.retrieval import Recipe, with_recipe
from steelyard.checkpoint.stored import Checkpoint, Stored
from steelyard.checkpoint.tie import settle_tie, tensors_of
from steelyard.errors import Refused
from steelyard.models import describe, translate_gguf
from steelyard.models.config import Config
from steelyard.spec.formats import BF16, F16, F32, Format, Packing
from steelyard.spec.program import Trace
from steelyard.spec.weights import Role, Weight

Spell = Callable[[str], str]  # from the name of a weight to the one that it is stored under

_NAMES_SHOWN = 12
_CONFIG_DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}


@dataclass(frozen=True)
class Check:
    """Whether a checkpoint is whole. Names are the stored ones; `unused` tensors are known but not loaded.

    Where there are no headers, `weights_anchored` is false, only names were compared, and `stored_bytes` is derived.
    """

    ok: bool
    family: str | None
    tensors: int
    stored_bytes: int | None
    weights_anchored: bool
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    unused_bytes: int | None = None
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Model:
    """A description that nothing in its checkpoint contradicts. Without headers, `stored` is empty."""

    checkpoint: Checkpoint
    config: Config
    decoder: Decoder
    formats: Mapping[Weight, Format]  # a weight is left out where the config names no dtype
    stored: Mapping[Weight, Sequence[Stored]]
    spare_head: str | None  # a stored head that is taken to be the embedding
    recipe: Recipe | None = None  # of a model that embeds or reranks
    divisors: Mapping[Weight, Stored] = field(default_factory=dict)  # see Part.divisor

    @property
    def trace(self) -> Trace:
        return self.decoder.trace

    @property
    def files(self) -> set[str]:
        return {tensor.file for tensors in (*self.stored.values(), self.divisors.values()) for tensor in tensors}


def join(checkpoint: Checkpoint, *, compare_all: bool = False) -> tuple[Check, Model | None]:
    """Match the stored tensors with those of the described model. The model is None where they do not match.

    `compare_all` reads the whole of a stored head that the config calls tied, and not only samples.
    """
    names = checkpoint.names
    tensors = checkpoint.table.tensors
    anchored = checkpoint.anchored
    reasons = list(checkpoint.table.damage)
    empty = [] if names else [f"{checkpoint.name} stores no tensors"]
    check = Check(
        ok=False,
        family=None,
        tensors=len(names),
        stored_bytes=sum(tensor.nbytes for tensor in tensors.values()) if anchored else None,
        weights_anchored=anchored,
        notes=list(checkpoint.notes),
    )
    if reasons and not checkpoint.settings:
        return replace(check, stored_bytes=check.stored_bytes or None, reasons=reasons), None
    matcher = Matcher(checkpoint)
    try:
        decoder, config, gguf_name = _describe(checkpoint)
        decoder, recipe = with_recipe(checkpoint, decoder, config)
        spell, quantization = _storage(checkpoint, decoder, config, gguf_name, matcher)
        decoder, spare, notes = settle_tie(checkpoint, decoder, spell, compare_all)
        dtype = None if anchored else _config_dtype(config, quantization)
        matcher.channels_last = config.from_mlx
        found = {weight: _match(matcher, weight, spell(weight.name), quantization) for weight in decoder.trace.weights}
    except Refused as refusal:
        return replace(check, reasons=[*reasons, *(empty if anchored else []), str(refusal)]), None

    formats = {}
    for weight, stored_format in found.items():
        if format := stored_format or weight.usual_format or dtype:
            formats[weight] = format
    extra = list(matcher.unclaimed)
    ignored = re.compile("|".join((*decoder.ignored, *quantization.ignored)) or "(?!)")
    copies = tensors_of(checkpoint, spare) if spare else []
    unused = {name for name in extra if name in copies or ignored.search(name)}
    unexpected = [name for name in extra if name not in unused]

    shapes = [f"{name} {how}" for name, how in matcher.mismatched.items()]
    problems = {"missing": matcher.missing, "unexpected": unexpected, "mismatched": shapes}
    reasons += empty if anchored else []
    reasons += [f"{checkpoint.name}: {listed(kind, items)}" for kind, items in problems.items() if items]
    if not anchored:
        known = "only the index's names were joined" if names else "there is only a config"
        named = config.has(config.first("dtype", "torch_dtype")) or not dtype
        width = "at the config's dtype" if named else "with 16 bits for what is not quantized, as it names no dtype"
        notes.append(f"weights are not anchored to headers: {known}, and bytes are derived {width}")
        if dtype:
            check = replace(check, stored_bytes=sum(format.weight_bytes(w) for w, format in formats.items()))
    check = replace(
        check,
        ok=not (reasons or empty),
        family=config.values["model_type"],
        missing=matcher.missing,
        unexpected=unexpected,
        mismatched=list(matcher.mismatched),
        unused=sorted(unused),
        unused_bytes=sum(tensors[name].nbytes for name in unused) if anchored else None,
        reasons=reasons or empty,
        notes=[*checkpoint.notes, *notes],
    )
    if reasons:
        return check, None
    return check, Model(checkpoint, config, decoder, formats, matcher.stored, spare, recipe, matcher.divisors)


def unjoined(checkpoint: Checkpoint) -> Model:
    """The model that a checkpoint describes, with none of its weights."""
    decoder, config, _ = _describe(checkpoint)
    return Model(checkpoint, config, decoder, {}, {}, None)


def join_unused(model: Model, weights: Sequence[Weight]) -> tuple[Matcher, dict[Weight, Format | None]]:
    """Match more weights with tensors that the model left unused.

    Quantizers often leave those as they are without saying so, so each is packed only if it is stored so.
    """
    checkpoint = model.checkpoint
    matcher = Matcher(checkpoint, channels_last=model.config.from_mlx)
    gguf_name = _describe(checkpoint)[2] if checkpoint.gguf else None
    spell, quantization = _storage(checkpoint, model.decoder, model.config, gguf_name, matcher)
    dtype = None if checkpoint.anchored else _config_dtype(model.config, quantization)
    formats = {}
    for weight in weights:
        name = weight.name if matcher.stores(weight.name) else spell(weight.name)
        formats[weight] = _match(matcher, weight, name, quantization, lenient=True) or weight.usual_format or dtype
    return matcher, formats


def _describe(checkpoint: Checkpoint) -> tuple[Decoder, Config, Spell | None]:
    """The model that the config describes, that config, and for a GGUF its name for each weight."""
    config = Config(checkpoint.settings, checkpoint.origin, names=checkpoint.names, headers=checkpoint.table.tensors)
    gguf_name = None
    if checkpoint.gguf:
        embedding = checkpoint.table.tensors.get("token_embd.weight")
        config, gguf_name = translate_gguf(config, embedding.shape[0] if embedding else None)
    decoder, config = describe(replace(config, yarn=checkpoint.yarn))
    return decoder, config, gguf_name


def _storage(
    checkpoint: Checkpoint, decoder: Decoder, config: Config, gguf_name: Spell | None, matcher: Matcher
) -> tuple[Spell, Quantization]:
    """How the checkpoint names the model's weights, and how it has quantized them."""
    if gguf_name:
        described = {gguf_name(weight.name) for weight in decoder.trace.weights}
        return gguf_name, gguf_quantization(checkpoint, described)
    weights = (*decoder.trace.weights, decoder.lm_head.table) if decoder.tied else decoder.trace.weights
    if sum(weight.shape[0] if "{}" in weight.name else 1 for weight in weights) > MAX_TENSORS:
        raise Refused(f"{checkpoint.origin} describes more tensors than the limit of {MAX_TENSORS:,}")
    converted = mlx.SPELLING if config.from_mlx else ()
    spellers = [partial(_respelt, spelling + converted) for spelling in ((), *decoder.spellings)]
    if len(spellers) > 1:
        spellers.sort(key=lambda spell: -sum(matcher.stores(spell(weight.name)) for weight in weights))
    return spellers[0], read_quantization(config, checkpoint)


def _respelt(spelling: Spelling, name: str) -> str:
    for pattern, replacement in spelling:
        name = re.sub(pattern, replacement, name)
    return name


def _config_dtype(config: Config, quantization: Quantization) -> Format | None:
    """The type of what is not packed. A quantized model keeps that in 16 bits, where another may as well have 32."""
    key = config.first("dtype", "torch_dtype")
    if config.has(key):
        return _CONFIG_DTYPES[config.choice(key, _CONFIG_DTYPES)]
    return BF16 if quantization.declared else None


def _match(
    matcher: Matcher, weight: Weight, name: str, quantization: Quantization, lenient: bool = False
) -> Format | None:
    if weight.role is not Role.OTHER:
        modules = [each.replace("{}", "0").removesuffix(".weight") for each in dict.fromkeys((name, weight.name))]
        format = quantization.choose(weight, modules)
        if format and not isinstance(format, Packing):
            return matcher.blocks(weight, name, format)
        is_declared = weight.role is Role.LINEAR and not lenient
        if isinstance(format, Packing) and (is_declared or matcher.stores_packed(name, format)):
            is_transposed = weight.transposed_in_fp8 and format.name == "FP8"
            return matcher.packed(weight, name, format.transposed() if is_transposed else format)
    return matcher.plain(weight, name)


def listed(kind: str, items: Sequence[str]) -> str:
    more = f" and {len(items) - _NAMES_SHOWN:,} more" if len(items) > _NAMES_SHOWN else ""
    shown = (item if item.isprintable() else ascii(item) for item in items[:_NAMES_SHOWN])  # a terminal obeys escapes
    return f"{len(items):,} {kind} tensor{'s' * (len(items) > 1)}: {'; '.join(shown)}{more}"

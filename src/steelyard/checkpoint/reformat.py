"""What a model would weigh if it were stored in another format, as the usual quantizers would make it."""

import re
from collections.abc import Callable
from dataclasses import replace

from steelyard.checkpoint.join import Check, Model
from steelyard.checkpoint.mixes import MIXES, Mix
from steelyard.errors import BadUsage
from steelyard.spec.formats import BF16, F16, F32, FLOATS, Format, packings, rotated
from steelyard.spec.formats.gguf import BLOCK_FORMATS
from steelyard.spec.weights import Role, Weight

_Choose = Callable[[Weight], Format]

_SENSITIVE_IN_A_MIX = re.compile(r"\.(\d+)\..*\b(v_proj|o_proj|down_proj|w2)\b")


def usual_spelling(name: str) -> str:
    """A format's name as our tables have it, from the way that a user typed it."""
    return name.upper().replace("FP16", "F16").replace("FP32", "F32")


def reformat(check: Check, model: Model, name: str) -> tuple[Check, Model]:
    wanted = usual_spelling(name)
    formats = formats_as(model, wanted, name)
    note = f"weights are estimated as if quantized to {wanted}; a real file may keep some tensors wider"
    stored_bytes = sum(format.weight_bytes(weight) for weight, format in formats.items())
    check = replace(check, stored_bytes=stored_bytes, weights_anchored=False, notes=[*model.checkpoint.notes, note])
    return check, replace(model, formats=formats, stored={})


def formats_as(model: Model, name: str, as_typed: str) -> dict[Weight, Format]:
    """Each weight's format in a model that is quantized to `name`."""
    if name in rotated.BITS:
        choose = _rotated(name, model)
    elif name in FLOATS or name in packings.USUAL:
        choose = _safetensors(name)
    elif name in MIXES or name in BLOCK_FORMATS:
        choose = _gguf(name, model)
    else:
        known = dict.fromkeys([*FLOATS, *rotated.BITS, *packings.USUAL, *MIXES, *BLOCK_FORMATS])
        raise BadUsage(f"format is {as_typed!r}; it must be one of {', '.join(known)}")
    return {weight: choose(weight) for weight in model.trace.weights}


def _rotated(name: str, model: Model) -> _Choose:
    """A router reads the same rotated input as its experts, so it is rotated too."""
    names = {Role.LINEAR: name, Role.SENSITIVE: "R8"}
    unrotated = _gguf("Q4_K" if name == "R4" else "Q8_0", model)

    def choose(weight: Weight) -> Format:
        if weight.role not in names:
            return unrotated(weight)
        return rotated.rotated(names[weight.role], weight.shape[-1]) or unrotated(weight)

    return choose


def _safetensors(name: str) -> _Choose:
    unpacked = FLOATS.get(name, BF16)

    def choose(weight: Weight) -> Format:
        if weight.role is Role.LINEAR:
            return packings.USUAL.get(name, unpacked)
        return weight.usual_format or unpacked

    return choose


def _gguf(name: str, model: Model) -> _Choose:
    """The choices of llama-quantize."""
    mix = MIXES.get(name) or Mix(None, name)
    rules = {"v_proj": mix.values, "o_proj": mix.output, "down_proj": mix.down, "w2": mix.down}
    decoder = model.decoder
    head = decoder.embedding if decoder.tied or model.recipe else decoder.lm_head.table
    layers = model.config.count("num_hidden_layers", len(decoder.layers))  # a decoder counts a loop as one

    def wider_type(weight: Weight) -> str | None:
        if weight is head:
            return None if mix.base == "Q8_0" else "Q6_K"
        match = _SENSITIVE_IN_A_MIX.search(weight.name)
        return rules[match[2]](int(match[1]), layers) if match else None

    def choose(weight: Weight) -> Format:
        if weight.usual_format and weight.usual_format.name not in FLOATS:  # integers
            return weight.usual_format
        if weight.role not in (Role.LINEAR, Role.TABLE):
            return F32
        wanted = BLOCK_FORMATS[wider_type(weight) or mix.base]
        for format in (wanted, BLOCK_FORMATS[wanted.fallback]):
            if weight.shape[-1] % format.block == 0:
                return format
        return F16

    return choose

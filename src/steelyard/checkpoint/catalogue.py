"""Every family and format that a checkpoint may have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from steelyard.errors import Refused
from steelyard.models import describe, families
from steelyard.models.config import Config
from steelyard.spec.formats import FLOATS, Format, gguf, packings
from steelyard.spec.formats.rotated import BITS, ROTATIONS, rotated
from steelyard.spec.program import Trace


@dataclass(frozen=True)
class Specimen:
    """A family with the shapes of a released model."""

    family: str
    gguf: bool
    trace: Trace


def specimens(changes: Mapping[str, int] | None = None) -> Iterator[Specimen]:
    """`changes` are made to each config. A family that refuses them is left out."""
    for family in families():
        values = {"model_type": family.model_type, **family.example, **(changes or {})}
        try:
            decoder, _ = describe(Config(values, family.model_type))
        except Refused:
            if changes:
                continue
            raise
        yield Specimen(family.model_type, bool(family.gguf or family.gguf_as), decoder.trace)


def formats() -> Iterator[tuple[str, Format]]:
    rotated_formats = filter(None, (rotated(name, ROTATIONS[0]) for name in BITS))
    yield from (("safetensors", format) for format in (*FLOATS.values(), *rotated_formats, *packings.USUAL.values()))
    yield from (("GGUF", format) for format in (*FLOATS.values(), *gguf.BLOCK_FORMATS.values()))

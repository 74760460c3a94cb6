"""The formats that kernels read: a row for each, which says where a stored block has its fields.

`repack.py` moves the fields into the layout of `matrix.slang`, and `decoders.slang` gives them their meaning.
"""

from enum import IntEnum
from typing import NamedTuple

from steelyard.backends.matrices import PACKED_FORMATS as ALL_PACKED_FORMATS
from steelyard.backends.matrices import Stack
from steelyard.spec.formats import rotated

GROUP = 32  # the weights that a thread decodes at once
FLOAT_GROUP = 8


class Decoder(IntEnum):
    """The sections of `decoders.slang`. Floats need none."""

    FLOATS = 0
    Q4_0 = 1
    Q4_1 = 2
    Q5_0 = 3
    Q5_1 = 4
    Q8_0 = 5
    Q2_K = 6
    Q3_K = 7
    Q4_K = 8
    Q5_K = 9
    Q6_K = 10
    IQ4_NL = 11
    IQ4_XS = 12
    MXFP4 = 13
    ROTATED = 14


CONSTANTS = {decoder.name: decoder.value for decoder in Decoder}


class Field(NamedTuple):
    """Some bytes of a stored block.

    In a field of codes, each `span` bytes hold `span` codes in their lowest bits, the next ones above those, and so on.
    """

    offset: int
    nbytes: int
    span: int = 0  # none in a side field, such as the scales


class Block(NamedTuple):
    """A stored block of weights."""

    decoder: Decoder
    weights: int
    low: Field  # the codes' low bits
    high: Field | None = None
    sides: tuple[Field, ...] = ()

    @property
    def fields(self) -> list[Field]:
        """In the order of their planes."""
        return [field for field in (self.low, self.high, *self.sides) if field]

    def bits(self, field: Field | None) -> int:
        return 8 * field.nbytes // self.weights if field else 0


def _rotated(bits: int, weights: int) -> Block:
    return Block(Decoder.ROTATED, weights, Field(4, weights * bits // 8, 16), sides=(Field(0, 4),))


_FLOAT_BITS = {"F32": 32, "F16": 16, "BF16": 16}
_FLOAT_TYPES = {"F32": "TYPE_FP32", "F16": "TYPE_FP16", "BF16": "TYPE_BF16"}
_GGUF_BLOCKS = {
    block.decoder.name: block
    for block in (
        Block(Decoder.Q4_0, 32, Field(2, 16, 16), None, (Field(0, 2),)),
        Block(Decoder.Q4_1, 32, Field(4, 16, 16), None, (Field(0, 4),)),
        Block(Decoder.Q5_0, 32, Field(6, 16, 16), Field(2, 4, 1), (Field(0, 2),)),
        Block(Decoder.Q5_1, 32, Field(8, 16, 16), Field(4, 4, 1), (Field(0, 4),)),
        Block(Decoder.Q8_0, 32, Field(2, 32, 32), None, (Field(0, 2),)),
        Block(Decoder.Q2_K, 256, Field(16, 64, 32), None, (Field(0, 16), Field(80, 4))),
        Block(Decoder.Q3_K, 256, Field(32, 64, 32), Field(0, 32, 32), (Field(96, 12), Field(108, 2))),
        Block(Decoder.Q4_K, 256, Field(16, 128, 32), None, (Field(0, 16),)),
        Block(Decoder.Q5_K, 256, Field(48, 128, 32), Field(16, 32, 32), (Field(0, 16),)),
        Block(Decoder.Q6_K, 256, Field(0, 128, 64), Field(128, 64, 32), (Field(192, 16), Field(208, 2))),
        Block(Decoder.IQ4_NL, 32, Field(2, 16, 16), None, (Field(0, 2),)),
        Block(Decoder.IQ4_XS, 256, Field(8, 128, 16), None, (Field(0, 8),)),
        Block(Decoder.MXFP4, 32, Field(1, 16, 16), None, (Field(0, 1),)),
    )
}

# By a `Stack`'s coding. The scales of safetensors' MXFP4 follow its codes, so they are a plane as they are stored.
BLOCKS = {
    **_GGUF_BLOCKS,
    **{f"{name}_{group}": _rotated(bits, group) for name, bits in rotated.BITS.items() for group in (32, 64, 128)},
    "PACKED_MXFP4": Block(Decoder.MXFP4, 32, Field(0, 16, 1)),
}

# By a format's name, for `supports`.
TABLE_FORMATS = (*_FLOAT_BITS, *_GGUF_BLOCKS)  # whose rows are not rotated
WEIGHT_FORMATS = (*TABLE_FORMATS, *rotated.BITS)
PACKED_FORMATS = {"MXFP4": ALL_PACKED_FORMATS["MXFP4"]}


def groups_in_row(stack: Stack) -> int:
    return stack.width // (GROUP if stack.coding in BLOCKS else FLOAT_GROUP)


def defines(coding: str, rotation: int = 0) -> dict[str, str | int]:
    """What `matrix.slang` needs to know of a format."""
    signs = ",".join(hex(rotated.SIGNS >> shift & 0xFFFFFFFF) + "u" for shift in range(0, 256, 32))
    common: dict[str, str | int] = {"ROTATION": rotation, "ROTATION_SIGNS": signs}
    if block := BLOCKS.get(coding):
        bits = {"LOW_BITS": block.bits(block.low), "HIGH_BITS": block.bits(block.high)}
        return {"FORMAT": block.decoder.value, **bits, **common}
    return {
        "FORMAT": Decoder.FLOATS.value,
        "LOW_BITS": _FLOAT_BITS[coding],
        "FLOAT_TYPE": _FLOAT_TYPES[coding],
        **common,
    }

"""The structs, enums and constants that several CPU ops share. An op's own are in its module under `ops`."""

import ctypes
from enum import IntEnum
from typing import Annotated

from steelyard.backends.abi import I32, Bool, CType, Float, Length, Pointer, Struct
from steelyard.backends.matrices import BAND
from steelyard.spec.formats.rotated import ROTATIONS
from steelyard.spec.state import PAGE

PANEL = 32  # rows of a matrix that are interleaved; see common/formats.h
PLANES = 4  # to which a row's fields are dealt
GROUP = 32  # activations that share a scale in 8 bits
MAX_HEAD_SIZE = 576  # a latent of 512 with its RoPE key

CONSTANTS = {
    "PANEL": PANEL,
    "PLANES": PLANES,
    "GROUP": GROUP,
    "MAX_HEAD_SIZE": MAX_HEAD_SIZE,
    "PAGE": PAGE,
    "BAND": BAND,
    "MAX_ROTATION": max(ROTATIONS),
}

I8 = Annotated[int, CType("int8_t", ctypes.c_int8)]
Size = Annotated[int, CType("size_t", ctypes.c_size_t)]
FloatPointer = Annotated[int, Pointer("float")]


class Element(IntEnum):
    """The type of the values in an array. The first three have the names of their formats."""

    F32 = 0
    F16 = 1
    BF16 = 2
    BF16_PAIRS = 3  # of a matrix, in which two neighbouring columns share a field
    I8 = 4  # of a KV cache
    E8M0 = 5  # of a scale
    E4M3 = 6  # of either


class Activation(IntEnum):
    """The activation functions in common/activation.h, by their names in a config."""

    SILU = 0
    SIGMOID = 1
    GELU_PYTORCH_TANH = 2
    GELU_NEW = 3
    GELU = 4
    RELU = 5
    RELU2 = 6
    IDENTITY = 7
    SOFTPLUS = 8

    @classmethod
    def named(cls, name: str) -> "Activation":
        return cls[name.upper()]


class Arithmetic(IntEnum):
    """The kinds of multiply-add whose peak rates the probe measures."""

    ARITHMETIC_F32 = 0
    ARITHMETIC_BF16 = 1
    ARITHMETIC_INT8 = 2


class Context(Struct):
    """What every op receives: the thread pool, and the step table with its sections."""

    pool: Annotated[int, Pointer("struct Pool")]
    table: Annotated[int, Pointer("const int32_t")]
    header: Annotated[int, Pointer("const StepHeader")]
    spans: Annotated[int, Pointer("const SpanEntry")]
    outputs: Annotated[int, Pointer("const OutputEntry")]
    rows: Annotated[int, Pointer("const RowEntry")]


class OpArgs(Struct):
    """The base of an op's arguments, which its lowering returns.

    A subclass names its C function. The header declares that as `void function(const Context*, const Subclass*)`,
    so the compiler checks the definition against it.
    """

    function = ""


class Call(Struct):
    """One op of a lowered program. Both fields are null for an op with no native work."""

    function: Annotated[int, Pointer("void")]
    args: Annotated[int, Pointer("const void")]


class Buffer(Struct):
    """Rows of float32 activations."""

    values: FloatPointer  # null for a buffer that the op does not have
    width: I32
    output_rows: Bool  # it has a row for each output of the step, not for each token


class Table(Struct):
    """A part of a packed matrix other than its codes."""

    bytes: Annotated[int, Pointer("uint8_t")]
    stride: Size  # from one expert's to the next


class Tables(Struct):
    """The scales, zero points, offsets and group index of a packed matrix. `matrices.Tables` describes their layout."""

    scales: Table
    zeros: Table
    offsets: Table
    groups: Table  # or, once the columns are sorted by group, their order: see act_order.py
    whole: Table  # a float for the whole matrix, which multiplies every scale
    whole_divides: Bool  # or divides it
    element: Element  # of a scale
    offset_element: Element
    row_shift: I32
    column_shift: I32
    across: I32
    down: I32
    zero_offset: I32


class Weight(Struct):
    """A matrix, the first of a run of experts, or a vector, which is one row as it is stored."""

    bytes: Annotated[int, Pointer("uint8_t")]  # null for a weight that the op does not have
    format: Annotated[int, Pointer("const struct Format")]
    rows: I32
    width: I32
    row_bytes: Size
    transposed: Bool  # it is stored column by column, which only the loader sees
    tables: Tables
    rotation: I32  # the width of the Hadamard transform that its inputs need, or 0
    signs: Annotated[int, Pointer("const float")]  # of that transform's columns, each over the root of its width


class RmsNorm(Struct):
    scale: Weight
    eps: Float
    offset: Float


class Cache(Struct):
    """One layer's KV cache. common/kv_cache.h describes its layout."""

    data: Annotated[int, Pointer("uint8_t")]
    element: Element
    heads: I32
    head_size: I32
    value_size: I32  # at most as many channels
    planes: I32  # keys and values; or 1, for latents that serve as both
    ratio: I32  # tokens for each entry
    page_entries: I32  # PAGE, unless `ratio` exceeds 1
    window: I32  # the sliding window, or the whole context
    rolls: Bool  # it holds only the window, on the pages of a span's window table


class Q8Group(Struct):
    """GROUP activations of one row in 8 bits: value = scale * code. So short a run confines an outlier's damage."""

    codes: Annotated[tuple[I8, ...], Length(GROUP)]
    scale: Float
    sum: Float  # of the values, which a weight's offset multiplies
    half_sums: Annotated[tuple[Float, ...], Length(2)]  # the same for each half, for formats with shorter runs
    half_starts: Annotated[tuple[I32, ...], Length(2)]  # each half's sum of codes, times -HALF_RUN_ZERO

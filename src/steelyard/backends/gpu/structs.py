"""The structs and enums that the kernels of every GPU take. `GpuContext` builds them from the parts of a program."""

from enum import IntEnum
from typing import Annotated

from steelyard.backends.abi import I32, U64, Float, Length, Pointer, Struct

MAX_PIECES = 5

FloatPtr = Annotated[int, Pointer("float")]
ConstFloatPtr = Annotated[int, Pointer("const float")]
HalfPtr = Annotated[int, Pointer("unsigned short")]  # FP16 or BF16, as a template argument says
ConstHalfPtr = Annotated[int, Pointer("const unsigned short")]
VoidPtr = Annotated[int, Pointer("void")]  # float32 or an operand, as a template argument says
WordPtr = Annotated[int, Pointer("unsigned")]
ConstWordPtr = Annotated[int, Pointer("const unsigned")]
ConstIntPtr = Annotated[int, Pointer("const int")]
BytePtr = Annotated[int, Pointer("unsigned char")]
ConstBytePtr = Annotated[int, Pointer("const unsigned char")]


class Activation(IntEnum):
    """The functions of `apply_activation`."""

    SILU = 0
    SIGMOID = 1
    GELU_TANH = 2
    GELU = 3
    RELU = 4
    RELU_SQUARED = 5
    OFFSET_SWIGLU = 6  # x * sigmoid(1.702 x), for a gate whose other factor is up + 1
    IDENTITY = 7
    SOFTPLUS = 8


# By their names in configs.
ACTIVATIONS = {
    "silu": Activation.SILU,
    "sigmoid": Activation.SIGMOID,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu": Activation.GELU,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "softplus": Activation.SOFTPLUS,
    "identity": Activation.IDENTITY,
}
GATED_ACTIVATIONS = ACTIVATIONS | {"offset_swiglu": Activation.OFFSET_SWIGLU}


class FloatType(IntEnum):
    """The type of a vector's elements, which kernels read at run time."""

    TYPE_FP32 = 0
    TYPE_FP16 = 1
    TYPE_BF16 = 2


class StepView(Struct):
    """The sections of the step table, which `backends/step_table.py` lays out."""

    words: Annotated[int, Pointer("int")]  # the whole table, from its header on
    spans: Annotated[int, Pointer("const SpanEntry")]
    outputs: Annotated[int, Pointer("const OutputEntry")]
    rows: Annotated[int, Pointer("const RowEntry")]


class Vector(Struct):
    """A norm's scale, a bias or another small weight, in its stored type. An absent one has no data."""

    data: Annotated[int, Pointer("const void")]
    type: FloatType


class Norm(Struct):
    """An RMS norm. An absent one has no scale."""

    scale: Vector
    eps: Float
    offset: Float


class Table(Struct):
    """One of a packed matrix's parts other than its codes, as stored."""

    data: ConstBytePtr
    stride: U64  # bytes from one expert's to the next


class Matrix(Struct):
    """A weight matrix, or for experts the first of a run. `backends/matrices.py` describes the tables."""

    data: BytePtr
    rows: I32
    width: I32
    stride: U64  # bytes from one expert's to the next
    scales: Table
    zeros: Table
    offsets: Table
    groups: Table
    whole: Table
    row_shift: I32
    column_shift: I32
    across: I32
    zero_offset: I32


class Linear(Struct):
    w: Matrix
    bias: Vector


class Choice(Struct):
    """One entry of a `routes` buffer."""

    alignment = 8
    expert: I32
    weight: Float


class ExpertTile(Struct):
    """A run of sorted pairs that have the same expert."""

    alignment = 16
    expert: I32
    first: I32
    count: I32
    padding: I32


class KvCacheView(Struct):
    """One layer's paged KV cache."""

    data: BytePtr
    heads: I32
    window: I32  # or the whole context
    rolls: I32  # it holds only its window, on pages of their own


class Pieces(Struct):
    """Float32 buffers that a kernel takes to lie side by side. Those past the last have no width."""

    data: Annotated[tuple[FloatPtr, ...], Length(MAX_PIECES)]
    widths: Annotated[tuple[I32, ...], Length(MAX_PIECES)]

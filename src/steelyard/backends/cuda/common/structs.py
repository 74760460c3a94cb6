"""The structs, enums and constants that every kernel sees. compiler.py generates their C++ declarations.

Those that only one op uses are in that op's module. `Context` builds the structs from the parts of a program.
"""

from enum import IntEnum

from steelyard.backends import step_table
from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.gpu.structs import (  # noqa: F401 (lowerings take all their structs from here)
    ACTIVATIONS,
    MAX_PIECES,
    Activation,
    BytePtr,
    Choice,
    ConstBytePtr,
    ConstFloatPtr,
    ConstHalfPtr,
    ConstIntPtr,
    ConstWordPtr,
    ExpertTile,
    FloatPtr,
    FloatType,
    HalfPtr,
    KvCacheView,
    Linear,
    Matrix,
    Norm,
    Pieces,
    StepView,
    Table,
    Vector,
    VoidPtr,
    WordPtr,
)
from steelyard.spec.formats.rotated import SIGNS

ROW_GROUP = 8  # rows that a quantized layout interleaves
FP8_GROUP = 128  # columns of a token that share a scale, where an operand is quantized

CONSTANTS = step_table.CONSTANTS | {"ROW_GROUP": ROW_GROUP, "MAX_PIECES": MAX_PIECES, "FP8_GROUP": FP8_GROUP}
CONSTANTS |= {"DECODE_SPAN_ROWS": step_table.DECODE_SPAN_ROWS}
CONSTANTS |= {f"SIGNS_{word}": (SIGNS >> 64 * word) % (1 << 64) for word in range(4)}


class OperandForm(IntEnum):
    """How a matmul on Hopper reads its operand. See staged_operand.cuh."""

    ROW_MAJOR = 0  # as it is, by weights of its own type
    FRAGMENT_ORDER = 1  # by weights that are decoded in registers
    FP8_GROUPS = 2  # by FP8 weights


ENUMS = (Activation, FloatType, OperandForm)


class Operand(Struct):
    """Rows of a 16-bit type that hold their values divided by `scale`, a power of two. See precision.py."""

    data: HalfPtr
    scale: Float
    inverse_scale: Float


class StagedOperand(Struct):
    """An operand in an `OperandForm`."""

    data: BytePtr
    scales: FloatPtr  # FP8's, as [group][token]
    scales_pitch: I32


class L2Prefetch(Struct):
    """The first rows of a matrix, in whole groups, because a block of the matmul waits for its slowest load."""

    w: Matrix
    row_groups: I32


STRUCTS = (
    *(StepView, Operand, StagedOperand, Vector, Norm, Table, Matrix, Linear),
    *(L2Prefetch, Choice, ExpertTile, KvCacheView, Pieces),
)

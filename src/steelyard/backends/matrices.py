"""A stored matrix as kernels see it: codes, which a back end repacks, and tables, which it reads to their places.

A weight's region holds its parts in their stored order, each for every expert. The codes come first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from steelyard.backends.supports import ANY, Accepts, Fields, Maybe, OneOf, PowerOfTwo, Range
from steelyard.spec.formats import E8M0, FLOATS, FP8, Extent, Format, Packing, PartRole
from steelyard.spec.formats.packed import INPUTS, OUTPUTS
from steelyard.spec.formats.packings import MLX_BITS
from steelyard.spec.formats.rotated import group_of
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

BAND = 32  # columns: kernels take no fewer under one scale
REORDERED = "_REORDERED"  # ends the coding of a matrix in activation order
_WHOLE_AXIS = 30  # a shift that takes every index to 0

# The packed formats that every fast back end takes, for the `supports` of kernels that read a `Stack`.
_SCALED: dict[str, Accepts] = {
    "width": Range(step=BAND),
    "scale_format": OneOf(*FLOATS),
    "rows_per_scale": Maybe(PowerOfTwo()),
    "columns_per_scale": Maybe(PowerOfTwo(BAND)),
}
_EXPONENTS = ("U8", E8M0.name)
_BANDED = _SCALED | {"rows": Range(step=8), "code_format": OneOf("I32"), "zeros": OneOf(True)}
_BY_ROW = _SCALED | {"rows": ANY, "rows_per_scale": OneOf(1)}
_FP4 = _BY_ROW | {"code_format": OneOf("U8", "I8", "U32"), "bits": OneOf(4)}
_MLX = Fields(**_BY_ROW, code_format=OneOf("U32"), bits=ANY, offset_format=OneOf(*FLOATS))
PACKED_FORMATS: dict[str, Accepts] = {
    "FP8": Fields(**_SCALED | {"scale_format": OneOf(*FLOATS, *_EXPONENTS)}, rows=ANY, code_format=OneOf(FP8.name)),
    "AWQ": Fields(**_BANDED, bits=OneOf(4)),
    "GPTQ": Fields(**_BANDED, bits=OneOf(4, 8), zero_offset=ANY, act_order=ANY),
    "INT4": Fields(**_BY_ROW, code_format=OneOf("I32"), bits=OneOf(4), zeros=ANY),
    "INT8": Fields(
        **_BY_ROW | {"rows_per_scale": Maybe(OneOf(1))}, code_format=OneOf("I8", "I32"), bits=Maybe(OneOf(8))
    ),
    "MXFP4": Fields(**_FP4 | {"scale_format": OneOf(*_EXPONENTS), "columns_per_scale": OneOf(32)}),
    "NVFP4": Fields(
        **_FP4 | {"scale_format": OneOf(FP8.name), "columns_per_scale": OneOf(16)}, global_scale=ANY, global_divisor=ANY
    ),
    **{f"MLX{bits}": _MLX for bits in MLX_BITS},
    "SCALED_NVFP4": Fields(**_SCALED, rows=ANY, code_format=OneOf("NVFP4")),  # GGUF's blocks under one more scale
}


class Table(NamedTuple):
    """Where one part of a packed weight is."""

    offset: int  # in the weight's region
    stride: int  # from one expert's to the next


@dataclass(frozen=True)
class Tables:
    """The parts of a packed weight other than its codes, and how kernels index them.

    Scales are [row >> row_shift][column >> column_shift]. In a banded stack they and the zero points are [group][row],
    where a column's group is column >> column_shift, or in activation order its entry in `groups`.
    """

    scales: Table
    scale_format: Format
    row_shift: int
    column_shift: int
    across: int  # scales along a row
    down: int  # scales along a column, where FP8's are stored transposed; otherwise 0
    zeros: Table | None
    zero_offset: int
    offsets: Table | None  # laid out as the scales are
    offset_format: Format | None
    groups: Table | None
    whole: Table | None  # the global scale
    whole_divides: bool


class Piece(NamedTuple):
    """What is read and repacked at once: some stored lines of one matrix, or all the lines of several."""

    matrix: int
    matrices: int
    first: int
    lines: int


@dataclass(frozen=True)
class Stack:
    """A weight as `count` matrices, one an expert.

    A stored line is a row, a column if `transposed`, or BAND columns of all rows if `banded`.
    """

    count: int
    rows: int
    width: int
    coding: str  # the format's name; a rotated one's with its group, as R4_128; a packed one's from `_packed_coding`
    matrix_bytes: int  # of one matrix's codes
    banded: bool = False
    tables: Tables | None = None
    transposed: bool = False

    @classmethod
    def of(cls, weight: Weight, format: Format) -> "Stack":
        count = math.prod(weight.shape[:-2])
        rows, width = weight.shape[-2:]
        if not isinstance(format, Packing):
            coding = f"{format.name}_{group_of(format)}" if format.rotation else format.name
            transposed = weight.transposed and not format.quantized
            return cls(count, rows, width, coding, format.nbytes(rows * width), transposed=transposed)
        placed = {role: Table(at.start, len(at) // count) for role, at in format.byte_ranges(weight).items()}
        scales = format.scales
        offsets = format.part(PartRole.OFFSETS)
        banded = format.codes.inputs_first and format.bits is not None
        transposed = format.codes.inputs_first and not banded
        tables = Tables(
            scales=placed[PartRole.SCALES],
            scale_format=scales.format,
            row_shift=_shift(scales.along(OUTPUTS)),
            column_shift=_shift(scales.along(INPUTS)),
            across=scales.along(INPUTS).size(weight),
            down=scales.along(OUTPUTS).size(weight) if transposed and scales.inputs_first else 0,
            zeros=placed.get(PartRole.ZEROS),
            zero_offset=format.zero_offset,
            offsets=placed.get(PartRole.OFFSETS),
            offset_format=offsets.format if offsets else None,
            groups=placed[PartRole.GROUP_INDEX] if format.act_order else None,
            whole=placed.get(PartRole.GLOBAL_SCALE) or placed.get(PartRole.GLOBAL_DIVISOR),
            whole_divides=PartRole.GLOBAL_DIVISOR in placed,
        )
        coding = _packed_coding(format)
        return cls(count, rows, width, coding, placed[PartRole.CODES].stride, banded, tables, transposed)

    @property
    def lines(self) -> int:
        if self.transposed:
            return self.width
        return -(-self.width // BAND) if self.banded else self.rows

    @property
    def line_bytes(self) -> int:
        return self.matrix_bytes // self.lines

    @property
    def code_bytes(self) -> int:
        return self.count * self.matrix_bytes

    def pieces(self, nbytes: int, row_group: int) -> Iterator[Piece]:
        """Pieces of at most `nbytes`, or else of one band or one group of rows. The first is the largest."""
        if together := nbytes // self.matrix_bytes:
            for matrix in range(0, self.count, together):
                yield Piece(matrix, min(together, self.count - matrix), 0, self.lines)
            return
        least = 1 if self.banded else row_group
        at_once = max(nbytes // self.line_bytes // least, 1) * least
        for matrix in range(self.count):
            for first in range(0, self.lines, at_once):
                yield Piece(matrix, 1, first, min(at_once, self.lines - first))

    def extent(self, piece: Piece) -> tuple[int, int]:
        """A piece's offset among the weight's stored bytes, and its size."""
        offset = piece.matrix * self.matrix_bytes + piece.first * self.line_bytes
        return offset, piece.matrices * piece.lines * self.line_bytes

    def staging_bytes(self, nbytes: int, row_group: int) -> int:
        return self.extent(next(self.pieces(nbytes, row_group)))[1]


def stacks(program: Program) -> dict[Weight, Stack]:
    return {matrix: Stack.of(matrix, program.formats[matrix]) for matrix in program.trace.matrices}


def distinct_stacks(program: Program) -> list[Stack]:
    """One stack of each shape and format. Layers repeat one another, and a plan is weighed many times."""
    kinds = {(matrix.shape, program.formats[matrix]): matrix for matrix in program.trace.matrices}
    return [Stack.of(matrix, format) for (_, format), matrix in kinds.items()]


def _packed_coding(format: Packing) -> str:
    """A name for each layout of codes. PACKED_MXFP4, for one, is not GGUF's MXFP4."""
    if format.codes.format.quantized:
        return format.codes.format.name
    if not format.bits:
        return format.name
    if not format.codes.inputs_first:
        return f"PACKED_{format.name}"
    name = format.name if format.bits == 4 else f"{format.name}{format.bits}"
    return name + REORDERED if format.act_order else name


def _shift(extent: Extent) -> int:
    return _WHOLE_AXIS if extent.axis is None else extent.per.bit_length() - 1

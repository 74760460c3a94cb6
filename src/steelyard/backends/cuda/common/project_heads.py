"""A matmul in which each head has a matrix of its own, read from the one stored copy whichever way it is multiplied."""

from typing import Annotated, NamedTuple

from steelyard.backends.abi import I32, Pointer, Struct
from steelyard.backends.cuda.common.structs import ROW_GROUP, HalfPtr, Matrix, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.spec.formats import F16
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Weight

HEAD_THREADS = 256
PANEL_ROWS = 64
PANEL_COLUMNS = 256

CONSTANTS = {"HEAD_THREADS": HEAD_THREADS, "PANEL_ROWS": PANEL_ROWS, "PANEL_COLUMNS": PANEL_COLUMNS}

_FEW_ROWS = 64  # up to this many, a block takes one tile of 16 tokens, and has room for two panels
_PADDING = 8  # of a row in shared memory


class HeadMatrices(Struct):
    """Head h has `rows` rows, from first_row + h * row_stride, of the one matrix or of the h-th of a stack."""

    w: Matrix
    stacked: I32
    first_row: I32
    row_stride: I32
    rows: I32


class ProjectHeadsParams(Params):
    function = "project_heads"
    step: StepView
    matrices: HeadMatrices
    x: Annotated[int, Pointer("const void")]
    x_pitch: I32  # from one head to the next
    out: HalfPtr


class PerHead(NamedTuple):
    """The part of a weight that each head multiplies by. Counts of rows are multiples of 4."""

    weight: Weight  # [head and row, column] or [head, row, column]
    heads: int
    rows: range  # among each head's
    sums_rows: bool = False  # the product is with the matrix itself, not its transpose


def project_heads(ctx: Context, part: PerHead, x: Buffer, out: Buffer, types: tuple[str, str], bucket: int) -> Launch:
    """`types` are those of the factors and of the result. An x that is no operand is rounded as it is read."""
    stacked = len(part.weight.shape) == 3
    matrices = HeadMatrices(
        w=ctx.matrix(part.weight),
        stacked=stacked,
        first_row=part.rows.start,
        row_stride=0 if stacked else part.weight.shape[0] // part.heads,
        rows=len(part.rows),
    )
    if part.sums_rows:
        blocks = ceil_div(part.weight.width, PANEL_COLUMNS)
        tokens = 16 if bucket <= _FEW_ROWS else 64
        terms = PANEL_ROWS
    else:
        skew = max((matrices.first_row + head * matrices.row_stride) % ROW_GROUP for head in range(2))
        blocks = ceil_div(skew + matrices.rows, PANEL_ROWS)
        tokens = 16 if bucket <= _FEW_ROWS else 128
        terms = PANEL_COLUMNS
    panels = 2 if bucket <= _FEW_ROWS and (matrices.rows if part.sums_rows else part.weight.width) > terms else 1
    x_type = types[0] if x.operand else "Fp32"
    params = ProjectHeadsParams(
        step=ctx.step, matrices=matrices, x=ctx.address(x), x_pitch=x.width // part.heads, out=ctx.address(out)
    )
    return Launch(
        params,
        template=(*types, ctx.decoder_type(part.weight), x_type, part.sums_rows, tokens, panels),
        grid=lambda shape: (blocks, part.heads, ceil_div(shape.rows, tokens)),
        threads=HEAD_THREADS,
        shared_bytes=F16.nbytes(panels * (PANEL_ROWS * (PANEL_COLUMNS + _PADDING) + tokens * (terms + _PADDING))),
    )

"""LoRA adapters, in two kernels. Their factors stay row-major, and each row takes its own adapter's."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.common.accepts import STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import FloatPtr, Operand, Pieces, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.weights import MAX_ADAPTERS

SHRUNK = "rows times adapters' first factors"

ADAPTER_PLACES = 1 + MAX_ADAPTERS  # the first is the base's, and stays empty
ADAPTER_THREADS = 256

CONSTANTS = {"ADAPTER_PLACES": ADAPTER_PLACES, "ADAPTER_THREADS": ADAPTER_THREADS}

_MOST_OUTS = 3
_RANK_STEP = 8  # values that a thread loads at once
_FEW_ROWS = 8  # up to which each has blocks of its own, since latency is then the cost
_TILE_ROWS = 8  # of more, that share their reads of a factor
_TILE_RANKS = 4  # that share their reads of the rows


class Factor(Struct):
    """One of the two matrices of a `LowRank`. An absent one has a rank of 0."""

    values: Vector
    rank: I32
    scale: Float


class AdapterFactors(Struct):
    """The first or the second factor of each of an op's updates."""

    each: Annotated[tuple[Factor, ...], Length(_MOST_OUTS * ADAPTER_PLACES)]  # [out][adapter]
    shrunk: FloatPtr  # scratch, [row][out][pitch], with zeros past an adapter's rank
    pitch: I32


class ShrinkRowsParams(Params):
    function = "shrink_rows"
    step: StepView
    factors: AdapterFactors
    x: Operand
    width: I32


class ExpandRowsParams(Params):
    function = "expand_rows"
    step: StepView
    factors: AdapterFactors
    outs: Pieces


def _pitch(op: ops.AddLowRank) -> int:
    return ceil_div(op.largest_rank, _RANK_STEP) * _RANK_STEP


def _scratch(program: Program, op: ops.AddLowRank) -> Iterator[Scratch]:
    yield Scratch(SHRUNK, F32.nbytes(program.limits.rows * len(op.outs) * _pitch(op)))


_UPDATES = Each(Fields(adapter=ANY, a=VECTOR, b=VECTOR, scale=ANY))


@kernel(
    ops.AddLowRank,
    Fields(x=STEP_OPERAND, updates=Each(_UPDATES, count=Range(most=_MOST_OUTS)), outs=Each(STEP_ROWS)),
    _scratch,
)
def add_low_rank(ctx: Context, op: ops.AddLowRank, bucket: int) -> Iterator[Call]:
    rows = 1 if bucket <= _FEW_ROWS else _TILE_ROWS
    ranks = 1 if bucket <= _FEW_ROWS else _TILE_RANKS
    rank_blocks = _pitch(op) // ranks
    output_blocks = ceil_div(max(out.width for out in op.outs), ADAPTER_THREADS)

    def grid(across: int, shape: Shape) -> tuple[int, int, int]:
        return across, len(op.outs), ceil_div(shape.rows, rows)

    yield Launch(
        ShrinkRowsParams(step=ctx.step, factors=_factors(ctx, op, first=True), x=ctx.operand(op.x), width=op.x.width),
        template=(ctx.operand_type(op.x), ctx.program.rotation(op.x), rows, ranks),
        grid=lambda shape: grid(rank_blocks, shape),
        threads=ADAPTER_THREADS,
    )
    yield Launch(
        ExpandRowsParams(step=ctx.step, factors=_factors(ctx, op, first=False), outs=ctx.pieces(op.outs)),
        template=(rows,),
        grid=lambda shape: grid(output_blocks, shape),
        threads=ADAPTER_THREADS,
    )


def _factors(ctx: Context, op: ops.AddLowRank, first: bool) -> AdapterFactors:
    factors = AdapterFactors(shrunk=ctx.address(SHRUNK), pitch=_pitch(op))
    for out, updates in enumerate(op.updates):
        for update in updates:
            factor = factors.each[out * ADAPTER_PLACES + update.adapter]
            factor.values = ctx.vector(update.a if first else update.b)
            factor.rank = update.rank
            factor.scale = update.scale
    return factors

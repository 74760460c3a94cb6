"""LoRA adapters in two kernels after the base's matmul. A small step fuses them: see project_adapted.py."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common import adapters
from steelyard.backends.cuda.common.accepts import STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.adapters import ADAPTER_THREADS, MOST_OUTS, TILE_RANKS, TILE_ROWS, Updates
from steelyard.backends.cuda.common.structs import (
    Operand,
    Pieces,
    StepView,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

SHRUNK = "rows times adapters' first factors"

CONSTANTS = adapters.CONSTANTS

_FEW_ROWS = 8  # up to which each has blocks of its own, since latency is then the cost


class ShrinkRowsParams(Params):
    function = "shrink_rows"
    step: StepView
    updates: Updates
    x: Operand
    width: I32


class ExpandRowsParams(Params):
    function = "expand_rows"
    step: StepView
    updates: Updates
    outs: Pieces


def _scratch(program: Program, op: ops.AddLowRank) -> Iterator[Scratch]:
    yield Scratch(SHRUNK, F32.nbytes(program.limits.rows * len(op.outs) * adapters.pitch(op.largest_rank)))
    if op is program.trace.low_rank_ops[0]:
        yield adapters.fused_scratch(program)


_UPDATES = Each(Fields(adapter=ANY, a=VECTOR, b=VECTOR, scale=ANY))


@kernel(
    ops.AddLowRank,
    Fields(x=STEP_OPERAND, updates=Each(_UPDATES, count=Range(most=MOST_OUTS)), outs=Each(STEP_ROWS)),
    _scratch,
)
def add_low_rank(ctx: Context, op: ops.AddLowRank, bucket: int) -> Iterator[Call]:
    rows = 1 if bucket <= _FEW_ROWS else TILE_ROWS
    ranks = 1 if bucket <= _FEW_ROWS else TILE_RANKS
    updates = adapters.lower_updates(ctx, op, op.outs, ctx.address(SHRUNK))
    shrinkers = adapters.count_shrinkers(updates, ranks)
    output_blocks = ceil_div(max(out.width for out in op.outs), ADAPTER_THREADS)
    factor_type = adapters.factor_type(ctx, op)
    yield from adapters.mark_once(ctx, op, bucket)
    yield Launch(
        ShrinkRowsParams(step=ctx.step, updates=updates, x=ctx.operand(op.x), width=op.x.width),
        template=(ctx.operand_type(op.x), factor_type, ctx.program.rotation(op.x), rows, ranks),
        grid=lambda shape: (shrinkers * ceil_div(shape.rows, rows),),
        threads=ADAPTER_THREADS,
    )
    yield Launch(
        ExpandRowsParams(step=ctx.step, updates=updates, outs=ctx.pieces(op.outs)),
        template=(factor_type, rows),
        grid=lambda shape: (output_blocks, len(op.outs), ceil_div(shape.rows, rows)),
        threads=ADAPTER_THREADS,
    )

"""The hidden states that a prediction layer carries from one position to the next."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.accepts import STEP, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstHalfPtr, FloatPtr, HalfPtr, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, block_per_row
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, Rows
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16

CONSTANTS = {"RECENT": ops.RECENT}

_RECENT = Cache((F16, BF16), planes=ANY, ratio=ANY)
_STATES = Rows(rows=STEP, width=VECTORIZED)
_THREADS = 256


class KeepRecentParams(Params):
    function = "keep_recent"
    step: StepView
    width: I32
    x: ConstFloatPtr
    recent: HalfPtr


@kernel(ops.KeepRecent, Fields(recent=_RECENT, x=_STATES))
def keep_recent(ctx: Context, op: ops.KeepRecent, bucket: int) -> Iterator[Call]:
    params = KeepRecentParams(step=ctx.step, width=op.x.width, x=ctx.address(op.x), recent=ctx.address(op.recent))
    yield Launch(params, grid=block_per_row, threads=_THREADS)


class RecallPreviousParams(Params):
    function = "recall_previous"
    step: StepView
    width: I32
    recent: ConstHalfPtr
    lag: I32
    x: ConstFloatPtr
    out: FloatPtr


@kernel(ops.RecallPrevious, Fields(recent=_RECENT, lag=ANY, x=Maybe(_STATES), out=_STATES))
def recall_previous(ctx: Context, op: ops.RecallPrevious, bucket: int) -> Iterator[Call]:
    params = RecallPreviousParams(
        step=ctx.step,
        width=op.out.width,
        recent=ctx.address(op.recent),
        lag=op.lag,
        x=ctx.address(op.x) if op.x else 0,
        out=ctx.address(op.out),
    )
    yield Launch(params, grid=block_per_row, threads=_THREADS)

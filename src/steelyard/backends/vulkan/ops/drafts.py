"""What drafts need beside a model's ops: the hidden states that they carry, and logits for only some tokens."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.gpu.structs import FloatPtr, HalfPtr, StepView
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, OneOf, Rows, Stored
from steelyard.backends.vulkan.common.accepts import STEP_ROWS
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16

CONSTANTS = {"RECENT": ops.RECENT}

_RECENT = Cache((F16, BF16), planes=ANY, ratio=ANY)
_LOGITS = Rows(rows=OneOf(ops.Rows.OUTPUT))
_THREADS = 256


class KeepRecentParams(Params):
    function = "keep_recent"
    step: StepView
    width: I32
    x: FloatPtr
    recent: HalfPtr


@kernel(ops.KeepRecent, Fields(recent=_RECENT, x=STEP_ROWS))
def keep_recent(ctx: Context, op: ops.KeepRecent, bucket: int) -> Iterator[Launch]:
    params = KeepRecentParams(step=ctx.step, width=op.x.width, x=ctx.address(op.x), recent=ctx.address(op.recent))
    yield Launch(params, grid=block_per_row, threads=_THREADS)


class RecallPreviousParams(Params):
    function = "recall_previous"
    step: StepView
    width: I32
    recent: HalfPtr
    lag: I32
    x: FloatPtr
    out: FloatPtr


@kernel(ops.RecallPrevious, Fields(recent=_RECENT, lag=ANY, x=Maybe(STEP_ROWS), out=STEP_ROWS))
def recall_previous(ctx: Context, op: ops.RecallPrevious, bucket: int) -> Iterator[Launch]:
    params = RecallPreviousParams(
        step=ctx.step,
        width=op.out.width,
        recent=ctx.address(op.recent),
        lag=op.lag,
        x=ctx.address(op.x) if op.x else 0,
        out=ctx.address(op.out),
    )
    yield Launch(params, grid=block_per_row, threads=_THREADS)


class ScatterLogitsParams(Params):
    function = "scatter_logits"
    step: StepView
    x: FloatPtr
    listed: I32
    offsets: Annotated[int, Pointer("int64_t")]
    unlisted: Float
    out: FloatPtr
    vocabulary: I32


@kernel(ops.ScatterLogits, Fields(x=_LOGITS, offsets=Stored(("I64",)), out=_LOGITS))
def scatter_logits(ctx: Context, op: ops.ScatterLogits, bucket: int) -> Iterator[Launch]:
    params = ScatterLogitsParams(
        step=ctx.step,
        x=ctx.address(op.x),
        listed=op.x.width,
        offsets=ctx.address(op.offsets),
        unlisted=ops.UNLISTED_LOGIT,
        out=ctx.address(op.out),
        vocabulary=op.out.width,
    )
    yield Launch(params, grid=block_per_row, threads=ctx.features.max_threads)

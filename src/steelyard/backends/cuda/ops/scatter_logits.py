"""From the logits of some tokens to those of all."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, block_per_row
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Fields, OneOf, Rows, Stored
from steelyard.spec import ops

_LOGITS = Rows(rows=OneOf(ops.Rows.OUTPUT))


class ScatterLogitsParams(Params):
    function = "scatter_logits"
    step: StepView
    x: ConstFloatPtr
    listed: I32
    offsets: Annotated[int, Pointer("const long long")]
    unlisted: Float
    out: FloatPtr
    vocabulary: I32


@kernel(ops.ScatterLogits, Fields(x=_LOGITS, offsets=Stored(("I64",)), out=_LOGITS))
def scatter_logits(ctx: Context, op: ops.ScatterLogits, bucket: int) -> Iterator[Call]:
    params = ScatterLogitsParams(
        step=ctx.step,
        x=ctx.address(op.x),
        listed=op.x.width,
        offsets=ctx.address(op.offsets),
        unlisted=ops.UNLISTED_LOGIT,
        out=ctx.address(op.out),
        vocabulary=op.out.width,
    )
    yield Launch(params, grid=block_per_row, threads=1024)

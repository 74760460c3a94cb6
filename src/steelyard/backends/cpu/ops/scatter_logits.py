"""From the logits of some tokens to those of all."""

from typing import Annotated

from steelyard.backends.abi import Float, Pointer
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Fields, Stored
from steelyard.spec import ops


class ScatterLogitsArgs(OpArgs):
    function = "op_scatter_logits"
    x: structs.Buffer
    out: structs.Buffer
    offsets: Annotated[int, Pointer("const int64_t")]
    unlisted: Float


@kernel(ops.ScatterLogits, Fields(x=ROWS, offsets=Stored(("I64",)), out=ROWS))
def scatter_logits(ctx: LoweringContext, op: ops.ScatterLogits) -> ScatterLogitsArgs:
    return ScatterLogitsArgs(
        x=ctx.buffer(op.x), out=ctx.buffer(op.out), offsets=ctx.address(op.offsets), unlisted=ops.UNLISTED_LOGIT
    )

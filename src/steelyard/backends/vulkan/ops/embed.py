"""The embedding."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.gpu.structs import FloatPtr, StepView, Vector
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.supports import ANY, Fields
from steelyard.backends.vulkan.common.accepts import STEP_ROWS, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row
from steelyard.spec import ops


class EmbedParams(Params):
    function = "embed"
    step: StepView
    last: Annotated[int, Pointer("ResultEntry")]  # the last step's results, for tokens that are carried
    table: Vector
    width: I32
    scale: Float
    out: FloatPtr


@kernel(ops.Embed, Fields(table=VECTOR, out=STEP_ROWS, scale=ANY))
def embed(ctx: Context, op: ops.Embed, bucket: int) -> Iterator[Launch]:
    params = EmbedParams(
        step=ctx.step,
        last=ctx.address(RESULTS),
        table=ctx.vector(op.table),
        width=op.out.width,
        scale=op.scale,
        out=ctx.address(op.out),
    )
    yield Launch(params, grid=block_per_row, threads=128)

"""The embedding."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.gpu.structs import FloatPtr, StepView
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.supports import ANY, Fields, Stored
from steelyard.backends.vulkan import formats
from steelyard.backends.vulkan.common.accepts import STEP_ROWS
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.formats.planes import Planes, planes_of
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row
from steelyard.backends.vulkan.products.accepts import VECTORIZED
from steelyard.spec import ops

CONSTANTS = formats.CONSTANTS

_TABLE = Stored(formats.TABLE_FORMATS, formats.PACKED_FORMATS, width=VECTORIZED)


class EmbedParams(Params):
    function = "embed"
    step: StepView
    last: Annotated[int, Pointer("ResultEntry")]  # the last step's results, for tokens that are carried
    table: Planes
    width: I32
    scale: Float
    out: FloatPtr


@kernel(ops.Embed, Fields(table=_TABLE, out=STEP_ROWS, scale=ANY))
def embed(ctx: Context, op: ops.Embed, bucket: int) -> Iterator[Launch]:
    params = EmbedParams(
        step=ctx.step,
        last=ctx.address(RESULTS),
        table=planes_of(ctx, op.table),
        width=op.out.width,
        scale=op.scale,
        out=ctx.address(op.out),
    )
    yield Launch(params, grid=block_per_row, threads=128, defines=formats.defines(ctx.stacks[op.table].coding))

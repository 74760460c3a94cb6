"""Work that is done on the host: handovers, and the two launches around experts that are in host memory."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer
from steelyard.backends.gpu.structs import ConstIntPtr, FloatPtr
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.offload import experts
from steelyard.backends.supports import ANY, Each, Fields, Rows
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program, Space

_THREADS = 256


@kernel(ops.Handover, Fields(x=Each(Rows()), outs=Each(Rows()), look_up=ANY))
def handover(ctx: Context, op: ops.Handover, bucket: int) -> Iterable[Launch]:
    """The back end does it between two command buffers."""
    return ()


def host_scratch(program: Program) -> Iterator[Scratch]:
    """Where a step's rows and routes reach the CPU, and its sums come back."""
    layers = experts.layers_of(program.trace).values()
    widths = {
        experts.MISSED_ROWS: max(op.x.width for op in layers),
        experts.MISSED_ROUTES: max(op.routes.width for op in layers),
        experts.MISSED_SUMS: max(op.out.width for op in layers),
    }
    for name, width in widths.items():
        yield Scratch(name, F32.nbytes(program.limits.rows * width), Space.HOST)


class DropMissesParams(Params):
    function = "drop_misses"
    live_rows: ConstIntPtr
    routes: Annotated[int, Pointer("Choice")]
    top_k: I32
    slots: I32


def drop_misses(ctx: Context, op: ops.FusedMoe, slots: int) -> Launch:
    """Leave in the routes only the experts that the device has."""
    params = DropMissesParams(
        live_rows=ctx.live_rows(op.routes), routes=ctx.address(op.routes), top_k=op.top_k, slots=slots
    )
    return Launch(params, grid=block_per_row, threads=ctx.features.subgroup_size)


class AddMissesParams(Params):
    function = "add_misses"
    live_rows: ConstIntPtr
    sums: FloatPtr
    width: I32
    out: FloatPtr


def add_misses(ctx: Context, op: ops.FusedMoe) -> Launch:
    """Add the CPU's sums, which it reads across the link."""
    params = AddMissesParams(
        live_rows=ctx.live_rows(op.out),
        sums=ctx.address(experts.MISSED_SUMS),
        width=op.out.width,
        out=ctx.address(op.out),
    )
    runs = -(-op.out.width // _THREADS)
    return Launch(params, grid=lambda shape: (shape.rows, runs), threads=_THREADS)

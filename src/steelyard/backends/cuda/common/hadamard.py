"""Where the operand of a rotated format gets its Hadamard rotation, which happens once for all of its readers.

The op that writes it does so if it can (`can_fuse`). Otherwise one token is rotated by the matmul that reads it, and
more by a small kernel in between. So an op that knows nothing of rotations is still right.
"""

from collections.abc import Iterator
from functools import singledispatch

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import ConstIntPtr, HalfPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.spec import ops
from steelyard.spec.ops import Buffer

_THREADS = 128


class HadamardRowsParams(Params):
    function = "hadamard_rows"
    live_rows: ConstIntPtr
    width: I32
    x: HalfPtr


@singledispatch
def can_fuse(op: ops.Op, width: int, bucket: int) -> bool:
    """Whether an op's kernel rotates its result, which takes a whole rotation in one block. Op modules register."""
    return False


def _needed_width(ctx: Context, op: ops.Op) -> int:
    """The width of the rotation that an op's result needs, or 0. Only a buffer's last writer answers for it."""
    result = op.buffers[-1]
    return ctx.program.rotation(result) if ctx.program.trace.writers.get(result) is op else 0


def fused_width(ctx: Context, op: ops.Op, bucket: int) -> int:
    """The width of the rotation that the op's kernel must do, or 0."""
    width = _needed_width(ctx, op)
    return width if width and can_fuse(op, width, bucket) else 0


def on_load(ctx: Context, x: Buffer, bucket: int) -> bool:
    """Whether each block of x's one matmul rotates x as it loads it. For one token, that beats another kernel."""
    trace = ctx.program.trace
    if bucket != 1 or not ctx.program.rotation(x) or x not in trace.writers:  # an op rotates its other results itself
        return False
    if fused_width(ctx, trace.writers[x], bucket):
        return False
    reader = trace.ops[trace.lifetimes[x][-1]]
    return isinstance(reader, ops.LinearAdd | ops.Project) and reader.matrices == trace.readers[x]


def after(ctx: Context, op: ops.Op, bucket: int) -> Iterator[Launch]:
    """The launch that follows an op's own, if neither it nor the reader rotates its result."""
    result = op.buffers[-1]
    if _needed_width(ctx, op) and not fused_width(ctx, op, bucket) and not on_load(ctx, result, bucket):
        yield from rotate(ctx, result)


def rotate(ctx: Context, x: Buffer) -> Iterator[Launch]:
    """Rotate x in place, if its readers need that."""
    if width := ctx.program.rotation(x):
        blocks = ceil_div(x.width, 8 * _THREADS)
        yield Launch(
            HadamardRowsParams(live_rows=ctx.live_rows(x), width=x.width, x=ctx.address(x)),
            template=(ctx.operand_type(x), width),
            grid=lambda shape: (shape.rows, blocks),
            threads=_THREADS,
        )

"""The kernels for GPTQ in activation order, whose columns loading sorts as `backends/act_order.py` describes.

A small kernel puts the operand's columns in the same order, in place, so no matmul knows of it. Experts stay unsorted,
since each has an order of its own for the same operand.
"""

from collections import Counter
from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import ConstIntPtr, ConstWordPtr, HalfPtr, Matrix
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, block_per_row, ceil_div
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Weight

_SORTING_THREADS = 256
_MOST_THREADS = 512
_ON_WRITE_ROWS = 8
_WIDEST = 48 * 1024  # a row in 16 bits must fit the shared memory of every card


class SortColumnsParams(Params):
    function = "sort_columns"
    w: Matrix


class PermuteColumnsParams(Params):
    function = "permute_columns"
    live_rows: ConstIntPtr
    width: I32
    order: ConstWordPtr
    x: HalfPtr


def permutable_ops(ctx: Context) -> Iterator[ops.Op]:
    """The ops that only multiply their operand, and only by matrices in activation order that nothing else reads."""
    trace = ctx.program.trace
    reads = Counter(weight for op in trace.ops for weight in op.find(Weight))
    for op in trace.ops:
        if not isinstance(op, ops.Project | ops.LinearAdd | ops.GatedLinear) or op.x.width > _WIDEST:
            continue
        if all(ctx.is_unsorted(matrix) and reads[matrix] == 1 for matrix in op.matrices):
            yield op


def sort_columns(ctx: Context, matrix: Weight) -> Launch:
    """The launch that sorts a matrix, once its order is in the place of its group index."""
    return Launch(
        SortColumnsParams(w=ctx.matrix(matrix)),
        template=(ctx.decoder_type(matrix),),
        grid=lambda _: (ctx.stacks[matrix].rows,),
        threads=_SORTING_THREADS,
        shared_bytes=matrix.width,
    )


def _is_read_after(ctx: Context, x: Buffer, op: ops.Op) -> bool:
    trace = ctx.program.trace
    is_output = any(x in each.outputs.values() for each in trace.passes)
    return is_output or trace.ops[trace.lifetimes[x][-1]] is not op


def order_on_write(ctx: Context, x: Buffer, bucket: int) -> int:
    """The address of the order in which x's writer must put its columns, or 0. A gate of few rows can."""
    trace = ctx.program.trace
    writer = trace.writers.get(x)
    if bucket > _ON_WRITE_ROWS or not isinstance(writer, ops.GatedLinear):
        return 0
    readers = trace.readers[x]
    reader = trace.ops[trace.lifetimes[x][0] + 1]
    if not ctx.sorted_matrices.issuperset(readers + writer.matrices) or _is_read_after(ctx, x, reader):
        return 0
    return ctx.matrix(readers[0]).groups.data


def around(ctx: Context, op: ops.Op, bucket: int) -> tuple[list[Launch], list[Launch]]:
    """The launches before an op's own, and those after them, which restore an operand that is read again."""
    if ctx.sorted_matrices.isdisjoint(op.matrices):
        return [], []
    ((x, matrices),) = op.products.items()
    if order_on_write(ctx, x, bucket):
        return [], []
    turns = ceil_div(x.width, 8 * _MOST_THREADS)
    params = PermuteColumnsParams(
        live_rows=ctx.live_rows(x), width=x.width, order=ctx.matrix(matrices[0]).groups.data, x=ctx.address(x)
    )

    def permute(restores: bool) -> Launch:
        threads = WARP_SIZE * ceil_div(x.width, 8 * turns * WARP_SIZE)
        return Launch(params, block_per_row, threads, template=(turns, restores), shared_bytes=2 * x.width)

    return [permute(False)], [permute(True)] if _is_read_after(ctx, x, op) else []

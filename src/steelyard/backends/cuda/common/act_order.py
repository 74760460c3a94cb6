"""The kernels for GPTQ in activation order, whose columns loading sorts as `backends/act_order.py` describes.

A small kernel puts the operand's columns in the same order, in place, so no matmul knows of it. Each expert has
an order of its own, which `ops/moe_act_order.py` sees to.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import ConstIntPtr, ConstWordPtr, HalfPtr, Matrix
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, Shape, block_per_row, ceil_div
from steelyard.backends.offload.experts import are_offloaded
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Weight

_SORTING_THREADS = 256
_MOST_THREADS = 512
_ON_WRITE_ROWS = 8
_WIDEST = 48 * 1024  # a row in 16 bits must fit the shared memory of every card

_Dense = ops.Project | ops.LinearAdd | ops.GatedLinear


class SortColumnsParams(Params):
    function = "sort_columns"
    stack: Matrix


class PermuteColumnsParams(Params):
    function = "permute_columns"
    live_rows: ConstIntPtr
    width: I32
    order: ConstWordPtr
    x: HalfPtr


def sortable_products(ctx: Context) -> Iterator[tuple[Weight, ...]]:
    """The matrices by which one op multiplies one operand, if all are in activation order and nothing else reads them.

    The expert cache is filled from the host's experts while the model runs, so those are left out.
    """
    resident = not are_offloaded(ctx.program)
    trace = ctx.program.trace
    reads = Counter(weight for op in trace.ops for weight in op.find(Weight))
    for op in trace.ops:
        if not (isinstance(op, _Dense) or (isinstance(op, ops.FusedMoe) and resident)):
            continue
        for matrices in op.products.values():
            if all(ctx.is_unsorted(matrix) and reads[matrix] == 1 and matrix.width <= _WIDEST for matrix in matrices):
                yield matrices


def sort_columns(ctx: Context, matrix: Weight) -> Launch:
    """The launch that sorts a matrix, once its order is in the place of its group index."""
    stack = ctx.stacks[matrix]
    return Launch(
        SortColumnsParams(stack=ctx.matrix(matrix)),
        template=(ctx.decoder_type(matrix),),
        grid=lambda _: (stack.rows, stack.count),
        threads=_SORTING_THREADS,
        shared_bytes=matrix.width,
    )


def permutation(params: Params, width: int, grid: Callable[[Shape], tuple[int, ...]], *template: str | int) -> Launch:
    """The launch of a kernel that holds a `Permutation`. Its first template argument is the number of turns."""
    turns = ceil_div(width, 8 * _MOST_THREADS)
    threads = WARP_SIZE * ceil_div(width, 8 * turns * WARP_SIZE)
    return Launch(params, grid, threads, template=(turns, *template), shared_bytes=2 * width)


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
    if not isinstance(op, _Dense) or ctx.sorted_matrices.isdisjoint(op.matrices):
        return [], []
    ((x, matrices),) = op.products.items()
    if order_on_write(ctx, x, bucket):
        return [], []
    params = PermuteColumnsParams(
        live_rows=ctx.live_rows(x), width=x.width, order=ctx.matrix(matrices[0]).groups.data, x=ctx.address(x)
    )

    def permute(restores: bool) -> Launch:
        return permutation(params, x.width, block_per_row, restores)

    return [permute(False)], [permute(True)] if _is_read_after(ctx, x, op) else []

"""Mixture of experts. Their matmuls read the stored weights at every size of step.

Here each tile of sorted pairs is a small-M matmul. On Hopper, larger steps take the kernels of `moe_grouped`.
"""

from collections.abc import Iterator

from steelyard.backends.abi import I32, U64, Bool, Struct
from steelyard.backends.cuda.common import hadamard, small_m
from steelyard.backends.cuda.common.accepts import MATRIX, STEP, STEP_OPERAND, STEP_ROWS, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstBytePtr, FloatPtr, Linear, Operand, OperandForm
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops import moe_act_order, moe_grouped, moe_offload, moe_pairs, moe_product
from steelyard.backends.cuda.ops.moe_pairs import Routing
from steelyard.backends.cuda.ops.moe_product import (
    GATED_ACTIVATIONS,
    ExpertProduct,
    Product,
    down_product,
    inner_product,
)
from steelyard.backends.cuda.ops.route import TOP_K
from steelyard.backends.kernel import MIB, Scratch, kernel
from steelyard.backends.offload.experts import are_offloaded
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec import ops
from steelyard.spec.program import Program

CONSTANTS = moe_product.CONSTANTS

_COLUMNS_PER_WARP = 256  # the widest stride of any format: with fewer columns, a warp could have nothing to do
_PREFETCH_BYTES = 5 * MIB  # what an H100's memory delivers between one row's two matmuls
_ONE_ROW_OUTPUTS = 16  # of a block of `moe_down_one_row`


class NextMatrices(Struct):
    """The first bytes of each expert's next matrix, for a kernel to prefetch."""

    data: ConstBytePtr
    stride: U64
    bytes: I32


class MoeSmallMParams(Params):
    function = "moe_small_m"
    routing: Routing
    x: Operand
    product: ExpertProduct
    next: NextMatrices


class MoeDownOneRowParams(Params):
    function = "moe_down_one_row"
    routing: Routing
    x: Operand
    down: Linear
    weighted: Bool
    out: FloatPtr


def _scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    yield from moe_pairs.scratch(program, op)
    yield from moe_grouped.scratch(program, op)
    if are_offloaded(program):
        yield from moe_offload.scratch(program, op)


_STACK = Stored(MATRIX.formats, MATRIX.packed, width=VECTORIZED, transposed=ANY, transposed_in_fp8=ANY)
_EXPERTS = Fields(matrix=_STACK, bias=Maybe(VECTOR))


@kernel(
    ops.FusedMoe,
    Fields(
        x=STEP_OPERAND,
        routes=STEP_ROWS,
        inner=Each(_EXPERTS, count=Range(1, 2)),
        down=_EXPERTS,
        activation=OneOf(*GATED_ACTIVATIONS),
        limit=ANY,
        soft_caps=ANY,
        gated=ANY,
        interleaved=ANY,
        weighs_input=ANY,
        top_k=TOP_K,
        activated=STEP_OPERAND,
        out=Rows(rows=STEP, width=VECTORIZED),
    ),
    _scratch,
)
def fused_moe(ctx: Context, op: ops.FusedMoe, bucket: int) -> Iterator[Call]:
    rows = min(bucket, ctx.program.limits.rows)
    return moe_offload.lower(ctx, op, rows, _multiply) if are_offloaded(ctx.program) else _multiply(ctx, op, rows)


def _multiply(ctx: Context, op: ops.FusedMoe, rows: int) -> Iterator[Launch]:
    if moe_grouped.suits(ctx, op, rows):
        yield from moe_grouped.lower(ctx, op, rows)
        return
    is_sorted = moe_pairs.is_sorted(op, rows)
    tile_size = small_m.TILE_TOKENS * _token_tiles(op, rows)
    inner = inner_product(ctx, op)
    down = down_product(ctx, op)
    if is_sorted:
        yield from moe_pairs.sort(ctx, op, rows, tile_size, small_m.TILE_TOKENS)
    yield from moe_act_order.permute(ctx, op, inner, rows, tile_size, OperandForm.ROW_MAJOR)
    yield _small_m(ctx, op, rows, inner)
    yield from hadamard.rotate(ctx, op.activated)
    yield from moe_act_order.permute(ctx, op, down, rows, tile_size, OperandForm.ROW_MAJOR)
    if is_sorted:
        yield _small_m(ctx, op, rows, down)
        yield moe_pairs.combine(ctx, op)
    else:
        yield _down_one_row(ctx, op)


def _token_tiles(op: ops.FusedMoe, rows: int) -> int:
    rows_per_expert = moe_pairs.rows_per_expert(op, rows)
    return 1 if rows_per_expert <= 4 else 2 if rows_per_expert <= 8 else small_m.MAX_TILES


def _small_m(ctx: Context, op: ops.FusedMoe, rows: int, product: Product) -> Launch:
    token_tiles = _token_tiles(op, rows)
    tile_size = small_m.TILE_TOKENS * token_tiles
    row_blocks = ceil_div(product.weight_rows, small_m.BLOCK_OUTPUTS)
    warps = small_m.warps_per_block(row_blocks * moe_pairs.most_tiles(op, rows, tile_size), ctx.num_sms, token_tiles)
    warps = min(warps, ceil_div(product.width, _COLUMNS_PER_WARP))
    decoders = [small_m.decoder_type(ctx, product.x, matrix, rows) for matrix in product.matrices]
    stride = ctx.stacks[op.down.matrix].matrix_bytes
    prefetched = min(stride, _PREFETCH_BYTES // op.top_k)
    params = MoeSmallMParams(
        routing=moe_pairs.routing_of(ctx, op),
        x=product.operand,
        product=product.struct,
        next=NextMatrices(data=ctx.address(op.down.matrix), stride=stride, bytes=prefetched),
    )
    is_sorted = moe_pairs.is_sorted(op, rows)
    return Launch(
        params,
        template=(ctx.operand_type(product.x), token_tiles, warps, is_sorted, str(product.kind), *decoders),
        grid=lambda shape: (row_blocks, moe_pairs.most_tiles(op, min(shape.rows, rows), tile_size)),
        threads=WARP_SIZE * warps,
    )


def _down_one_row(ctx: Context, op: ops.FusedMoe) -> Launch:
    grid = (ceil_div(op.out.width, _ONE_ROW_OUTPUTS),)
    most_warps = 24 if grid[0] <= ctx.num_sms else 16  # so that all the blocks run at once
    warps = max(1, min(most_warps // op.top_k, ceil_div(op.down.inputs.size, _COLUMNS_PER_WARP)))
    params = MoeDownOneRowParams(
        routing=moe_pairs.routing_of(ctx, op),
        x=ctx.operand(op.activated),
        down=ctx.linear(op.down),
        weighted=not op.weighs_input,
        out=ctx.address(op.out),
    )
    decoder = small_m.decoder_type(ctx, op.activated, op.down.matrix, 1)
    template = (ctx.operand_type(op.activated), warps, op.top_k, decoder)
    return Launch(params, template=template, grid=lambda _: grid, threads=WARP_SIZE * warps * op.top_k)

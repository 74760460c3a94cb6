"""Mixture of experts. Their matmuls read the stored weights at every size of step.

Here each tile of sorted pairs is a small-M matmul.
"""

from collections.abc import Iterator

from steelyard.backends.cuda.common import hadamard, small_m
from steelyard.backends.cuda.common.accepts import MATRIX, STEP, STEP_OPERAND, STEP_ROWS, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops import moe_pairs, moe_product
from steelyard.backends.cuda.ops.moe_pairs import Routing
from steelyard.backends.cuda.ops.moe_product import (
    GATED_ACTIVATIONS,
    ExpertProduct,
    Product,
    down_product,
    inner_product,
)
from steelyard.backends.cuda.ops.route import TOP_K
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.spec import ops

CONSTANTS = moe_product.CONSTANTS

_COLUMNS_PER_WARP = 256  # the widest stride of any format: with fewer columns, a warp could have nothing to do


class MoeSmallMParams(Params):
    function = "moe_small_m"
    routing: Routing
    x: Operand
    product: ExpertProduct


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
        gated=ANY,
        interleaved=ANY,
        weighs_input=ANY,
        top_k=TOP_K,
        activated=STEP_OPERAND,
        out=Rows(rows=STEP, width=VECTORIZED),
    ),
    moe_pairs.scratch,
)
def fused_moe(ctx: Context, op: ops.FusedMoe, bucket: int) -> Iterator[Call]:
    rows = min(bucket, ctx.program.limits.rows)
    if _is_sorted(op, rows):
        yield from moe_pairs.sort(ctx, op, rows, small_m.TILE_TOKENS * _token_tiles(op, rows), small_m.TILE_TOKENS)
    yield _small_m(ctx, op, rows, inner_product(ctx, op))
    yield from hadamard.rotate(ctx, op.activated)
    yield _small_m(ctx, op, rows, down_product(ctx, op))
    yield moe_pairs.combine(ctx, op, _is_sorted(op, rows))


def _is_sorted(op: ops.FusedMoe, rows: int) -> bool:
    """One row's pairs are each a tile as they stand, unless `activated` has no room for all of them."""
    return rows > 1 or op.activated.axis.parts < op.top_k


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
    return Launch(
        MoeSmallMParams(routing=moe_pairs.routing_of(ctx, op), x=ctx.operand(product.x), product=product.struct),
        template=(ctx.operand_type(product.x), token_tiles, warps, _is_sorted(op, rows), str(product.kind), *decoders),
        grid=lambda shape: (row_blocks, moe_pairs.most_tiles(op, min(shape.rows, rows), tile_size)),
        threads=WARP_SIZE * warps,
    )

"""The operands of experts in activation order, once loading has sorted their columns (`common/act_order.py`).

Each expert has an order of its own, so the first matmul reads a copy of a row for each of its pairs. The second one's
operand already has a row for each pair, and is permuted in place.
"""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common import act_order
from steelyard.backends.cuda.common.structs import ConstHalfPtr, HalfPtr, OperandForm, Table
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, Shape, ceil_div
from steelyard.backends.cuda.ops import moe_pairs
from steelyard.backends.cuda.ops.moe_pairs import Routing
from steelyard.backends.cuda.ops.moe_product import Product
from steelyard.spec import ops

_PLACES_A_BLOCK = 8  # of a full tile, which share one reading of their order
_BLOCKS_A_SMALL_TILE = 4  # whose latency matters more


class MoePermuteColumnsParams(Params):
    function = "moe_permute_columns"
    routing: Routing
    orders: Table
    width: I32
    x: ConstHalfPtr
    out: HalfPtr


def permute(
    ctx: Context, op: ops.FusedMoe, product: Product, rows: int, tile_size: int, form: OperandForm
) -> Iterator[Launch]:
    """The launch that comes before a product whose columns are sorted, and leaves its operand in a form."""
    if not product.permuted:
        return
    params = MoePermuteColumnsParams(
        routing=moe_pairs.routing_of(ctx, op),
        orders=ctx.matrix(product.matrices[0]).groups,
        width=product.width,
        x=ctx.address(product.x),
        out=product.operand.data,
    )
    shares = min(rows, max(_BLOCKS_A_SMALL_TILE, ceil_div(tile_size, _PLACES_A_BLOCK)))

    def grid(shape: Shape) -> tuple[int, int]:
        return shares, moe_pairs.most_tiles(op, min(shape.rows, rows), tile_size)

    is_sorted = moe_pairs.is_sorted(op, rows)
    yield act_order.permutation(params, product.width, grid, is_sorted, product.kind.inner, form.name)

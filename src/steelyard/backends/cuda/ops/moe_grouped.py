"""The experts' matmuls on Hopper, as grouped products on wgmma."""

from collections.abc import Iterator
from typing import NamedTuple

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.buckets import HOPPER_SMALL_M_ROWS
from steelyard.backends.cuda.common import hadamard, staged_operand
from steelyard.backends.cuda.common.structs import OperandForm, StagedOperand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import Launch, Params, Shape, ceil_div
from steelyard.backends.cuda.ops import moe_act_order, moe_pairs, moe_product
from steelyard.backends.cuda.ops.moe_pairs import Routing
from steelyard.backends.cuda.ops.moe_product import ExpertProduct, Product, down_product, inner_product
from steelyard.backends.cuda.tensor_map import TensorMap, tensor_map
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

CONSTANTS = moe_product.CONSTANTS

_KIB = 1 << 10
_PIECE_ROWS = 256  # of weights
_TOKENS = 128  # the most in a tile
_TOKEN_STEP = 32  # between the widths of wgmmas
_THREADS = 384
_SWIZZLED_ROW = 128  # bytes
_CHUNK = 32  # columns, within which fragment order moves values
_SHARED_BYTES = 221 * _KIB
_SHARED_BYTES_BESIDE_L1 = 128 * _KIB  # weights on their way to a decoder need the rest as L1 cache

# The mean rows of an expert from which this beats small-M matmuls on an H100.
# Decoded weights arrive more slowly here.
_FROM_ROWS = 1
_FROM_ROWS_IF_DECODED = 9


class GroupedMatmul(Struct):
    routing: Routing
    x: StagedOperand
    x_scale: Float
    places_in_row: I32  # of the experts' activations
    product: ExpertProduct
    row_blocks: I32  # pieces of one tile


class MoeGroupedParams(Params):
    function = "moe_grouped"
    gate: TensorMap
    up: TensorMap
    grouped: GroupedMatmul


class _Source(NamedTuple):
    """Where a product finds its operand."""

    form: OperandForm
    place: StagedOperand


def scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    if _may_suit(op, program.limits.rows):
        yield from staged_operand.scratch(program, op.x)
        yield from staged_operand.scratch(program, op.activated)


def _may_suit(op: ops.FusedMoe, rows: int) -> bool:
    whole_chunks = all(matrix.shape[-1] % _CHUNK == 0 for matrix in op.matrices)
    return whole_chunks and rows > HOPPER_SMALL_M_ROWS and moe_pairs.rows_per_expert(op, rows) >= _FROM_ROWS


def suits(ctx: Context, op: ops.FusedMoe, rows: int) -> bool:
    if not ctx.hopper or not _may_suit(op, rows):
        return False
    decodes = _form(ctx, inner_product(ctx, op)) is OperandForm.FRAGMENT_ORDER
    return not decodes or moe_pairs.rows_per_expert(op, rows) >= _FROM_ROWS_IF_DECODED


def _form(ctx: Context, product: Product) -> OperandForm:
    formats = {ctx.program.formats[matrix] for matrix in product.matrices}
    if formats == {ctx.precision.operand(product.x).format}:
        return OperandForm.ROW_MAJOR
    if len(formats) == 1 and all(staged_operand.takes_fp8(ctx, matrix) for matrix in product.matrices):
        return OperandForm.FP8_GROUPS
    return OperandForm.FRAGMENT_ORDER


def lower(ctx: Context, op: ops.FusedMoe, rows: int) -> Iterator[Launch]:
    inner = inner_product(ctx, op)
    down = down_product(ctx, op)
    inner_form = _form(ctx, inner)
    down_form = _form(ctx, down)
    # FP8's scales, a rotation and a permutation each need more of a row than a warp has.
    direct = down_form is not OperandForm.FP8_GROUPS and not ctx.program.rotation(op.activated) and not down.permuted

    if not inner.permuted:
        yield from staged_operand.stage(ctx, op.x, inner_form)
    yield from moe_pairs.sort(ctx, op, rows, _TOKENS, _TOKEN_STEP)
    yield from moe_act_order.permute(ctx, op, inner, rows, _TOKENS, inner_form)
    x = _source(ctx, inner, inner_form)
    yield _launch(ctx, op, inner, x, down_form if direct else OperandForm.ROW_MAJOR)
    if direct:
        activated = _Source(down_form, staged_operand.in_own_buffer(ctx, op.activated))
    else:
        yield from hadamard.rotate(ctx, op.activated)
        yield from moe_act_order.permute(ctx, op, down, rows, _TOKENS, down_form)
        if not down.permuted:
            yield from staged_operand.stage(ctx, op.activated, down_form)
        activated = _source(ctx, down, down_form)
    yield _launch(ctx, op, down, activated, OperandForm.ROW_MAJOR)
    yield moe_pairs.combine(ctx, op)


def _source(ctx: Context, product: Product, form: OperandForm) -> _Source:
    """Where a product's operand is, once it has been permuted or staged."""
    if product.permuted:
        return _Source(form, StagedOperand(data=product.operand.data))
    return _Source(form, staged_operand.place(ctx, product.x, form))


def _weights_map(ctx: Context, matrix: Weight, form: OperandForm) -> TensorMap:
    if form is OperandForm.FRAGMENT_ORDER:
        return TensorMap()
    stack = ctx.stacks[matrix]
    item_bytes = 1 if form is OperandForm.FP8_GROUPS else 2
    shape = (stack.width, stack.count * stack.rows)
    box = (_SWIZZLED_ROW // item_bytes, _PIECE_ROWS // 2)
    return tensor_map(ctx.address(matrix), item_bytes, shape, box, swizzle=_SWIZZLED_ROW)


def _formats(ctx: Context, product: Product, form: OperandForm) -> list[str]:
    if form is OperandForm.FRAGMENT_ORDER:
        return [ctx.decoder_type(matrix) for matrix in product.matrices]
    tables = ctx.stacks[product.matrices[0]].tables
    return [FLOAT_TYPES[tables.scale_format.name] if tables else "void"] * 2


def _stage_bytes(form: OperandForm) -> int:
    if form is OperandForm.FRAGMENT_ORDER:
        return _TOKENS * _SWIZZLED_ROW
    return (_TOKENS + _PIECE_ROWS) * _SWIZZLED_ROW + (_KIB if form is OperandForm.FP8_GROUPS else 0)


def _launch(ctx: Context, op: ops.FusedMoe, product: Product, x: _Source, out_form: OperandForm) -> Launch:
    row_blocks = ceil_div(product.weight_rows, _PIECE_ROWS)
    grouped = GroupedMatmul(
        routing=moe_pairs.routing_of(ctx, op),
        x=x.place,
        x_scale=ctx.precision.operand(product.x).scale,
        places_in_row=op.activated.axis.parts,
        product=product.struct,
        row_blocks=row_blocks,
    )
    gate, up = (_weights_map(ctx, matrix, x.form) for matrix in product.matrices)
    stage_bytes = _stage_bytes(x.form)
    room = _SHARED_BYTES_BESIDE_L1 if x.form is OperandForm.FRAGMENT_ORDER else _SHARED_BYTES
    stages = room // stage_bytes

    def grid(shape: Shape) -> tuple[int]:
        return (min(ctx.num_sms, row_blocks * moe_pairs.most_tiles(op, shape.rows, _TOKENS)),)

    kinds = (ctx.operand_type(product.x), x.form, str(product.kind), out_form)
    return Launch(
        MoeGroupedParams(gate=gate, up=up, grouped=grouped),
        template=(*kinds, _TOKENS, _TOKEN_STEP, stages, *_formats(ctx, product, x.form)),
        grid=grid,
        threads=_THREADS,
        shared_bytes=stages * stage_bytes + 2 * _KIB,  # for alignment, and for the barriers
    )

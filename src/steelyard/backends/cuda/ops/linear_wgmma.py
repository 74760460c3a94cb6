"""Matmuls on Hopper, which read the stored weights at any number of rows: their tilings and their launch."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, NamedTuple

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.buckets import HOPPER_SMALL_M_ROWS
from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.common.staged_operand import Product
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    ConstFloatPtr,
    ConstIntPtr,
    FloatPtr,
    KvCacheView,
    Linear,
    OperandForm,
    StagedOperand,
    StepView,
    Vector,
    WordPtr,
)
from steelyard.backends.cuda.common.workspace import WORKSPACE
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.cuda.precision import operand_format
from steelyard.backends.cuda.tensor_map import TensorMap, tensor_map
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops, weights
from steelyard.spec.formats import BF16
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

_KIB = 1 << 10

MAX_LINEARS = 3
STEP_COLUMNS = 256  # the finest cut of a piece's width, and whole blocks of every format
WARPGROUPS = 2  # that multiply
PATCH_BYTES = 20 * _KIB  # of shared memory, which results cross
CONSTANTS = {
    "MAX_LINEARS": MAX_LINEARS,
    "STEP_COLUMNS": STEP_COLUMNS,
    "WARPGROUPS": WARPGROUPS,
    "PATCH_BYTES": PATCH_BYTES,
}

_WARPGROUP_THREADS = 128
_BLOCK_ROWS = 64 * WARPGROUPS  # of weights, where each warpgroup has one tile
_SWIZZLED_ROW = 128  # bytes
_SHARED_BYTES = 227 * _KIB  # the most for a block
_BESIDE_STAGES = 2 * _KIB + PATCH_BYTES  # see pipeline.cuh
_MOST_STAGES = 8
_MOST_CUTS = 8
_LARGE_STEP_ROWS = 1024
_LONG_PRODUCT = 12e9  # multiplications, from which on an H100 pieces of 256 tokens end sooner
_HANDED_FLAGS = Scratch("flags of handed sums", 16 * _KIB)


class Turns(Struct):
    """RoPE, and the cache that takes the keys and values."""

    step: StepView
    cache: KvCacheView
    frequencies: ConstFloatPtr
    divisors: Vector
    magnitude: Float


class Matmul(Struct):
    """Up to three linears of one operand. A gate's two are the first, and give one result."""

    live_rows: ConstIntPtr
    x: StagedOperand
    x_scale: Float
    linears: Annotated[tuple[Linear, ...], Length(MAX_LINEARS)]
    # Up to the end of each linear: first where a cluster shares its tokens, and then where it shares its weights.
    row_pieces: Annotated[tuple[I32, ...], Length(2 * MAX_LINEARS)]
    # For `Write`.
    outs: Annotated[tuple[FloatPtr, ...], Length(MAX_LINEARS)]
    adds: I32
    # For `Gate`.
    gated: StagedOperand
    gated_inverse_scale: Float
    limit: Float
    # For `RopeAndStore`.
    turns: Turns
    # For stream_k.cuh.
    most_cuts: I32
    enough: I32
    handed_sums: FloatPtr
    handed_flags: WordPtr


class MatmulWgmmaParams(Params):
    function = "matmul_wgmma"
    x: TensorMap
    w0: TensorMap
    w1: TensorMap
    w2: TensorMap
    matmul: Matmul


class Tiling(NamedTuple):
    """The shape of a piece of the output, and how pieces are dealt out."""

    tokens: int
    narrow: int  # fewer tokens, which the kernel takes instead if they fit the live rows better
    tiles: int  # of weights, for each warpgroup
    cluster: int
    enough: float  # the share of workers that must be busy for cuts to fall alike in every piece


def scratch(program: Program, op: ops.Op) -> Iterator[Scratch]:
    if program.capacity(op.rows) <= HOPPER_SMALL_M_ROWS:
        return
    yield WORKSPACE
    yield _HANDED_FLAGS
    if operand_format(program) != BF16:
        for x in op.products:
            yield from staged_operand.scratch(program, x)


def gate_limit(op: ops.GatedLinear | ops.Activate) -> float:
    return math.inf if op.limit is None else op.limit


@staged_operand.can_write.register
def _gate_writes_forms(op: ops.GatedLinear, ctx: Context, form: OperandForm, bucket: int) -> bool:
    own_form = staged_operand.form_of(ctx, op, bucket)
    if own_form is None or ctx.program.rotation(op.out):
        return False
    # A block that decodes its weights has only half of an FP8 group.
    return not (own_form is OperandForm.FRAGMENT_ORDER and form is OperandForm.FP8_GROUPS)


def choose_tiling(ctx: Context, op: Product, form: OperandForm, bucket: int) -> Tiling:
    """Large pieces multiply faster, but small ones have less to hand over and to write when they end."""
    rows = min(bucket, ctx.program.capacity(op.rows))
    outputs = sum(matrix.shape[0] for matrix in op.matrices)
    tokens = next((width for width in (32, 64) if rows <= width), 128)
    # At the power limit, fewer trips to L2 leave more for the tensor cores.
    cluster = 2 if rows > _LARGE_STEP_ROWS else 1
    if form is OperandForm.FRAGMENT_ORDER:
        if rows <= 128 or rows * outputs * op.x.width < _LONG_PRODUCT:
            # Where cuts fall unevenly a block finishes two pieces, and RoPE makes that long beside so few rows.
            enough = 0.6 if isinstance(op, ops.Project) and rows <= 256 else 0.85
            return Tiling(tokens, narrow=tokens, tiles=1, cluster=1, enough=enough)
        narrow = 256 if rows > _LARGE_STEP_ROWS else 192  # among many pieces, a second loop saves little
        return Tiling(256, narrow, tiles=1, cluster=cluster, enough=0.85)
    large_pieces = ceil_div(rows, tokens) * ceil_div(outputs, 2 * _BLOCK_ROWS)
    tiles = 2 if isinstance(op, ops.GatedLinear) or large_pieces >= 0.9 * ctx.num_sms else 1
    # These weights are larger, and pieces share them through L2 only if they reach the same columns together.
    return Tiling(tokens, tokens, tiles, cluster if tiles == 2 else 1, enough=0.6)


def _linears(op: Product) -> tuple[weights.Linear, ...]:
    if isinstance(op, ops.Project):
        return op.linears
    return (op.linear,) if isinstance(op, ops.LinearAdd) else (op.gate, op.up)


def _row_pieces(op: Product, piece_rows: int) -> Iterator[int]:
    if isinstance(op, ops.GatedLinear):
        pieces = [ceil_div(op.out.width, piece_rows // 2)]
    else:
        pieces = [ceil_div(linear.matrix.shape[0], piece_rows) for linear in _linears(op)]
    return accumulate(pieces + [0] * (MAX_LINEARS - len(pieces)))


def _matmul(ctx: Context, op: Product, x: StagedOperand, tiling: Tiling) -> Matmul:
    block_rows = tiling.tiles * _BLOCK_ROWS
    matmul = Matmul(
        live_rows=ctx.live_rows(op.x),
        x=x,
        x_scale=ctx.precision.operand(op.x).scale,
        linears=tuple(map(ctx.linear, _linears(op))),
        row_pieces=(*_row_pieces(op, tiling.cluster * block_rows), *_row_pieces(op, block_rows)),
        most_cuts=min(_MOST_CUTS, ceil_div(op.x.width, STEP_COLUMNS)),
        enough=int(tiling.enough * ctx.num_sms / tiling.cluster),
        handed_sums=ctx.address(WORKSPACE.name),
        handed_flags=ctx.address(_HANDED_FLAGS.name),
    )
    if isinstance(op, ops.GatedLinear):
        matmul.gated = staged_operand.in_own_buffer(ctx, op.out)
        matmul.gated_inverse_scale = 1 / ctx.precision.operand(op.out).scale
        matmul.limit = gate_limit(op)
    elif isinstance(op, ops.LinearAdd):
        matmul.outs = (ctx.address(op.residual),)
        matmul.adds = True
    else:
        matmul.outs = tuple(map(ctx.address, op.outs))
    return matmul


def _turns(ctx: Context, op: ops.RopeAndCache) -> Turns:
    return Turns(
        step=ctx.step,
        cache=ctx.kv_cache(op.cache),
        frequencies=ctx.address(op.rope),
        divisors=ctx.vector(op.rope.divisors),
        magnitude=op.rope.magnitude,
    )


def _finish_type(ctx: Context, op: Product, bucket: int) -> str:
    """The type of linear_results.cuh that writes the op's result."""
    if not isinstance(op, ops.GatedLinear):
        return "Write"
    form = staged_operand.held_form(ctx, op.out, bucket)
    return f"Gate<{ctx.operand_type(op.out)}, {ACTIVATIONS[op.activation].name}, {form.name}>"


def _format_type(ctx: Context, matrix: Weight, form: OperandForm) -> str:
    """What the main loop needs to know of a matrix: nothing, the type of its scales, or its decoder."""
    if form is OperandForm.ROW_MAJOR:
        return "void"
    if form is OperandForm.FP8_GROUPS:
        tables = ctx.stacks[matrix].tables
        assert tables
        return FLOAT_TYPES[tables.scale_format.name]
    return ctx.decoder_type(matrix)


def _stage_bytes(form: OperandForm, tiling: Tiling) -> int:
    box = tiling.tokens * _SWIZZLED_ROW
    if form is OperandForm.FRAGMENT_ORDER:
        return 2 * box
    scales = _KIB if form is OperandForm.FP8_GROUPS else 0
    return box + tiling.tiles * _BLOCK_ROWS * _SWIZZLED_ROW + scales


def _rows_map(address: int, rows: int, width: int, box_rows: int, form: OperandForm) -> TensorMap:
    item_bytes = 1 if form is OperandForm.FP8_GROUPS else 2
    box = (_SWIZZLED_ROW // item_bytes, box_rows)
    return tensor_map(address, item_bytes, (width, rows), box, swizzle=_SWIZZLED_ROW)


def lower(
    ctx: Context, op: Product, form: OperandForm, bucket: int, rope: ops.RopeAndCache | None = None
) -> Iterator[Launch]:
    """With `rope`, the launch does that op too: see linear_rope.py."""
    if staged_operand.held_form(ctx, op.x, bucket) is form:
        x = staged_operand.in_own_buffer(ctx, op.x)
    else:
        x = staged_operand.place(ctx, op.x, form)
        yield from staged_operand.stage(ctx, op.x, form)

    tiling = choose_tiling(ctx, op, form, bucket)
    matrices = [linear.matrix for linear in _linears(op)]
    x_map = _rows_map(x.data, ctx.program.capacity(op.x.rows), op.x.width, tiling.tokens // tiling.cluster, form)
    maps = [TensorMap()] * MAX_LINEARS
    if form is not OperandForm.FRAGMENT_ORDER:
        box_rows = _BLOCK_ROWS // tiling.cluster
        for index, matrix in enumerate(matrices):
            maps[index] = _rows_map(ctx.address(matrix), matrix.shape[0], op.x.width, box_rows, form)

    formats = [_format_type(ctx, matrix, form) for matrix in matrices]
    if len(set(formats)) == 1:
        formats = formats[:1]  # so that ops share the kernel
    stage_bytes = _stage_bytes(form, tiling)
    stages = min((_SHARED_BYTES - _BESIDE_STAGES) // stage_bytes, _MOST_STAGES)
    shape = (tiling.tokens, tiling.narrow, tiling.tiles, stages, tiling.cluster)
    grid = (ctx.num_sms // tiling.cluster * tiling.cluster,)
    matmul = _matmul(ctx, op, x, tiling)
    finish = _finish_type(ctx, op, bucket)
    if rope:
        matmul.turns = _turns(ctx, rope)
        finish = f"RopeAndStore<{ctx.cache_type(rope.cache)}>"
    yield Launch(
        MatmulWgmmaParams(x=x_map, w0=maps[0], w1=maps[1], w2=maps[2], matmul=matmul),
        template=(ctx.operand_type(op.x), form, finish, *shape, *formats),
        grid=lambda _: grid,
        threads=_WARPGROUP_THREADS * (WARPGROUPS + 1),
        shared_bytes=stages * stage_bytes + _BESIDE_STAGES,
        cluster=tiling.cluster,
    )

"""Matmuls on Hopper, which read the stored weights at any number of rows."""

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
    ConstIntPtr,
    FloatPtr,
    Linear,
    Operand,
    OperandForm,
    StagedOperand,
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

MAX_LINEARS = 3
STEP_COLUMNS = 256  # the finest cut of a piece's width, and whole blocks of every format
WARPGROUPS = 2  # warpgroups that multiply
CONSTANTS = {"WARPGROUPS": WARPGROUPS, "MAX_LINEARS": MAX_LINEARS, "STEP_COLUMNS": STEP_COLUMNS}

KIB = 1 << 10
_TILE_ROWS = 64
_SWIZZLED_ROW = 128
_SHARED_BYTES = 225 * KIB
_MOST_STAGES = 8
_LONG_PRODUCT = 12e9  # multiplications, from which on an H100 pieces of 256 tokens end sooner
_HANDED_FLAGS = Scratch("flags of handed sums", 16 * KIB)


class Matmul(Struct):
    live_rows: ConstIntPtr
    x: StagedOperand
    x_scale: Float
    linears: Annotated[tuple[Linear, ...], Length(MAX_LINEARS)]
    row_pieces: Annotated[tuple[I32, ...], Length(MAX_LINEARS)]  # up to the end of each linear
    outs: Annotated[tuple[FloatPtr, ...], Length(MAX_LINEARS)]
    adds: I32  # to `outs`
    gated: Operand
    gated_form: OperandForm
    limit: Float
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
    tiles: int  # of weights, for each warpgroup
    cluster: int = 1
    most_cuts: int = 8
    enough: float = 0.85  # the share of workers that must be busy for cuts to fall alike in every piece


def scratch(program: Program, op: ops.Op) -> Iterator[Scratch]:
    if program.capacity(op.rows) <= HOPPER_SMALL_M_ROWS:
        return
    yield WORKSPACE
    yield _HANDED_FLAGS
    if operand_format(program) != BF16:
        for x in op.products:
            yield from staged_operand.scratch(program, x)


def gate_limit(op: ops.GatedLinear) -> float:
    return math.inf if op.limit is None else op.limit


def _linears(op: Product) -> tuple[weights.Linear, ...]:
    if isinstance(op, ops.Project):
        return op.linears
    return (op.linear,) if isinstance(op, ops.LinearAdd) else (op.gate, op.up)


@staged_operand.can_write.register
def _gate_orders_its_result(op: ops.GatedLinear, ctx: Context, form: OperandForm, bucket: int) -> bool:
    on_wgmma = staged_operand.form_of(ctx, op, bucket) is not None
    return on_wgmma and form is OperandForm.FRAGMENT_ORDER and not ctx.program.rotation(op.out)


def choose_tiling(ctx: Context, op: Product, form: OperandForm, bucket: int) -> Tiling:
    """Large pieces multiply faster, but small ones have less to hand over and to write when they end."""
    rows = min(bucket, ctx.program.capacity(op.rows))
    outputs = sum(matrix.shape[0] for matrix in op.matrices)
    if form is OperandForm.FRAGMENT_ORDER:
        long = bucket >= 256 and rows * outputs * op.x.width >= _LONG_PRODUCT
        return Tiling(256 if long else min(bucket, 128), tiles=1)
    tokens = min(bucket, 128)
    large_pieces = ceil_div(rows, tokens) * ceil_div(outputs, 2 * WARPGROUPS * _TILE_ROWS)
    tiles = 2 if isinstance(op, ops.GatedLinear) or large_pieces >= 0.9 * ctx.num_sms else 1
    # Pieces share their weights through L2 only if they reach the same columns at the same time.
    return Tiling(tokens, tiles, cluster=2 if rows > 1024 else 1, enough=0.6)


def _stage_bytes(form: OperandForm, tiling: Tiling) -> int:
    box = tiling.tokens * _SWIZZLED_ROW
    if form is OperandForm.FRAGMENT_ORDER:
        return 2 * box
    weight_bytes = tiling.tiles * WARPGROUPS * _TILE_ROWS * _SWIZZLED_ROW
    return box + weight_bytes + (KIB if form is OperandForm.FP8_GROUPS else 0)


def launches(ctx: Context, op: Product, form: OperandForm, bucket: int, tiling: Tiling) -> Iterator[Launch]:
    linears = _linears(op)
    width = op.x.width
    gated = isinstance(op, ops.GatedLinear)
    if staged_operand.held_form(ctx, op.x, bucket) is form:
        x = staged_operand.in_own_buffer(ctx, op.x)
    else:
        x = staged_operand.place(ctx, op.x, form)
        yield from staged_operand.stage(ctx, op.x, form)
    item_bytes = 1 if form is OperandForm.FP8_GROUPS else 2

    def rows_map(address: int, rows: int, box_rows: int) -> TensorMap:
        box = (_SWIZZLED_ROW // item_bytes, box_rows)
        return tensor_map(address, item_bytes, (width, rows), box, swizzle=_SWIZZLED_ROW)

    maps = [TensorMap()] * MAX_LINEARS
    if form is not OperandForm.FRAGMENT_ORDER:
        for index, linear in enumerate(linears):
            maps[index] = rows_map(ctx.address(linear.matrix), linear.matrix.shape[0], WARPGROUPS * _TILE_ROWS)

    piece_rows = tiling.tiles * WARPGROUPS * tiling.cluster * _TILE_ROWS // (2 if gated else 1)
    pieces = [ceil_div(linear.matrix.shape[0], piece_rows) for linear in (linears[:1] if gated else linears)]
    workers = ctx.num_sms // tiling.cluster
    matmul = Matmul(
        live_rows=ctx.live_rows(op.x),
        x=x,
        x_scale=ctx.precision.operand(op.x).scale,
        linears=tuple(map(ctx.linear, linears)),
        row_pieces=tuple(accumulate(pieces + [0] * (MAX_LINEARS - len(pieces)))),
        most_cuts=min(tiling.most_cuts, ceil_div(width, STEP_COLUMNS)),
        enough=int(tiling.enough * workers),
        handed_sums=ctx.address(WORKSPACE.name),
        handed_flags=ctx.address(_HANDED_FLAGS.name),
    )
    if isinstance(op, ops.GatedLinear):
        matmul.gated = ctx.operand(op.out)
        matmul.gated_form = staged_operand.held_form(ctx, op.out, bucket)
        matmul.limit = gate_limit(op)
        finish = f"Gate<{ctx.operand_type(op.out)}, {ACTIVATIONS[op.activation].name}>"
    elif isinstance(op, ops.LinearAdd):
        matmul.outs = (ctx.address(op.residual),)
        matmul.adds = True
        finish = "Write"
    else:
        matmul.outs = tuple(map(ctx.address, op.outs))
        finish = "Write"

    if form is OperandForm.FP8_GROUPS:
        tables = ctx.stacks[linears[0].matrix].tables
        assert tables
        formats = [FLOAT_TYPES[tables.scale_format.name]]
    elif form is OperandForm.ROW_MAJOR:
        formats = ["void"]
    else:
        formats = [ctx.decoder_type(linear.matrix) for linear in linears]
    if len(set(formats)) == 1:
        formats = formats[:1]  # so that ops share the kernel
    stage_bytes = _stage_bytes(form, tiling)
    stages = min(_SHARED_BYTES // stage_bytes, _MOST_STAGES)
    x_map = rows_map(x.data, ctx.program.capacity(op.x.rows), tiling.tokens // tiling.cluster)
    shape = (tiling.tokens, tiling.tiles, stages, tiling.cluster)
    yield Launch(
        MatmulWgmmaParams(x=x_map, w0=maps[0], w1=maps[1], w2=maps[2], matmul=matmul),
        template=(ctx.operand_type(op.x), form, finish, *shape, *formats),
        grid=lambda _: (workers * tiling.cluster,),
        threads=128 * (WARPGROUPS + 1),
        shared_bytes=stages * stage_bytes + 2 * KIB,
        cluster=tiling.cluster,
    )


def lower(ctx: Context, op: Product, form: OperandForm, bucket: int) -> Iterator[Launch]:
    yield from launches(ctx, op, form, bucket, choose_tiling(ctx, op, form, bucket))

"""Matmuls. For small M our kernel reads the stored weights directly; for large M cuBLAS reads them as 16-bit floats."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.buckets import SMALL_M_ROWS
from steelyard.backends.cuda.common import act_order, hadamard, l2_prefetch, small_m, staged_operand
from steelyard.backends.cuda.common.accepts import ACTIVATION, LINEAR, OPERAND
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    ROW_GROUP,
    ConstHalfPtr,
    ConstIntPtr,
    ConstWordPtr,
    FloatPtr,
    HalfPtr,
    L2Prefetch,
    Linear,
    Matrix,
    Operand,
    Vector,
)
from steelyard.backends.cuda.common.workspace import CONVERTED, WORKSPACE
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import COVER_THREADS, blocks_to_cover
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Gemm, Launch, Params, block_per_row, ceil_div
from steelyard.backends.cuda.ops import linear_wgmma
from steelyard.backends.cuda.precision import operand_format
from steelyard.backends.kernel import MIB, Scratch, kernel
from steelyard.backends.layout import Key
from steelyard.backends.supports import ANY, Each, Fields, Range, Rows
from steelyard.spec import ops, weights
from steelyard.spec.formats import BF16, F16, F32, Format
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

_DEQUANTIZED_BYTES = 128 * MIB
_CONVERTED_F16_BYTES = 16 * MIB  # an F16 matrix is read in place, unless its operand turns out to need BF16
_UP = "up projection"

_MAX_PROJECTIONS = 3
_PREFETCH_BYTES = 6 * MIB  # what an H100's memory delivers while a gate's last blocks end
_PREFETCHERS_PER_SM = 3  # most of a gate's last wave of blocks
_EPILOGUE_THREADS = 256


# Small M


def _token_tiles(bucket: int) -> int:
    return min(ceil_div(bucket, small_m.TILE_TOKENS), small_m.MAX_TILES)


def _token_blocks(bucket: int) -> int:
    """The number of thread blocks that share out the tokens for the same weight rows."""
    return ceil_div(bucket, small_m.TILE_TOKENS * _token_tiles(bucket))


def _small_m(ctx: Context, params: Params, x: Buffer, bucket: int, row_blocks: int, *template: str | int) -> Launch:
    tiles = _token_tiles(bucket)
    warps = small_m.warps_per_block(row_blocks, ctx.num_sms, tiles)
    grid = (row_blocks * _token_blocks(bucket),)
    template = (ctx.operand_type(x), tiles, warps, *template)
    return Launch(params, template=template, grid=lambda _: grid, threads=WARP_SIZE * warps)


def _decoders(ctx: Context, op: ops.Project | ops.LinearAdd | ops.GatedLinear, bucket: int) -> list[str]:
    decoders = [small_m.decoder_type(ctx, op.x, matrix, bucket) for matrix in op.matrices]
    if hadamard.on_load(ctx, op.x, bucket):
        return [f"HadamardOnLoad<{decoder}>" for decoder in decoders]
    return decoders


# Large M


class DequantizeParams(Params):
    function = "dequantize"
    w: Matrix
    first: I32
    rows: I32
    out: HalfPtr


class AddBiasParams(Params):
    function = "add_bias"
    out: FloatPtr
    bias: Vector
    width: I32


def _slice_rows(program: Program, matrix: Weight) -> int:
    """The number of a matrix's rows that are dequantized at once: all of them, or whole row groups."""
    rows, width = matrix.shape
    nbytes = _CONVERTED_F16_BYTES if program.formats[matrix] == F16 else _DEQUANTIZED_BYTES
    row_groups = max(nbytes // F16.nbytes(width) // ROW_GROUP, 1)
    return min(rows, row_groups * ROW_GROUP)


def large_m_scratch(program: Program, op: ops.Op) -> Iterator[Scratch]:
    yield from linear_wgmma.scratch(program, op)
    if program.capacity(op.rows) <= SMALL_M_ROWS:
        return
    yield WORKSPACE
    for matrix in op.matrices:
        always_in_place = program.formats[matrix] == BF16 and operand_format(program) == BF16
        if not always_in_place:
            yield Scratch(CONVERTED, F16.nbytes(_slice_rows(program, matrix) * matrix.shape[-1]))


def _dequantize(ctx: Context, x: Buffer, matrix: Weight, first: int, rows: int) -> Launch:
    grid = (blocks_to_cover(ctx.program.formats[matrix], rows, matrix.width, by_chunks=ctx.is_unsorted(matrix)),)
    return Launch(
        DequantizeParams(w=ctx.matrix(matrix), first=first, rows=rows, out=ctx.address(CONVERTED)),
        template=(ctx.decoder_type(matrix), ctx.operand_type(x)),
        grid=lambda _: grid,
        threads=COVER_THREADS,
    )


def _large_m(ctx: Context, x: Buffer, matrix: Weight, out: Key, result: Format, add: bool = False) -> Iterator[Call]:
    """cuBLAS reads a matrix of the operand's type in place, and any other a slice at a time from scratch."""
    outputs, width = matrix.shape
    operand = ctx.precision.operand(x)
    in_place = ctx.program.formats[matrix] == operand.format
    slice_rows = outputs if in_place else _slice_rows(ctx.program, matrix)
    for first in range(0, outputs, slice_rows):
        rows = min(slice_rows, outputs - first)
        if not in_place:
            yield _dequantize(ctx, x, matrix, first, rows)
        yield Gemm(
            x=ctx.address(x),
            weights=ctx.address(matrix if in_place else CONVERTED),
            out=ctx.address(out) + result.nbytes(first),
            outputs=rows,
            width=width,
            pitch=outputs,
            capacity=ctx.program.capacity(x.rows),
            operand=operand.format,
            scale=operand.scale,
            result=result,
            accumulate=add,
        )


def _large_m_linear(ctx: Context, x: Buffer, linear: weights.Linear, out: Buffer, add: bool = False) -> Iterator[Call]:
    yield from _large_m(ctx, x, linear.matrix, out, F32, add)
    if bias := ctx.program.shard.bias(linear):
        params = AddBiasParams(out=ctx.address(out), bias=ctx.vector(bias), width=out.width)
        yield Launch(params, grid=block_per_row, threads=_EPILOGUE_THREADS)


# The ops


class Projection(Struct):
    """One of the linears of a `Project`, with its result. An absent one has no rows."""

    linear: Linear
    out: FloatPtr


class ProjectSmallMParams(Params):
    function = "project_small_m"
    x: Operand
    live_rows: ConstIntPtr
    token_blocks: I32
    p0: Projection
    p1: Projection
    p2: Projection


@kernel(
    ops.Project,
    Fields(x=OPERAND, linears=Each(LINEAR, count=Range(1, _MAX_PROJECTIONS)), outs=Each(Rows())),
    large_m_scratch,
)
def project(ctx: Context, op: ops.Project, bucket: int) -> Iterator[Call]:
    if (form := staged_operand.form_of(ctx, op, bucket)) is not None:
        yield from linear_wgmma.lower(ctx, op, form, bucket)
        return
    pairs = list(zip(op.linears, op.outs, strict=True))
    if bucket > SMALL_M_ROWS:
        for linear, out in pairs:
            yield from _large_m_linear(ctx, op.x, linear, out)
        return
    projections = [Projection(linear=ctx.linear(linear), out=ctx.address(out)) for linear, out in pairs]
    projections += [Projection()] * (_MAX_PROJECTIONS - len(pairs))
    params = ProjectSmallMParams(
        x=ctx.operand(op.x),
        live_rows=ctx.live_rows(op.x),
        token_blocks=_token_blocks(bucket),
        p0=projections[0],
        p1=projections[1],
        p2=projections[2],
    )
    row_blocks = sum(ceil_div(out.width, small_m.BLOCK_OUTPUTS) for out in op.outs)
    yield _small_m(ctx, params, op.x, bucket, row_blocks, *_decoders(ctx, op, bucket))


class LinearAddSmallMParams(Params):
    function = "linear_add_small_m"
    x: Operand
    live_rows: ConstIntPtr
    token_blocks: I32
    linear: Linear
    residual: FloatPtr


@kernel(ops.LinearAdd, Fields(x=OPERAND, linear=LINEAR, residual=Rows()), large_m_scratch)
def linear_add(ctx: Context, op: ops.LinearAdd, bucket: int) -> Iterator[Call]:
    if (form := staged_operand.form_of(ctx, op, bucket)) is not None:
        yield from linear_wgmma.lower(ctx, op, form, bucket)
        return
    if bucket > SMALL_M_ROWS:
        yield from _large_m_linear(ctx, op.x, op.linear, op.residual, add=True)
        return
    params = LinearAddSmallMParams(
        x=ctx.operand(op.x),
        live_rows=ctx.live_rows(op.x),
        token_blocks=_token_blocks(bucket),
        linear=ctx.linear(op.linear),
        residual=ctx.address(op.residual),
    )
    row_blocks = ceil_div(op.residual.width, small_m.BLOCK_OUTPUTS)
    yield _small_m(ctx, params, op.x, bucket, row_blocks, *_decoders(ctx, op, bucket))


class GatedLinearSmallMParams(Params):
    function = "gated_linear_small_m"
    x: Operand
    live_rows: ConstIntPtr
    token_blocks: I32
    gate: Linear
    up: Linear
    out: Operand
    limit: Float
    order: ConstWordPtr
    next: L2Prefetch
    prefetchers: I32


class ActivateAndMulParams(Params):
    function = "activate_and_mul"
    gate: Operand  # which the result replaces
    up: ConstHalfPtr
    gate_bias: Vector
    up_bias: Vector
    limit: Float
    width: I32


def _gated_scratch(program: Program, op: ops.GatedLinear) -> Iterator[Scratch]:
    yield from large_m_scratch(program, op)
    if program.capacity(op.rows) > SMALL_M_ROWS:
        yield Scratch(_UP, F16.nbytes(program.capacity(op.rows) * op.out.width))


@hadamard.can_fuse.register
def _epilogue_holds_whole_rows(op: ops.GatedLinear, width: int, bucket: int) -> bool:
    return bucket > SMALL_M_ROWS


@kernel(
    ops.GatedLinear,
    Fields(x=OPERAND, gate=LINEAR, up=LINEAR, out=OPERAND, activation=ACTIVATION, limit=ANY),
    _gated_scratch,
)
def gated_linear(ctx: Context, op: ops.GatedLinear, bucket: int) -> Iterator[Call]:
    if (form := staged_operand.form_of(ctx, op, bucket)) is not None:
        yield from linear_wgmma.lower(ctx, op, form, bucket)
        if hadamard.fused_width(ctx, op, bucket):  # no block has a whole rotation
            yield from hadamard.rotate(ctx, op.out)
    elif bucket > SMALL_M_ROWS:
        yield from _gated_large_m(ctx, op, bucket)
    else:
        yield _gated_small_m(ctx, op, bucket)


def prefetch_after_gate(ctx: Context, out: Buffer, row_blocks: int) -> tuple[l2_prefetch.Prefetch, int]:
    """The weights that a small-M gate's last blocks prefetch, and the number of those blocks."""
    readers = ctx.program.trace.readers.get(out)
    down = l2_prefetch.NOTHING
    if readers and ctx.program.formats[readers[0]] not in (F16, BF16):  # floats keep memory busy to the end
        down = l2_prefetch.first_rows(ctx, readers[0], _PREFETCH_BYTES)
    return down, min(row_blocks, _PREFETCHERS_PER_SM * ctx.num_sms)


def _gated_small_m(ctx: Context, op: ops.GatedLinear, bucket: int) -> Launch:
    row_blocks = ceil_div(op.out.width, small_m.GATED_BLOCK_OUTPUTS)
    down, prefetchers = prefetch_after_gate(ctx, op.out, row_blocks)
    params = GatedLinearSmallMParams(
        x=ctx.operand(op.x),
        live_rows=ctx.live_rows(op.x),
        token_blocks=_token_blocks(bucket),
        gate=ctx.linear(op.gate),
        up=ctx.linear(op.up),
        out=ctx.operand(op.out),
        limit=linear_wgmma.gate_limit(op),
        order=act_order.order_on_write(ctx, op.out, bucket),
        next=down.rows,
        prefetchers=prefetchers,
    )
    decoders = (*_decoders(ctx, op, bucket), down.decoder)
    activation = ACTIVATIONS[op.activation]
    return _small_m(ctx, params, op.x, bucket, row_blocks, ctx.operand_type(op.out), activation, *decoders)


def _gated_large_m(ctx: Context, op: ops.GatedLinear, bucket: int) -> Iterator[Call]:
    factor_format = ctx.precision.operand(op.x).format
    yield from _large_m(ctx, op.x, op.gate.matrix, op.out, factor_format)
    yield from _large_m(ctx, op.x, op.up.matrix, _UP, factor_format)
    params = ActivateAndMulParams(
        gate=ctx.operand(op.out),
        up=ctx.address(_UP),
        gate_bias=ctx.vector(op.gate.bias),
        up_bias=ctx.vector(op.up.bias),
        limit=linear_wgmma.gate_limit(op),
        width=op.out.width,
    )
    types = (ctx.operand_type(op.x), ctx.operand_type(op.out))
    template = (*types, ACTIVATIONS[op.activation], hadamard.fused_width(ctx, op, bucket))
    yield Launch(params, template=template, grid=block_per_row, threads=_EPILOGUE_THREADS)

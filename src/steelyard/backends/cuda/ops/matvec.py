"""Products of one token with wide K-quant matrices, on Hopper.

One launch also does the norm just before it, and a second projection and a convolution just after.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, NamedTuple

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.common import small_m
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    ROW_GROUP,
    ConstFloatPtr,
    FloatPtr,
    Linear,
    Norm,
    Operand,
    Pieces,
    StepView,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div
from steelyard.backends.cuda.ops.linear_wgmma import gate_limit
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.spec import ops, weights
from steelyard.spec.formats import F16, F32
from steelyard.spec.ops import Buffer

MOST_PRODUCTS = 4
MATVEC_WARPS = 16
RING_BYTES = 108 * 1024  # of weights on their way to a block

CONSTANTS = {"MOST_PRODUCTS": MOST_PRODUCTS, "MATVEC_WARPS": MATVEC_WARPS, "RING_BYTES": RING_BYTES}

_THREADS = WARP_SIZE * MATVEC_WARPS
_TILE_ROWS = 16
_MOST_TILES = _THREADS // _TILE_ROWS  # of a block, which has a thread for each of their rows
_QUANTIZED = ("Q4_K", "Q5_K", "Q6_K")
_STRIDE = 256  # of those
_WIDTHS = range(MATVEC_WARPS * _STRIDE, 32 * 1024 + 1, _STRIDE)
_WIDEST_NORMED = 8 * 1024  # token that fits in a block's spare registers
_HEAD_SIZES = (32, 64, 128, 256)  # that neighbouring lanes of one warp hold
_TAPS = 4

_Norm = ops.Normalize | ops.NormalizeThenGate


class Token(Struct):
    """The row that is multiplied. With a norm it comes from `unnormed`, and goes to `operand` if that has data."""

    operand: Operand
    unnormed: ConstFloatPtr
    gate: ConstFloatPtr
    norm: Norm  # whose scale is float32
    width: I32


class Product(Struct):
    """A linear with its result, and the blocks that work on it. An absent one starts after the last block."""

    linear: Linear
    out: FloatPtr
    first_block: I32
    blocks: I32


class Products(Struct):
    each: Annotated[tuple[Product, ...], Length(MOST_PRODUCTS)]


class Convolution(Struct):
    step: StepView
    taps: ConstFloatPtr
    history: FloatPtr
    channels: I32
    outs: Pieces


class MatvecParams(Params):
    function = "matvec"
    token: Token
    products: Products
    convolution: Convolution


class GatedMatvecParams(Params):
    function = "gated_matvec"
    token: Token
    products: Products
    limit: Float
    out: Operand


class _Work(NamedTuple):
    """The matmuls of one launch."""

    taken: Sequence[ops.Op]
    x: Buffer
    linears: Sequence[weights.Linear]
    outs: Sequence[Buffer]  # a gate and its up have one between them


@Rule
def products_of_one_token(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    normalize = following[0] if isinstance(following[0], _Norm) else None
    matmuls = following[1:] if normalize else following
    work = _work(matmuls)
    if not work or not _suits(ctx, work) or (normalize and not _can_normalize(ctx, normalize, work)):
        return None
    # Some blocks write while others still read, and a buffer's place is given away after its last op.
    touched = [*work.outs, *(normalize.buffers[:-1] if normalize else [])]
    if not (normalize and ctx.ends_in(work.x, work.taken)):
        touched.append(work.x)
    if not ctx.are_apart(touched):
        return None
    convolve = _convolution_after(ctx, work, matmuls[len(work.taken) :])
    if convolve and not ctx.are_apart([*touched, *convolve.outs]):
        convolve = None
    return Fusion(bool(normalize) + len(work.taken) + bool(convolve), [_launch(ctx, normalize, work, convolve)])


def _work(following: Sequence[ops.Op]) -> _Work | None:
    """What one launch can take from the start of some ops."""
    match following:
        case [ops.Project() as first, ops.Project() as second, *_] if (
            second.x is first.x and len(first.outs + second.outs) <= MOST_PRODUCTS
        ):
            return _Work([first, second], first.x, first.linears + second.linears, first.outs + second.outs)
        case [ops.Project() as project, *_]:
            return _Work([project], project.x, project.linears, project.outs)
        case [ops.LinearAdd() as add, *_]:
            return _Work([add], add.x, [add.linear], [add.residual])
        case [ops.GatedLinear() as gated, *_]:
            return _Work([gated], gated.x, [gated.gate, gated.up], [gated.out])
    return None


def _suits(ctx: Context, work: _Work) -> bool:
    """Whether the kernel takes some matmuls, and beats the small-M one. It takes K-quants, and floats beside them.

    Small-M kernels overlap one another better. They win in a model so narrow that each SM has one block of its rows.
    """
    formats = {linear.matrix: ctx.program.formats[linear.matrix].name for linear in work.linears}
    quantized = [matrix for matrix, format in formats.items() if format not in FLOAT_TYPES]
    known = all(formats[matrix] in _QUANTIZED and matrix.shape[0] % ROW_GROUP == 0 for matrix in quantized)
    alike = len(set(formats.values())) == 1 or not isinstance(work.taken[0], ops.GatedLinear)
    narrow_side = min(work.x.width, sum(matrix.shape[0] for matrix in quantized))
    return (
        ctx.hopper and known and alike and work.x.width in _WIDTHS and narrow_side > small_m.BLOCK_OUTPUTS * ctx.num_sms
    )


def _can_normalize(ctx: Context, op: _Norm, work: _Work) -> bool:
    if isinstance(op, ops.NormalizeThenGate) and (op.norm.scale.elements not in _HEAD_SIZES or op.activation != "silu"):
        return False
    fits = op.x.width <= _WIDEST_NORMED and ctx.program.formats[op.norm.scale] == F32
    return fits and work.x is op.out and op.out.rows is op.x.rows


def _convolution_after(ctx: Context, work: _Work, later: Sequence[ops.Op]) -> ops.CausalConv1d | None:
    """The convolution that alone reads the first result, if it is of the delta net's kind."""
    match later:
        case [
            ops.CausalConv1d(convolution=ops.Convolution(activation="silu", bias=None, dilation=1) as rule) as op,
            *_,
        ]:
            feeds = isinstance(work.taken[0], ops.Project) and op.inputs == (work.outs[0],)
            plain = rule.kernel_size == _TAPS and ctx.program.formats[rule.taps] == F32
            return op if feeds and plain and ctx.ends_in(work.outs[0], [op]) else None
    return None


def _convolution(ctx: Context, op: ops.CausalConv1d | None) -> Convolution:
    if not op:
        return Convolution()
    return Convolution(
        step=ctx.step,
        taps=ctx.address(op.convolution.taps),
        history=ctx.address(op.convolution.history),
        channels=op.convolution.channels.size,
        outs=ctx.pieces(op.outs),
    )


def _share_blocks(ctx: Context, tiles: Sequence[int], row_bytes: Sequence[int]) -> list[int]:
    """The blocks for each matrix: one an SM in all, or as few times that as hold the tiles, shared out by bytes."""
    blocks = [ceil_div(count, _MOST_TILES) for count in tiles]

    def load(index: int) -> int:
        return row_bytes[index] * ceil_div(tiles[index], blocks[index]) if blocks[index] < tiles[index] else 0

    for _ in range(min(-sum(blocks) % ctx.num_sms, sum(tiles) - sum(blocks))):
        blocks[max(range(len(tiles)), key=load)] += 1
    return blocks


def _products(ctx: Context, work: _Work, shares: Sequence[int]) -> Products:
    each = [Product(first_block=sum(shares)) for _ in range(MOST_PRODUCTS)]
    for product, linear in zip(each, work.linears, strict=False):
        product.linear = ctx.linear(linear)
    for product, out, first, share in zip(each, work.outs, accumulate(shares, initial=0), shares, strict=False):
        product.out = ctx.address(out)
        product.first_block = first
        product.blocks = share
    return Products(each=tuple(each))


def _launch(ctx: Context, normalize: _Norm | None, work: _Work, convolve: ops.CausalConv1d | None) -> Launch:
    op = work.taken[0]
    x = work.x
    gated = isinstance(op, ops.GatedLinear)
    tiles = [ceil_div(out.width, _TILE_ROWS // 2 if gated else _TILE_ROWS) for out in work.outs]
    shares = _share_blocks(ctx, tiles, [ctx.program.row_bytes(linear.matrix) for linear in work.linears])
    products = _products(ctx, work, shares)
    token = Token(operand=ctx.operand(x), width=x.width)
    if normalize:
        token.unnormed = ctx.address(normalize.x)
        token.norm = ctx.norm(normalize.norm)
        if ctx.ends_in(x, work.taken):
            token.operand.data = 0
    head_size = 0
    if isinstance(normalize, ops.NormalizeThenGate):
        token.gate = ctx.address(normalize.gate)
        head_size = normalize.norm.scale.elements

    block = f"Matvec<{ctx.operand_type(x)}, {ceil_div(x.width, 8 * _THREADS)}, {int(bool(normalize))}, {head_size}>"
    decoders = (small_m.decoder_type(ctx, x, linear.matrix, bucket=1) for linear in work.linears)
    template: tuple[str | int, ...] = (block, f"Formats<{int(gated)}, {', '.join(decoders)}>")
    if isinstance(op, ops.GatedLinear):
        params: Params = GatedMatvecParams(
            token=token, products=products, limit=gate_limit(op), out=ctx.operand(op.out)
        )
        template += (ctx.operand_type(op.out), ACTIVATIONS[op.activation])
    else:
        params = MatvecParams(token=token, products=products, convolution=_convolution(ctx, convolve))
        template += (isinstance(op, ops.LinearAdd), bool(convolve))
    sums_bytes = F32.nbytes(max(map(ceil_div, tiles, shares)) * MATVEC_WARPS * _TILE_ROWS)
    grid = (sum(shares),)
    shared_bytes = RING_BYTES + F16.nbytes(x.width) + sums_bytes
    return Launch(params, template=template, grid=lambda _: grid, threads=_THREADS, shared_bytes=shared_bytes)

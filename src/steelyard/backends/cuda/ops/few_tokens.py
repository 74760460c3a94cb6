"""Products of two to four tokens with wide K-quant matrices, on Hopper.

One launch also does the norm just before it, and a second projection and a convolution just after.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.common import small_m
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    ROW_GROUP,
    ConstFloatPtr,
    ConstIntPtr,
    FloatPtr,
    Linear,
    Norm,
    Operand,
    Pieces,
    StepView,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div, instantiated
from steelyard.backends.cuda.ops.linear_wgmma import gate_limit
from steelyard.backends.cuda.ops.matvec_stages import MOST_PRODUCTS, Work, leading_stages
from steelyard.backends.gpu.fusion import Fusion, WideRule
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32

FEW_TOKENS = 4
FEW_WARPS = 16
TOKEN_PADDING = 32  # values between tokens in shared memory, which puts neighbours in different banks

CONSTANTS = {
    "FEW_TOKENS": FEW_TOKENS,
    "FEW_WARPS": FEW_WARPS,
    "TOKEN_PADDING": TOKEN_PADDING,
    "MOST_PRODUCTS": MOST_PRODUCTS,
}

_THREADS = WARP_SIZE * FEW_WARPS
_SHARED_BYTES = 226 * 1024  # that a block may ask for, beside its static arrays
_RING_BYTES = (108 * 1024, 72 * 1024)  # of weights on their way to a block: the first that leaves room for the rest
_MOST_TILES = 32  # of a block
_UNIT_WIDTH = 512  # two strides of a K-quant


class Product(Struct):
    """A linear with its result, and the blocks that work on it. An absent one starts after the last block."""

    linear: Linear
    out: FloatPtr
    first_block: I32
    blocks: I32


class Products(Struct):
    """With a norm, their tokens come from `unnormed`, and go to `operand` if that has data."""

    operand: Operand
    unnormed: ConstFloatPtr
    norm: Norm
    live_rows: ConstIntPtr
    width: I32
    each: Annotated[tuple[Product, ...], Length(MOST_PRODUCTS)]


class Convolution(Struct):
    step: StepView
    taps: ConstFloatPtr
    history: FloatPtr
    channels: I32
    outs: Pieces


class FewTokensParams(Params):
    function = "few_tokens"
    products: Products
    convolution: Convolution


class GatedFewTokensParams(Params):
    function = "gated_few_tokens"
    products: Products
    limit: Float
    out: Operand


@WideRule
def products_of_few_tokens(ctx: Context, following: Sequence[ops.Op], bucket: int) -> Fusion | None:
    work = next(leading_stages(ctx, following), None) if ctx.hopper and bucket <= FEW_TOKENS else None
    if not work or work.update or isinstance(work.normalize, ops.NormalizeThenGate) or not _beats_small_m(ctx, work):
        return None
    if isinstance(work.after, ops.RopeAndCache) or work.outs[0].width % ROW_GROUP:
        work = work._replace(after=None)
    launch = _launch(ctx, work)
    return Fusion(len(work.taken), [launch]) if launch else None


def _beats_small_m(ctx: Context, work: Work) -> bool:
    """Small-M kernels overlap one another better. They win in a model so narrow that each SM has one block of rows."""
    narrow_side = min(work.x.width, sum(out.width for out in work.outs))
    return narrow_side > small_m.BLOCK_OUTPUTS * ctx.num_sms and work.x.width % _UNIT_WIDTH == 0


def _share_blocks(ctx: Context, work: Work, tiles: Sequence[int]) -> list[int]:
    """The blocks for each result: one an SM in all, or as few times that as hold the tiles, shared out by bytes."""
    row_bytes = [ctx.program.row_bytes(linear.matrix) for linear in work.linears]
    blocks = [ceil_div(count, _MOST_TILES) for count in tiles]

    def load(index: int) -> int:
        return row_bytes[index] * ceil_div(tiles[index], blocks[index]) if blocks[index] < tiles[index] else 0

    for _ in range(min(-sum(blocks) % ctx.num_sms, sum(tiles) - sum(blocks))):
        blocks[max(range(len(tiles)), key=load)] += 1
    return blocks


def _products(ctx: Context, work: Work, shares: Sequence[int]) -> Products:
    each = [Product(first_block=sum(shares)) for _ in range(MOST_PRODUCTS)]
    for product, linear in zip(each, work.linears, strict=False):
        product.linear = ctx.linear(linear)
    for product, out, first, share in zip(each, work.outs, accumulate(shares, initial=0), shares, strict=False):
        product.out = ctx.address(out)
        product.first_block = first
        product.blocks = share
    x = work.x
    products = Products(operand=ctx.operand(x), live_rows=ctx.live_rows(x), width=x.width, each=tuple(each))
    if work.normalize:
        products.unnormed = ctx.address(work.normalize.x)
        products.norm = ctx.norm(work.normalize.norm)
        if ctx.ends_in(x, work.matmuls):
            products.operand.data = 0
    return products


def _convolution(ctx: Context, work: Work) -> Convolution:
    if not isinstance(op := work.after, ops.CausalConv1d):
        return Convolution()
    return Convolution(
        step=ctx.step,
        taps=ctx.address(op.convolution.taps),
        history=ctx.address(op.convolution.history),
        channels=op.convolution.channels.size,
        outs=ctx.pieces(op.outs),
    )


def _launch(ctx: Context, work: Work) -> Launch | None:
    """None where the tokens and the sums leave no room for a ring."""
    op = work.matmuls[0]
    x = work.x
    gated = isinstance(op, ops.GatedLinear)
    tiles = [ceil_div(out.width, ROW_GROUP) for out in work.outs]
    shares = _share_blocks(ctx, work, tiles)
    sums = max(map(ceil_div, tiles, shares)) * FEW_WARPS * (1 + gated) * ROW_GROUP * FEW_TOKENS
    beside_ring = F16.nbytes(FEW_TOKENS * (x.width + TOKEN_PADDING)) + F32.nbytes(sums)
    ring = next((ring for ring in _RING_BYTES if ring + beside_ring <= _SHARED_BYTES), None)
    if not ring:
        return None

    products = _products(ctx, work, shares)
    runs = ceil_div(x.width, 8 * _THREADS) if work.normalize else 0
    formats = instantiated("FormatsOf", tuple(ctx.decoder_type(linear.matrix) for linear in work.linears))
    template: tuple[str | int, ...] = (instantiated("FewTokens", (ctx.operand_type(x), gated, ring, runs, formats)),)
    if isinstance(op, ops.GatedLinear):
        params: Params = GatedFewTokensParams(products=products, limit=gate_limit(op), out=ctx.operand(op.out))
        template += (ctx.operand_type(op.out), ACTIVATIONS[op.activation])
    else:
        params = FewTokensParams(products=products, convolution=_convolution(ctx, work))
        template += (isinstance(op, ops.LinearAdd), bool(work.after))
    grid = (sum(shares),)
    return Launch(params, template=template, grid=lambda _: grid, threads=_THREADS, shared_bytes=ring + beside_ring)

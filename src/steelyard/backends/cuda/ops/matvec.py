"""Products of one token with wide matrices, on Hopper. One launch does all of them from one attention to the next."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.common import adapters, small_m
from steelyard.backends.cuda.common.adapters import Updates
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    BytePtr,
    ConstBytePtr,
    ConstFloatPtr,
    FloatPtr,
    Norm,
    Operand,
    Pieces,
    StepView,
    Vector,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div, instantiated
from steelyard.backends.cuda.ops.linear_wgmma import gate_limit
from steelyard.backends.cuda.ops.matvec_stages import MOST_PRODUCTS, MOST_STAGES, Work, leading_matmuls, leading_stages
from steelyard.backends.cuda.ops.project_rope import Rotation, rotation, turn_arguments
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.kernel import MIB
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32

MATVEC_WARPS = 16  # that multiply
TEAM_WARPS = 4  # of those, which share a ring of weights; one more fills it
ROUND_TILES = 16  # whose sums a block holds at once

CONSTANTS = {"MATVEC_WARPS": MATVEC_WARPS, "TEAM_WARPS": TEAM_WARPS, "ROUND_TILES": ROUND_TILES}
CONSTANTS |= adapters.CONSTANTS

_TEAMS = MATVEC_WARPS // TEAM_WARPS
_TILE_ROWS = 16
_SHARED_BYTES = 226 * 1024  # all that a block may have, less its barriers
_PREFETCH_BYTES = 5 * MIB  # what an H100's memory delivers while a chain's last weights are multiplied
_LINE_BYTES = 128


class Token(Struct):
    """The row that is multiplied. With a norm it comes from `unnormed`, and goes to `operand` if that has data."""

    operand: Operand
    unnormed: ConstFloatPtr
    gate: ConstFloatPtr
    norm: Norm
    width: I32


class Product(Struct):
    weights: BytePtr
    bias: Vector
    out: FloatPtr
    rows: I32
    first_tile: I32  # among the stage's


class Stage(Struct):
    """The first `blocks` take tiles in turn, `each` times and `extra` more. Any other tile has a block to itself."""

    token: Token
    blocks: I32
    each: I32
    extra: I32
    tiles: I32
    gated: Operand  # a gate's result
    limit: Float  # of that
    products: Annotated[tuple[Product, ...], Length(MOST_PRODUCTS)]


class Convolution(Struct):
    step: StepView
    taps: ConstFloatPtr
    history: FloatPtr
    channels: I32
    outs: Pieces


class Chain(Struct):
    stages: Annotated[tuple[Stage, ...], Length(MOST_STAGES)]
    convolution: Convolution  # or
    rotation: Rotation  # of the last stage's results
    ring_bytes: I32  # of each team's
    next: ConstBytePtr  # weights that are prefetched in the end
    next_bytes: I32  # of those, for each team


class MatvecParams(Params):
    function = "matvec"
    chain: Chain


class ChainUpdates(Struct):
    step: StepView
    stages: Annotated[tuple[Updates, ...], Length(MOST_STAGES)]


class MatvecAdaptedParams(Params):
    function = "matvec_adapted"
    chain: Chain
    updates: ChainUpdates


@Rule
def products_of_one_token(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    stages = chain_of(ctx, following)
    marks = [launch for work in stages if work.update for launch in adapters.mark_once(ctx, work.update, bucket=1)]
    return Fusion(sum(len(work.taken) for work in stages), [*marks, _launch(ctx, stages)]) if stages else None


def chain_of(ctx: Context, following: Sequence[ops.Op]) -> list[Work]:
    """The stages that one launch takes from the start of some ops, if any.

    Small-M kernels overlap one another better. They win unless a matmul needs several of their blocks on an SM.
    """
    stages = list(leading_stages(ctx, following)) if ctx.hopper else []
    return stages if _beats_small_m(ctx, stages) else []


def _beats_small_m(ctx: Context, stages: Sequence[Work]) -> bool:
    if len(stages) == 1:
        return _fills_sms(ctx, min(stages[0].results, stages[0].x.width))
    return any(_fills_sms(ctx, work.results) for work in stages)


def _fills_sms(ctx: Context, rows: int) -> bool:
    return rows > small_m.BLOCK_OUTPUTS * ctx.num_sms


def _token(ctx: Context, work: Work) -> Token:
    token = Token(operand=ctx.operand(work.x), width=work.x.width)
    if normalize := work.normalize:
        token.unnormed = ctx.address(normalize.x)
        token.norm = ctx.norm(normalize.norm)
        if isinstance(normalize, ops.NormalizeThenGate):
            token.gate = ctx.address(normalize.gate)
        if ctx.ends_in(work.x, work.readers):
            token.operand.data = 0
    return token


def _stage(ctx: Context, work: Work) -> Stage:
    """Tiles are shared among as few blocks as end as soon. Those of floats, which are far longer, go apart."""
    height = _TILE_ROWS * len(work.outs) // len(work.linears)
    tiles = [ceil_div(out.width, height) for out in work.outs]
    floats = [ctx.program.formats[linear.matrix].name in FLOAT_TYPES for linear in work.linears]
    apart = [count * is_float for count, is_float in zip(tiles, floats, strict=False)]
    shared = sum(tiles) - sum(apart)
    blocks = ceil_div(shared, ceil_div(shared, ctx.num_sms - sum(apart)))
    each, extra = divmod(shared, blocks)

    products = [
        Product(weights=ctx.address(linear.matrix), bias=ctx.linear(linear).bias, rows=ctx.stacks[linear.matrix].rows)
        for linear in work.linears
    ]
    first_tile = 0
    for index in sorted(range(len(tiles)), key=apart.__getitem__):
        products[index].out = ctx.address(work.outs[index])
        products[index].first_tile = first_tile
        first_tile += tiles[index]
    stage = Stage(
        token=_token(ctx, work),
        blocks=blocks,
        each=each,
        extra=extra,
        tiles=sum(tiles),
        products=tuple(products),
    )
    if gated := work.gate:
        stage.gated = ctx.operand(gated.out)
        stage.limit = gate_limit(gated)
    return stage


def _blocks_of(stage: Stage) -> int:
    return stage.blocks + stage.tiles - stage.each * stage.blocks - stage.extra


def _token_arguments(ctx: Context, work: Work) -> tuple[str, int]:
    return ctx.operand_type(work.x), ceil_div(work.x.width, 8 * WARP_SIZE * MATVEC_WARPS)


def _token_type(ctx: Context, work: Work) -> str:
    arguments = _token_arguments(ctx, work)
    if not work.normalize:
        return instantiated("PlainToken", arguments)
    head_size = work.normalize.norm.scale.elements if isinstance(work.normalize, ops.NormalizeThenGate) else 0
    return instantiated("NormedToken", (*arguments, head_size))


def _result_type(ctx: Context, work: Work) -> str:
    match work.after or work.matmuls[-1]:
        case ops.LinearAdd():
            return "Added"
        case ops.GatedLinear() | ops.Activate() as op:
            return instantiated("Gated", (ctx.operand_type(op.out), ACTIVATIONS[op.activation]))
        case ops.RopeAndCache() as op:
            return instantiated("Turned", turn_arguments(ctx, op))
        case ops.CausalConv1d():
            return "Convolved"
    return "Written"


def _stage_type(ctx: Context, work: Work) -> str:
    decoders = (small_m.decoder_type(ctx, work.x, linear.matrix, bucket=1) for linear in work.linears)
    updater = "NotUpdated"
    if work.update:
        updater = instantiated("Updated", (*_token_arguments(ctx, work), adapters.factor_type(ctx, work.update)))
    kinds = (_token_type(ctx, work), _result_type(ctx, work), updater)
    return instantiated("StageOf", (*kinds, len(work.linears), *decoders))


def _params(ctx: Context, chain: Chain, stages: Sequence[Work]) -> Params:
    if not any(work.update for work in stages):
        return MatvecParams(chain=chain)
    updates = (
        adapters.fused_updates(ctx, work.update, adapters.results_of(work.matmuls[0])) if work.update else Updates()
        for work in stages
    )
    return MatvecAdaptedParams(chain=chain, updates=ChainUpdates(step=ctx.step, stages=tuple(updates)))


def _convolution(ctx: Context, op: ops.CausalConv1d) -> Convolution:
    return Convolution(
        step=ctx.step,
        taps=ctx.address(op.convolution.taps),
        history=ctx.address(op.convolution.history),
        channels=op.convolution.channels.size,
        outs=ctx.pieces(op.outs),
    )


def _next_weights(ctx: Context, last: ops.Op, ring_bytes: int) -> range:
    """The addresses to prefetch after a chain: the next gate's, from where the next chain's rings will be full."""
    every = ctx.program.trace.ops
    places = (place for place in range(every.index(last) + 1, len(every)) if every[place].matrices)
    later = (leading_matmuls(ctx, every[place:]) for place in islice(places, 2))
    gate = next((work for work in later if work and work.gate), None)
    if not gate:
        return range(0)
    matrix = gate.linears[0].matrix
    held_rows = ctx.num_sms * _TEAMS * ring_bytes // (2 * ctx.program.row_bytes(matrix))
    start = held_rows * matrix.width // 4  # in a K-quant's first plane, which has two bits of each weight
    whole = range(ctx.address(matrix), ctx.address(matrix) + ctx.program.weight_bytes(matrix))
    return whole[start - start % _LINE_BYTES :][:_PREFETCH_BYTES]


def _launch(ctx: Context, stages: Sequence[Work]) -> Launch:
    lowered = tuple(_stage(ctx, work) for work in stages)
    blocks = max(map(_blocks_of, lowered))
    token_bytes = F16.nbytes(max(work.x.width for work in stages))
    sums_bytes = F32.nbytes(ROUND_TILES * MATVEC_WARPS * _TILE_ROWS)
    ring_bytes = _share(_SHARED_BYTES - token_bytes - sums_bytes, _TEAMS)
    prefetched = _next_weights(ctx, stages[-1].taken[-1], ring_bytes)
    chain = Chain(
        stages=lowered,
        ring_bytes=ring_bytes,
        next=prefetched.start,
        next_bytes=_share(len(prefetched), blocks * _TEAMS),
    )
    match stages[-1].after:
        case ops.CausalConv1d() as convolve:
            chain.convolution = _convolution(ctx, convolve)
        case ops.RopeAndCache() as rope:
            chain.rotation = rotation(ctx, rope)
    return Launch(
        _params(ctx, chain, stages),
        template=tuple(_stage_type(ctx, work) for work in stages),
        grid=lambda _: (blocks,),
        threads=WARP_SIZE * (MATVEC_WARPS + _TEAMS),
        shared_bytes=_SHARED_BYTES,
        blocks_meet=True,
    )


def _share(nbytes: int, shares: int) -> int:
    """One of some equal shares, in whole lines."""
    return nbytes // shares // _LINE_BYTES * _LINE_BYTES

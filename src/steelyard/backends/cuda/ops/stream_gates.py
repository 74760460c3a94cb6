"""The gates on several residual streams for a step of one token, in two launches in place of five or six."""

from collections.abc import Sequence

from steelyard.backends.abi import I32, Struct
from steelyard.backends.cuda.common.structs import ROW_GROUP, ConstFloatPtr, FloatPtr, Matrix, Norm, VoidPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div
from steelyard.backends.cuda.ops.embed import TABLE
from steelyard.backends.cuda.ops.gated_streams import GATE_SUMS, GATE_SUMS_PITCH
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.spec import ops
from steelyard.spec.weights import Linear

WARP_COLUMNS = 256  # of a stream, that a warp multiplies

CONSTANTS = {"WARP_COLUMNS": WARP_COLUMNS, "GATE_SUMS_PITCH": GATE_SUMS_PITCH}

_WIDTHS = range(WARP_COLUMNS, 16 * WARP_COLUMNS + 1, WARP_COLUMNS)
_RANKS = range(32, 384 + 1, 32)  # whose rows fit a warp's registers


class Streams(Struct):
    data: FloatPtr
    updated: FloatPtr  # where the first launch leaves them, since its other blocks still read `data`
    norm: Norm
    width: I32  # of one
    sums: FloatPtr  # [stream][its part of each row's product, ..., its norm's factor]


class StreamGatesDownParams(Params):
    function = "stream_gates_down"
    streams: Streams
    update: ConstFloatPtr
    gains: ConstFloatPtr
    first: Matrix
    second: Matrix


class StreamGatesUpParams(Params):
    function = "stream_gates_up"
    streams: Streams
    up: Matrix
    gains: FloatPtr
    cleared: FloatPtr
    out: VoidPtr


def _decodes_by_rows(ctx: Context, linear: Linear) -> bool:
    reordered = linear.matrix in ctx.sorted_matrices or ctx.is_unsorted(linear.matrix)
    return not (linear.bias or reordered or any(TABLE.check(linear.matrix, ctx.program)))


@Rule
def gates_of_one_token(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    """All from the streams' norm to their gated mean. One matrix may give the low rank and the gains together."""
    match following:
        case [ops.NormalizeStreams() as norm, ops.Project() as down, ops.Split(by_head=False) as split, *rest]:
            taken: list[ops.Op] = [norm, down, split]
            results = split.outs
        case [ops.NormalizeStreams() as norm, ops.Project() as down, *rest]:
            taken = [norm, down]
            results = down.outs
        case _:
            return None
    match rest:
        case [ops.Activate(activation="silu") as activate, ops.Project() as up, ops.MixStreams() as mix, *_]:
            taken += [activate, up, mix]
        case _:
            return None
    low_rank, *gains = results
    chained = (down.x, activate.x, up.x, (mix.gates,), mix.normed) == (
        norm.out,
        low_rank,
        activate.out,
        up.outs,
        norm.normed,
    )
    count = norm.streams.axis.parts
    width = norm.streams.axis.width
    fits = width in _WIDTHS and low_rank.width in _RANKS and [each.width for each in gains] in ([], [count])
    if not (chained and fits and all(_decodes_by_rows(ctx, linear) for linear in down.linears + up.linears)):
        return None

    streams = Streams(
        data=ctx.address(norm.streams),
        updated=ctx.address(norm.normed),
        norm=ctx.norm(norm.norm),
        width=width,
        sums=ctx.address(GATE_SUMS),
    )
    down_params = StreamGatesDownParams(
        streams=streams,
        update=ctx.address(norm.update) if norm.update else 0,
        gains=ctx.address(norm.gains) if norm.gains else 0,
        first=ctx.matrix(down.matrices[0]),
        second=ctx.matrix(down.matrices[-1]),
    )
    row_groups = sum(ceil_div(out.width, ROW_GROUP) for out in down.outs)
    decoders = (ctx.decoder_type(down.matrices[0]), ctx.decoder_type(down.matrices[-1]))
    warps = width // WARP_COLUMNS
    up_params = StreamGatesUpParams(
        streams=streams,
        up=ctx.matrix(up.matrices[0]),
        gains=ctx.address(gains[0]) if gains else 0,
        cleared=ctx.address(mix.cleared) if mix.cleared else 0,
        out=ctx.address(mix.out),
    )
    up_template = (ctx.element_type(mix.out), ctx.decoder_type(up.matrices[0]), count, low_rank.width)
    launches = (
        Launch(down_params, template=(*decoders, warps), grid=lambda _: (row_groups, count), threads=WARP_SIZE * warps),
        Launch(up_params, template=up_template, grid=lambda _: (width // ROW_GROUP,), threads=WARP_SIZE * count),
    )
    return Fusion(len(taken), list(launches))

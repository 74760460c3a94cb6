"""Hyper-connections: reading, writing and mixing several residual streams."""

from steelyard.backends.abi import I32, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.matmul import ProjectArgs, lower_matmul, matmul_scratch
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import MATRIX, ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Range
from steelyard.spec import ops

MAX_STREAMS = 16

CONSTANTS = {"MAX_STREAMS": MAX_STREAMS}


class ExpandStreamsArgs(OpArgs):
    function = "op_expand_streams"
    x: structs.Buffer
    streams: structs.Buffer


@kernel(ops.ExpandStreams, Fields(x=ROWS, streams=ROWS))
def expand_streams(ctx: LoweringContext, op: ops.ExpandStreams) -> ExpandStreamsArgs:
    return ExpandStreamsArgs(x=ctx.buffer(op.x), streams=ctx.buffer(op.streams))


class AverageStreamsArgs(OpArgs):
    function = "op_average_streams"
    streams: structs.Buffer
    out: structs.Buffer


@kernel(ops.AverageStreams, Fields(streams=ROWS, out=ROWS))
def average_streams(ctx: LoweringContext, op: ops.AverageStreams) -> AverageStreamsArgs:
    return AverageStreamsArgs(streams=ctx.buffer(op.streams), out=ctx.buffer(op.out))


class ReadStreamsArgs(OpArgs):
    function = "op_read_streams"
    mixing: ProjectArgs  # from the streams, not yet normed, to the logits
    base: structs.Weight
    scale: structs.Weight
    norm_eps: Float
    eps: Float
    out: structs.Buffer


# The matrix has no bias, so the norm's factor can follow it.
MIXER = Fields(linear=Fields(matrix=MATRIX), base=VECTOR, scale=VECTOR, norm_eps=ANY, eps=ANY)


@kernel(ops.ReadStreams, Fields(streams=ROWS, mixer=MIXER, logits=ROWS, out=ROWS), matmul_scratch)
def read_streams(ctx: LoweringContext, op: ops.ReadStreams) -> ReadStreamsArgs:
    mixer = op.mixer
    return ReadStreamsArgs(
        mixing=ProjectArgs(matmul=lower_matmul(ctx, op.streams, [mixer.linear], [op.logits])),
        base=ctx.weight(mixer.base),
        scale=ctx.weight(mixer.scale),
        norm_eps=mixer.norm_eps,
        eps=mixer.eps,
        out=ctx.buffer(op.out),
    )


class WriteStreamsArgs(OpArgs):
    function = "op_write_streams"
    update: structs.Buffer
    logits: structs.Buffer
    streams: structs.Buffer
    sinkhorn_iters: I32
    eps: Float


@kernel(
    ops.WriteStreams,
    Fields(update=ROWS, logits=ROWS, sinkhorn_iters=ANY, eps=ANY, streams=ROWS, stream_count=Range(most=MAX_STREAMS)),
)
def write_streams(ctx: LoweringContext, op: ops.WriteStreams) -> WriteStreamsArgs:
    return WriteStreamsArgs(
        update=ctx.buffer(op.update),
        logits=ctx.buffer(op.logits),
        streams=ctx.buffer(op.streams),
        sinkhorn_iters=op.sinkhorn_iters,
        eps=op.eps,
    )

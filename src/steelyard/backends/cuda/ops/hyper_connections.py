"""Hyper-connections: reading, writing and mixing several residual streams."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.accepts import DECODABLE, STEP, STEP_ROWS, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, Matrix, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Range, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program

STREAM_THREADS = 256
MIXER_COLUMNS = 512  # of the mixer's matrix, that one block multiplies
MIXER_LOGITS = 24  # and of its rows: all that four streams have

CONSTANTS = {"STREAM_THREADS": STREAM_THREADS, "MIXER_COLUMNS": MIXER_COLUMNS, "MIXER_LOGITS": MIXER_LOGITS}

_PARTS = "mixer's parts"
_STREAM = Rows(rows=STEP, width=VECTORIZED)
_STREAM_COUNT = Range(most=16)


class Streams(Struct):
    data: FloatPtr  # [row][stream][channel]
    count: I32
    width: I32  # of one


class Mixer(Struct):
    parts: ConstFloatPtr
    part_count: I32
    logits: I32
    base: Vector
    scale: Vector
    norm_eps: Float
    eps: Float


class ExpandStreamsParams(Params):
    function = "expand_streams"
    step: StepView
    x: ConstFloatPtr
    streams: Streams


class AverageStreamsParams(Params):
    function = "average_streams"
    step: StepView
    streams: Streams
    out: FloatPtr


class MixStreamPartsParams(Params):
    function = "mix_stream_parts"
    step: StepView
    streams: ConstFloatPtr
    w: Matrix
    parts: FloatPtr


class ReadStreamsParams(Params):
    function = "read_streams"
    step: StepView
    streams: Streams
    mixer: Mixer
    logits: FloatPtr
    out: FloatPtr


class WriteStreamsParams(Params):
    function = "write_streams"
    step: StepView
    update: ConstFloatPtr
    logits: ConstFloatPtr
    iterations: I32
    eps: Float
    streams: Streams


def _streams(ctx: Context, streams: Buffer) -> Streams:
    return Streams(data=ctx.address(streams), count=streams.axis.parts, width=streams.axis.width)


def _over_channels(params: Params, streams: Buffer, *template: int) -> Launch:
    blocks = ceil_div(streams.axis.width, 4 * STREAM_THREADS)
    return Launch(params, template=template, grid=lambda shape: (shape.rows, blocks), threads=STREAM_THREADS)


@kernel(ops.ExpandStreams, Fields(x=_STREAM, streams=STEP_ROWS))
def expand_streams(ctx: Context, op: ops.ExpandStreams, bucket: int) -> Iterator[Call]:
    params = ExpandStreamsParams(step=ctx.step, x=ctx.address(op.x), streams=_streams(ctx, op.streams))
    yield _over_channels(params, op.streams)


@kernel(ops.AverageStreams, Fields(streams=STEP_ROWS, out=_STREAM))
def average_streams(ctx: Context, op: ops.AverageStreams, bucket: int) -> Iterator[Call]:
    params = AverageStreamsParams(step=ctx.step, streams=_streams(ctx, op.streams), out=ctx.address(op.out))
    yield _over_channels(params, op.streams)


def _part_count(op: ops.ReadStreams) -> int:
    return ceil_div(op.streams.width, MIXER_COLUMNS)


def _scratch(program: Program, op: ops.ReadStreams) -> Iterator[Scratch]:
    yield Scratch(_PARTS, F32.nbytes(program.limits.rows * _part_count(op) * (op.logits.width + 1)))


# The matrix has no bias, so the norm's factor can follow it.
_MIXER = Fields(linear=Fields(matrix=DECODABLE), base=VECTOR, scale=VECTOR, norm_eps=ANY, eps=ANY)


@kernel(
    ops.ReadStreams,
    Fields(streams=STEP_ROWS, stream_count=_STREAM_COUNT, mixer=_MIXER, logits=STEP_ROWS, out=_STREAM),
    _scratch,
)
def read_streams(ctx: Context, op: ops.ReadStreams, bucket: int) -> Iterator[Call]:
    matrix = op.mixer.linear.matrix
    parts = ctx.address(_PARTS)
    yield Launch(
        MixStreamPartsParams(step=ctx.step, streams=ctx.address(op.streams), w=ctx.matrix(matrix), parts=parts),
        template=(ctx.decoder_type(matrix),),
        grid=lambda shape: (_part_count(op), ceil_div(shape.rows, 16), ceil_div(op.logits.width, MIXER_LOGITS)),
        threads=STREAM_THREADS,
    )
    mixer = Mixer(
        parts=parts,
        part_count=_part_count(op),
        logits=op.logits.width,
        base=ctx.vector(op.mixer.base),
        scale=ctx.vector(op.mixer.scale),
        norm_eps=op.mixer.norm_eps,
        eps=op.mixer.eps,
    )
    params = ReadStreamsParams(
        step=ctx.step,
        streams=_streams(ctx, op.streams),
        mixer=mixer,
        logits=ctx.address(op.logits),
        out=ctx.address(op.out),
    )
    yield _over_channels(params, op.streams, op.stream_count)


@kernel(
    ops.WriteStreams,
    Fields(
        update=_STREAM, logits=STEP_ROWS, sinkhorn_iters=ANY, eps=ANY, streams=STEP_ROWS, stream_count=_STREAM_COUNT
    ),
)
def write_streams(ctx: Context, op: ops.WriteStreams, bucket: int) -> Iterator[Call]:
    params = WriteStreamsParams(
        step=ctx.step,
        update=ctx.address(op.update),
        logits=ctx.address(op.logits),
        iterations=op.sinkhorn_iters,
        eps=op.eps,
        streams=_streams(ctx, op.streams),
    )
    lanes = 1 << (op.stream_count - 1).bit_length()
    yield _over_channels(params, op.streams, op.stream_count, lanes)

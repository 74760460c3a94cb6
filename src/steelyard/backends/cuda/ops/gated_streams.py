"""Gated residual streams."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.accepts import NORM, STEP, STEP_OPERAND, STEP_ROWS, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, HalfPtr, Norm, StepView, VoidPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops import norm
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe, Range, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

CONSTANTS = norm.CONSTANTS

GATE_SUMS = "stream gates' sums"  # between the two launches of stream_gates.py
GATE_SUMS_PITCH = 512  # floats for each stream

_MIXING_THREADS = 64
_STREAMS = Rows(rows=STEP, axis=Fields(name=ANY, parts=Range(most=16), width=VECTORIZED, split=ANY))


class NormalizeStreamsParams(Params):
    function = "normalize_streams"
    step: StepView
    update: ConstFloatPtr
    gains: ConstFloatPtr
    streams: FloatPtr
    norm: Norm
    width: I32
    normed: FloatPtr
    out: HalfPtr


@kernel(
    ops.NormalizeStreams,
    Fields(
        update=Maybe(STEP_ROWS),
        gains=Maybe(STEP_ROWS),
        streams=_STREAMS,
        norm=NORM,
        normed=STEP_ROWS,
        out=Maybe(STEP_OPERAND),
    ),
)
def normalize_streams(ctx: Context, op: ops.NormalizeStreams, bucket: int) -> Iterator[Call]:
    width = op.streams.axis.width
    params = NormalizeStreamsParams(
        step=ctx.step,
        update=ctx.address(op.update) if op.update else 0,
        gains=ctx.address(op.gains) if op.gains else 0,
        streams=ctx.address(op.streams),
        norm=ctx.norm(op.norm),
        width=width,
        normed=ctx.address(op.normed),
        out=ctx.address(op.out) if op.out else 0,
    )
    out_type = ctx.operand_type(op.out or op.normed)
    yield norm.launch(params, width, out_type, norm.runs_per_thread(width), groups=op.streams.axis.parts)


class MixStreamsParams(Params):
    function = "mix_streams"
    step: StepView
    normed: ConstFloatPtr
    gates: ConstFloatPtr
    width: I32
    cleared: FloatPtr
    out: VoidPtr


def _scratch(program: Program, op: ops.MixStreams) -> Iterator[Scratch]:
    yield Scratch(GATE_SUMS, F32.nbytes(op.normed.axis.parts * GATE_SUMS_PITCH))


@kernel(
    ops.MixStreams,
    Fields(normed=_STREAMS, gates=STEP_ROWS, cleared=Maybe(STEP_ROWS), out=Rows(rows=STEP, operand=ANY)),
    _scratch,
)
def mix_streams(ctx: Context, op: ops.MixStreams, bucket: int) -> Iterator[Call]:
    params = MixStreamsParams(
        step=ctx.step,
        normed=ctx.address(op.normed),
        gates=ctx.address(op.gates),
        width=op.out.width,
        cleared=ctx.address(op.cleared) if op.cleared else 0,
        out=ctx.address(op.out),
    )
    blocks = ceil_div(op.out.width, 4 * _MIXING_THREADS)
    template = (ctx.element_type(op.out), op.normed.axis.parts)
    yield Launch(params, template=template, grid=lambda shape: (shape.rows, blocks), threads=_MIXING_THREADS)


class GateByStreamsParams(Params):
    function = "gate_by_streams"
    step: StepView
    queries: ConstFloatPtr
    keys: ConstFloatPtr
    value: ConstFloatPtr
    key_norm: Norm
    out_norm: Norm
    width: I32
    streams: FloatPtr
    out: FloatPtr


@kernel(
    ops.GateByStreams,
    Fields(
        queries=STEP_ROWS,
        keys=STEP_ROWS,
        value=STEP_ROWS,
        key_norm=NORM,
        out_norm=NORM,
        streams=_STREAMS,
        out=STEP_ROWS,
    ),
)
def gate_by_streams(ctx: Context, op: ops.GateByStreams, bucket: int) -> Iterator[Call]:
    width = op.value.width
    params = GateByStreamsParams(
        step=ctx.step,
        queries=ctx.address(op.queries),
        keys=ctx.address(op.keys),
        value=ctx.address(op.value),
        key_norm=ctx.norm(op.key_norm),
        out_norm=ctx.norm(op.out_norm),
        width=width,
        streams=ctx.address(op.streams),
        out=ctx.address(op.out),
    )
    yield norm.launch(params, width, norm.runs_per_thread(width), groups=op.streams.axis.parts)

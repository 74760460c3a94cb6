"""Ops that change or move each value by itself."""

import math
from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.accepts import ACTIVATION, OPERAND, ROWS_OR_OPERAND, STEP, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    MAX_PIECES,
    Activation,
    ConstFloatPtr,
    ConstIntPtr,
    FloatPtr,
    HalfPtr,
    Operand,
    Pieces,
    StepView,
    Vector,
    VoidPtr,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.gpu.structs import GATED_ACTIVATIONS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer

ROWS_PER_THREAD = 2

CONSTANTS = {"ROWS_PER_THREAD": ROWS_PER_THREAD}

_THREADS = 256
_RUN = 4  # values that a thread moves at once


class Elements(Struct):
    """The rows and columns that a kernel goes over."""

    live_rows: ConstIntPtr
    width: I32


def _elements(ctx: Context, buffer: Buffer) -> Elements:
    return Elements(live_rows=ctx.live_rows(buffer), width=buffer.width)


def _run_length(*widths: int) -> int:
    return 1 if any(width % _RUN for width in widths) else _RUN


def _launch(params: Params, over: Buffer, *template: str | int, run: int = _RUN) -> Launch:
    blocks = ceil_div(over.width, run * _THREADS)
    return Launch(
        params, template=template, grid=lambda shape: (ceil_div(shape.rows, ROWS_PER_THREAD), blocks), threads=_THREADS
    )


class ElementwiseParams(Params):
    function = "elementwise"
    all: Elements
    scale: Float
    factor: Vector
    x: ConstFloatPtr
    other: ConstFloatPtr
    pitch: I32
    out: VoidPtr


@kernel(
    ops.Elementwise,
    Fields(
        scale=ANY,
        factor=Maybe(VECTOR),
        activation=Maybe(ACTIVATION),
        x=Maybe(Rows()),
        other=Maybe(Rows()),
        piece=ANY,
        out=Rows(operand=ANY),
    ),
)
def elementwise(ctx: Context, op: ops.Elementwise, bucket: int) -> Iterator[Call]:
    params = ElementwiseParams(
        all=_elements(ctx, op.out),
        scale=op.scale,
        factor=ctx.vector(op.factor),
        x=ctx.address(op.x) if op.x else 0,
        other=ctx.address(op.other) + F32.nbytes(op.piece * op.out.width) if op.other else 0,
        pitch=op.other.width if op.other else 0,
        out=ctx.address(op.out),
    )
    activation = ACTIVATIONS[op.activation] if op.activation else Activation.IDENTITY
    run = _run_length(op.out.width)
    yield _launch(params, op.out, ctx.element_type(op.out), run, activation, run=run)


class ActivateParams(Params):
    function = "activate"
    all: Elements
    x: ConstFloatPtr
    ups: ConstFloatPtr
    pitch: I32  # of both
    limit: Float
    out: Operand


@kernel(ops.Activate, Fields(x=Rows(), activation=OneOf(*GATED_ACTIVATIONS), up=Maybe(Rows()), out=OPERAND, limit=ANY))
def activate(ctx: Context, op: ops.Activate, bucket: int) -> Iterator[Call]:
    limit = math.inf if op.limit is None else op.limit
    x = ctx.address(op.x)
    ups = ctx.address(op.up) if op.up else x + F32.nbytes(op.out.width)
    params = ActivateParams(
        all=_elements(ctx, op.out), x=x, ups=ups, pitch=op.x.width, limit=limit, out=ctx.operand(op.out)
    )
    yield _launch(params, op.out, ctx.operand_type(op.out), GATED_ACTIVATIONS[op.activation], op.gated)


class MulGateParams(Params):
    function = "mul_gate"
    all: Elements
    gate: ConstFloatPtr
    x: HalfPtr


@kernel(ops.MulGate, Fields(gate=Rows(), activation=ACTIVATION, x=OPERAND))
def mul_gate(ctx: Context, op: ops.MulGate, bucket: int) -> Iterator[Call]:
    params = MulGateParams(all=_elements(ctx, op.x), gate=ctx.address(op.gate), x=ctx.address(op.x))
    span = op.x.width // op.gate.width
    yield _launch(params, op.x, ctx.operand_type(op.x), ACTIVATIONS[op.activation], span)


class SoftCapParams(Params):
    function = "soft_cap"
    all: Elements
    cap: Float
    x: FloatPtr


@kernel(ops.SoftCap, Fields(cap=ANY, x=Rows()))
def soft_cap(ctx: Context, op: ops.SoftCap, bucket: int) -> Iterator[Call]:
    params = SoftCapParams(all=_elements(ctx, op.x), cap=op.cap, x=ctx.address(op.x))
    run = _run_length(op.x.width)
    yield _launch(params, op.x, run, run=run)


class CaptureParams(Params):
    function = "capture"
    all: Elements
    x: ConstFloatPtr
    first: I32  # the column of `out` that takes x's first
    pitch: I32
    out: VoidPtr


@kernel(ops.Capture, Fields(x=Rows(width=VECTORIZED), index=ANY, out=ROWS_OR_OPERAND))
def capture(ctx: Context, op: ops.Capture, bucket: int) -> Iterator[Call]:
    params = CaptureParams(
        all=_elements(ctx, op.x),
        x=ctx.address(op.x),
        first=op.index * op.x.width,
        pitch=op.out.width,
        out=ctx.address(op.out),
    )
    yield _launch(params, op.x, ctx.element_type(op.out))


class SplitParams(Params):
    function = "split"
    all: Elements
    x: ConstFloatPtr
    turns: I32
    outs: Pieces


@kernel(ops.Split, Fields(x=Rows(), outs=Each(Rows(), count=Range(1, MAX_PIECES)), by_head=ANY))
def split(ctx: Context, op: ops.Split, bucket: int) -> Iterator[Call]:
    outs = ctx.pieces(op.outs, op.turns)
    params = SplitParams(all=_elements(ctx, op.x), x=ctx.address(op.x), turns=op.turns, outs=outs)
    run = _run_length(*outs.widths)
    yield _launch(params, op.x, run, run=run)


class ScaleQueriesParams(Params):
    function = "scale_queries"
    all: Elements
    step: StepView
    beta: Float
    period: I32
    offset: I32
    q: FloatPtr


@kernel(ops.ScaleQueries, Fields(scale=Fields(beta=ANY, period=ANY, offset=ANY), q=Rows(rows=STEP, width=VECTORIZED)))
def scale_queries(ctx: Context, op: ops.ScaleQueries, bucket: int) -> Iterator[Call]:
    params = ScaleQueriesParams(
        all=_elements(ctx, op.q),
        step=ctx.step,
        beta=op.scale.beta,
        period=op.scale.period,
        offset=op.scale.offset,
        q=ctx.address(op.q),
    )
    yield _launch(params, op.q)


class TakeOutputRowsParams(Params):
    function = "take_output_rows"
    all: Elements
    step: StepView
    x: ConstFloatPtr
    out: HalfPtr


@kernel(ops.TakeOutputRows, Fields(x=Rows(rows=STEP), out=OPERAND))
def take_output_rows(ctx: Context, op: ops.TakeOutputRows, bucket: int) -> Iterator[Call]:
    params = TakeOutputRowsParams(
        all=_elements(ctx, op.out), step=ctx.step, x=ctx.address(op.x), out=ctx.address(op.out)
    )
    yield _launch(params, op.out, ctx.operand_type(op.out))

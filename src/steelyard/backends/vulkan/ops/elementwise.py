"""Ops that change or move each value by itself. A thread has one value, and the grid is (row, run of columns)."""

import math
from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.gpu.structs import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    MAX_PIECES,
    ConstIntPtr,
    FloatPtr,
    Pieces,
    StepView,
    Vector,
)
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range
from steelyard.backends.vulkan.common.accepts import ACTIVATION, GATED_ACTIVATION, ROWS, STEP_ROWS, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer

_THREADS = 256


class Elements(Struct):
    """The rows and columns that a kernel goes over."""

    live_rows: ConstIntPtr
    width: I32


def _elements(ctx: Context, buffer: Buffer) -> Elements:
    return Elements(live_rows=ctx.live_rows(buffer), width=buffer.width)


def _launch(params: Params, over: Buffer, **defines: int) -> Launch:
    runs = ceil_div(over.width, _THREADS)
    return Launch(params, grid=lambda shape: (shape.rows, runs), threads=_THREADS, defines=defines)


class ElementwiseParams(Params):
    function = "elementwise"
    all: Elements
    scale: Float
    factor: Vector
    x: FloatPtr
    other: FloatPtr
    pitch: I32  # of `other`
    out: FloatPtr


@kernel(
    ops.Elementwise,
    Fields(
        scale=ANY,
        factor=Maybe(VECTOR),
        activation=Maybe(ACTIVATION),
        x=Maybe(ROWS),
        other=Maybe(ROWS),
        piece=ANY,
        out=ROWS,
    ),
)
def elementwise(ctx: Context, op: ops.Elementwise, bucket: int) -> Iterator[Launch]:
    params = ElementwiseParams(
        all=_elements(ctx, op.out),
        scale=op.scale,
        factor=ctx.vector(op.factor),
        x=ctx.address(op.x) if op.x else 0,
        other=ctx.address(op.other) + F32.nbytes(op.piece * op.out.width) if op.other else 0,
        pitch=op.other.width if op.other else 0,
        out=ctx.address(op.out),
    )
    yield _launch(params, op.out, ACTIVATION=ACTIVATIONS[op.activation or "identity"])


class ActivateParams(Params):
    function = "activate"
    all: Elements
    x: FloatPtr
    ups: FloatPtr
    pitch: I32  # of both
    limit: Float
    out: FloatPtr


@kernel(ops.Activate, Fields(x=ROWS, activation=GATED_ACTIVATION, up=Maybe(ROWS), out=ROWS, limit=ANY))
def activate(ctx: Context, op: ops.Activate, bucket: int) -> Iterator[Launch]:
    x = ctx.address(op.x)
    params = ActivateParams(
        all=_elements(ctx, op.out),
        x=x,
        ups=ctx.address(op.up) if op.up else x + F32.nbytes(op.out.width),
        pitch=op.x.width,
        limit=math.inf if op.limit is None else op.limit,
        out=ctx.address(op.out),
    )
    yield _launch(params, op.out, ACTIVATION=GATED_ACTIVATIONS[op.activation], GATED=op.gated)


class MulGateParams(Params):
    function = "mul_gate"
    all: Elements
    gate: FloatPtr
    gates: I32  # in a row
    x: FloatPtr


@kernel(ops.MulGate, Fields(gate=ROWS, activation=ACTIVATION, x=ROWS))
def mul_gate(ctx: Context, op: ops.MulGate, bucket: int) -> Iterator[Launch]:
    params = MulGateParams(
        all=_elements(ctx, op.x), gate=ctx.address(op.gate), gates=op.gate.width, x=ctx.address(op.x)
    )
    yield _launch(params, op.x, ACTIVATION=ACTIVATIONS[op.activation])


class SoftCapParams(Params):
    function = "soft_cap"
    all: Elements
    cap: Float
    x: FloatPtr


@kernel(ops.SoftCap, Fields(cap=ANY, x=ROWS))
def soft_cap(ctx: Context, op: ops.SoftCap, bucket: int) -> Iterator[Launch]:
    yield _launch(SoftCapParams(all=_elements(ctx, op.x), cap=op.cap, x=ctx.address(op.x)), op.x)


class CopyRowsParams(Params):
    function = "copy_rows"
    all: Elements
    step: StepView
    x: FloatPtr
    pitch: I32  # of `out`
    out: FloatPtr


def _copy_rows(ctx: Context, x: Buffer, out: Buffer, piece: int = 0) -> Launch:
    params = CopyRowsParams(
        all=Elements(live_rows=ctx.live_rows(out), width=x.width),
        step=ctx.step,
        x=ctx.address(x),
        pitch=out.width,
        out=ctx.address(out) + F32.nbytes(piece * x.width),
    )
    return _launch(params, x, GATHERS=x.rows is not out.rows)


@kernel(ops.Capture, Fields(x=ROWS, index=ANY, out=ROWS))
def capture(ctx: Context, op: ops.Capture, bucket: int) -> Iterator[Launch]:
    yield _copy_rows(ctx, op.x, op.out, op.index)


@kernel(ops.TakeOutputRows, Fields(x=STEP_ROWS, out=ROWS))
def take_output_rows(ctx: Context, op: ops.TakeOutputRows, bucket: int) -> Iterator[Launch]:
    yield _copy_rows(ctx, op.x, op.out)


class SplitParams(Params):
    function = "split"
    all: Elements
    x: FloatPtr
    turns: I32
    outs: Pieces


@kernel(ops.Split, Fields(x=ROWS, outs=Each(ROWS, count=Range(1, MAX_PIECES)), by_head=ANY))
def split(ctx: Context, op: ops.Split, bucket: int) -> Iterator[Launch]:
    outs = ctx.pieces(op.outs, op.turns)
    yield _launch(SplitParams(all=_elements(ctx, op.x), x=ctx.address(op.x), turns=op.turns, outs=outs), op.x)


class ScaleQueriesParams(Params):
    function = "scale_queries"
    all: Elements
    step: StepView
    beta: Float
    period: I32
    offset: I32
    q: FloatPtr


@kernel(ops.ScaleQueries, Fields(scale=Fields(beta=ANY, period=ANY, offset=ANY), q=STEP_ROWS))
def scale_queries(ctx: Context, op: ops.ScaleQueries, bucket: int) -> Iterator[Launch]:
    params = ScaleQueriesParams(
        all=_elements(ctx, op.q),
        step=ctx.step,
        beta=op.scale.beta,
        period=op.scale.period,
        offset=op.scale.offset,
        q=ctx.address(op.q),
    )
    yield _launch(params, op.q)

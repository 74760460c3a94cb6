"""Ops that change or move each value by itself."""

import math
from typing import Annotated

from steelyard.backends.abi import I32, Bool, Float, Length
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import Activation, OpArgs
from steelyard.backends.cpu.supports import ACTIVATION, GATED_ACTIVATION, OFFSET_SWIGLU, ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range
from steelyard.spec import ops

MAX_SPLITS = 5

CONSTANTS = {"MAX_SPLITS": MAX_SPLITS}


class ElementwiseArgs(OpArgs):
    function = "op_elementwise"
    x: structs.Buffer
    other: structs.Buffer
    out: structs.Buffer
    factor: structs.Weight
    scale: Float
    activation: Activation
    activates: Bool
    piece: I32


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
def elementwise(ctx: LoweringContext, op: ops.Elementwise) -> ElementwiseArgs:
    args = ElementwiseArgs(
        x=ctx.buffer(op.x),
        other=ctx.buffer(op.other),
        out=ctx.buffer(op.out),
        factor=ctx.weight(op.factor),
        scale=op.scale,
        piece=op.piece,
    )
    if op.activation:
        args.activation = Activation.named(op.activation)
        args.activates = True
    return args


class ActivateArgs(OpArgs):
    function = "op_activate"
    x: structs.Buffer
    up: structs.Buffer  # absent where it follows the gate in x, or there is none
    out: structs.Buffer
    activation: Activation  # unless `offset_swiglu`
    offset_swiglu: Bool
    limit: Float  # infinite for none


@kernel(ops.Activate, Fields(x=ROWS, activation=GATED_ACTIVATION, up=Maybe(ROWS), out=ROWS, limit=ANY))
def activate(ctx: LoweringContext, op: ops.Activate) -> ActivateArgs:
    offset_swiglu = op.activation == OFFSET_SWIGLU
    return ActivateArgs(
        x=ctx.buffer(op.x),
        up=ctx.buffer(op.up),
        out=ctx.buffer(op.out),
        activation=Activation.SILU if offset_swiglu else Activation.named(op.activation),
        offset_swiglu=offset_swiglu,
        limit=math.inf if op.limit is None else op.limit,
    )


class MulGateArgs(OpArgs):
    function = "op_mul_gate"
    gate: structs.Buffer
    x: structs.Buffer
    activation: Activation


@kernel(ops.MulGate, Fields(gate=ROWS, activation=ACTIVATION, x=ROWS))
def mul_gate(ctx: LoweringContext, op: ops.MulGate) -> MulGateArgs:
    return MulGateArgs(gate=ctx.buffer(op.gate), x=ctx.buffer(op.x), activation=Activation.named(op.activation))


class SoftCapArgs(OpArgs):
    function = "op_soft_cap"
    x: structs.Buffer
    cap: Float


@kernel(ops.SoftCap, Fields(cap=ANY, x=ROWS))
def soft_cap(ctx: LoweringContext, op: ops.SoftCap) -> SoftCapArgs:
    return SoftCapArgs(x=ctx.buffer(op.x), cap=op.cap)


class CaptureArgs(OpArgs):
    function = "op_capture"
    x: structs.Buffer
    out: structs.Buffer
    index: I32


@kernel(ops.Capture, Fields(x=ROWS, index=ANY, out=ROWS))
def capture(ctx: LoweringContext, op: ops.Capture) -> CaptureArgs:
    return CaptureArgs(x=ctx.buffer(op.x), out=ctx.buffer(op.out), index=op.index)


class SplitArgs(OpArgs):
    function = "op_split"
    x: structs.Buffer
    turns: I32
    count: I32  # of outs
    outs: Annotated[tuple[structs.Buffer, ...], Length(MAX_SPLITS)]


@kernel(ops.Split, Fields(x=ROWS, outs=Each(ROWS, count=Range(most=MAX_SPLITS)), by_head=ANY))
def split(ctx: LoweringContext, op: ops.Split) -> SplitArgs:
    return SplitArgs(x=ctx.buffer(op.x), turns=op.turns, count=len(op.outs), outs=ctx.buffers(op.outs))


class TakeOutputRowsArgs(OpArgs):
    function = "op_take_output_rows"
    x: structs.Buffer
    out: structs.Buffer


@kernel(ops.TakeOutputRows, Fields(x=ROWS, out=ROWS))
def take_output_rows(ctx: LoweringContext, op: ops.TakeOutputRows) -> TakeOutputRowsArgs:
    return TakeOutputRowsArgs(x=ctx.buffer(op.x), out=ctx.buffer(op.out))

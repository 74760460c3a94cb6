"""Ops that change or move each value by itself."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import ACTIVATIONS, gated, soft_cap
from steelyard.backends.reference.supports import ACTIVATION, FLOAT_WEIGHT, GATED_ACTIVATION, ROWS
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops


@kernel(
    ops.Elementwise,
    Fields(
        scale=ANY,
        factor=Maybe(FLOAT_WEIGHT),
        activation=Maybe(ACTIVATION),
        x=Maybe(ROWS),
        other=Maybe(ROWS),
        piece=ANY,
        out=ROWS,
    ),
)
def elementwise(ctx: Context, op: ops.Elementwise) -> None:
    x = ctx.rows(op.x) if op.x else np.ones(1, np.float32)
    if op.activation:
        x = ACTIVATIONS[op.activation](x)
    factor = ctx.weight(op.factor) if op.factor else 1
    other = ctx.heads(op.other, op.out.width)[:, op.piece] if op.other else 1
    ctx.rows(op.out)[:] = op.scale * factor * x * other


@kernel(ops.SoftCap, Fields(cap=ANY, x=ROWS))
def apply_soft_cap(ctx: Context, op: ops.SoftCap) -> None:
    ctx.rows(op.x)[:] = soft_cap(ctx.rows(op.x), op.cap)


@kernel(ops.Activate, Fields(x=ROWS, activation=GATED_ACTIVATION, up=Maybe(ROWS), limit=ANY, out=ROWS))
def activate(ctx: Context, op: ops.Activate) -> None:
    x = ctx.rows(op.x)
    if not op.gated:
        ctx.rows(op.out)[:] = ACTIVATIONS[op.activation](x)
    else:
        gate, up = (x, ctx.rows(op.up)) if op.up else np.split(x, 2, -1)
        ctx.rows(op.out)[:] = gated(gate, up, op.activation, op.limit)


@kernel(ops.MulGate, Fields(gate=ROWS, activation=ACTIVATION, x=ROWS))
def mul_gate(ctx: Context, op: ops.MulGate) -> None:
    runs = ctx.heads(op.x, op.x.width // op.gate.width)
    runs *= ACTIVATIONS[op.activation](ctx.rows(op.gate))[..., None]


@kernel(ops.Split, Fields(x=ROWS, outs=Each(ROWS), by_head=ANY))
def split(ctx: Context, op: ops.Split) -> None:
    ctx.scatter(ctx.rows(op.x), op.outs, op.turns)


@kernel(ops.Capture, Fields(x=ROWS, index=ANY, out=ROWS))
def capture(ctx: Context, op: ops.Capture) -> None:
    ctx.heads(op.out, op.x.width)[:, op.index] = ctx.rows(op.x)


@kernel(ops.TakeOutputRows, Fields(x=ROWS, out=ROWS))
def take_output_rows(ctx: Context, op: ops.TakeOutputRows) -> None:
    ctx.rows(op.out)[:] = ctx.rows_for(op.x, op.out)

"""Attention residuals, and the gates on a looped layer's messages."""

import math

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.convolution import CONVOLVED, convolved
from steelyard.backends.reference.functions import Floats, softmax, unit_rms
from steelyard.backends.reference.supports import FLOAT_WEIGHT, NORM, ROWS
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops

_READ = Fields(sources=Each(ROWS), query=Maybe(Fields(weight=FLOAT_WEIGHT, row=ANY)), norm=Maybe(NORM), out=ROWS)
_GATE = Fields(down=FLOAT_WEIGHT, forget=FLOAT_WEIGHT, gain=FLOAT_WEIGHT, eps=ANY)


def _weighed(ctx: Context, read: ops.ResidualRead) -> Floats:
    if not read.query:
        return ctx.rows(read.sources[0])
    width = read.out.width
    sources = unit_rms(np.stack([ctx.rows(source) for source in read.sources], 1), ops.SOURCE_EPS)
    query = ctx.weight(read.query.weight).reshape(-1, width)[read.query.row]
    mean: Floats = np.einsum("rs,rsc->rc", softmax(sources @ query / math.sqrt(width)), sources)
    return mean


@kernel(
    ops.AttendResiduals,
    Fields(update=Maybe(CONVOLVED), base=Maybe(ROWS), total=Maybe(ROWS), cleared=Maybe(ROWS), reads=Each(_READ)),
)
def attend_residuals(ctx: Context, op: ops.AttendResiduals) -> None:
    if op.update and op.total:
        ctx.rows(op.total)[:] = convolved(ctx, op.update) + (ctx.rows(op.base) if op.base else 0)
    if op.cleared:
        ctx.rows(op.cleared)[:] = 0
    for read in op.reads:
        ctx.rows(read.out)[:] = ctx.norm(read.norm, _weighed(ctx, read))


@kernel(ops.GateMessages, Fields(messages=Each(Fields(x=ROWS, message=ROWS, gate=_GATE, low_rank=ROWS, out=ROWS))))
def gate_messages(ctx: Context, op: ops.GateMessages) -> None:
    for each in op.messages:
        gate = each.gate
        x = ctx.rows(each.x)
        message = ctx.rows(each.message)
        low_rank = ctx.rows(each.low_rank)
        low_rank[:] = np.hstack([unit_rms(x, gate.eps), unit_rms(message, gate.eps)]) @ ctx.weight(gate.down).T
        forget = np.tanh(low_rank @ ctx.weight(gate.forget).T)
        gain = np.tanh(low_rank @ ctx.weight(gate.gain).T)
        ctx.rows(each.out)[:] = (1 - forget) * x + gain * message

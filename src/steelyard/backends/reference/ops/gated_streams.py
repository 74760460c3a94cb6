"""Gated residual streams."""

import math

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import Floats, sigmoid, unit_rms
from steelyard.backends.reference.supports import NORM, ROWS
from steelyard.backends.supports import Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.weights import RmsNorm


def _normed(ctx: Context, norm: RmsNorm, streams: Floats) -> Floats:
    return (norm.offset + ctx.weight(norm.scale)).reshape(streams.shape[1:]) * unit_rms(streams, norm.eps)


@kernel(
    ops.NormalizeStreams,
    Fields(update=Maybe(ROWS), gains=Maybe(ROWS), streams=ROWS, norm=NORM, normed=ROWS, out=Maybe(ROWS)),
)
def normalize_streams(ctx: Context, op: ops.NormalizeStreams) -> None:
    streams = ctx.heads(op.streams)
    if op.update:
        gains = 2 * sigmoid(ctx.heads(op.gains, 1)) if op.gains else 1
        streams += gains * ctx.heads(op.update, op.streams.axis.width)
    ctx.heads(op.normed)[:] = _normed(ctx, op.norm, streams) / op.streams.axis.parts
    if op.out:
        ctx.rows(op.out)[:] = ctx.rows(op.normed)


@kernel(ops.MixStreams, Fields(normed=ROWS, gates=ROWS, cleared=Maybe(ROWS), out=ROWS))
def mix_streams(ctx: Context, op: ops.MixStreams) -> None:
    ctx.rows(op.out)[:] = (sigmoid(ctx.heads(op.gates, op.out.width)) * ctx.heads(op.normed)).sum(1)
    if op.cleared:
        ctx.rows(op.cleared)[:] = 0


@kernel(
    ops.GateByStreams,
    Fields(queries=ROWS, keys=ROWS, value=ROWS, key_norm=NORM, out_norm=NORM, streams=ROWS, out=ROWS),
)
def gate_by_streams(ctx: Context, op: ops.GateByStreams) -> None:
    width = op.value.width
    queries = op.streams.axis.parts * ctx.heads(op.queries)
    match = (queries * _normed(ctx, op.key_norm, ctx.heads(op.keys, width))).sum(-1, keepdims=True) / math.sqrt(width)
    gated = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6))) * ctx.rows(op.value)[:, None]
    ctx.heads(op.streams)[:] += gated
    ctx.heads(op.out)[:] = _normed(ctx, op.out_norm, gated)

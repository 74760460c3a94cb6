"""Hyper-connections: reading, writing and mixing several residual streams."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import Floats, sigmoid, softmax, unit_rms
from steelyard.backends.reference.supports import FLOAT_WEIGHT, LINEAR, ROWS
from steelyard.backends.supports import ANY, Fields
from steelyard.spec import ops

_MIXER = Fields(linear=LINEAR, base=FLOAT_WEIGHT, scale=FLOAT_WEIGHT, norm_eps=ANY, eps=ANY)


@kernel(ops.ExpandStreams, Fields(x=ROWS, streams=ROWS))
def expand_streams(ctx: Context, op: ops.ExpandStreams) -> None:
    ctx.heads(op.streams)[:] = ctx.rows(op.x)[:, None]


@kernel(ops.AverageStreams, Fields(streams=ROWS, out=ROWS))
def average_streams(ctx: Context, op: ops.AverageStreams) -> None:
    ctx.rows(op.out)[:] = ctx.heads(op.streams).mean(1)


@kernel(ops.ReadStreams, Fields(streams=ROWS, mixer=_MIXER, logits=ROWS, out=ROWS))
def read_streams(ctx: Context, op: ops.ReadStreams) -> None:
    mixer = op.mixer
    count = op.streams.axis.parts
    logits_of_each_kind = (count, count, count * count)[: mixer.scale.elements]
    scale = np.repeat(ctx.weight(mixer.scale), logits_of_each_kind)
    normed = unit_rms(ctx.rows(op.streams), mixer.norm_eps)
    logits = ctx.rows(op.logits)
    logits[:] = scale * ctx.linear(mixer.linear, normed) + ctx.weight(mixer.base)
    pre = sigmoid(logits[:, :count]) + mixer.eps
    ctx.rows(op.out)[:] = np.einsum("rs,rsc->rc", pre, ctx.heads(op.streams))


@kernel(ops.WriteStreams, Fields(update=ROWS, logits=ROWS, sinkhorn_iters=ANY, eps=ANY, streams=ROWS))
def write_streams(ctx: Context, op: ops.WriteStreams) -> None:
    count = op.streams.axis.parts
    _, post, comb = np.split(ctx.rows(op.logits), [count, 2 * count], 1)
    mixing = _sinkhorn(comb.reshape(-1, count, count), op.sinkhorn_iters, op.eps)
    streams = ctx.heads(op.streams)
    streams[:] = mixing.swapaxes(1, 2) @ streams + 2 * sigmoid(post)[:, :, None] * ctx.rows(op.update)[:, None]


def _sinkhorn(logits: Floats, iterations: int, eps: float) -> Floats:
    """Square matrices of positive numbers whose rows and columns each sum to about 1."""
    matrices = softmax(logits) + eps
    matrices /= matrices.sum(-2, keepdims=True) + eps
    for _ in range(iterations - 1):
        matrices /= matrices.sum(-1, keepdims=True) + eps
        matrices /= matrices.sum(-2, keepdims=True) + eps
    return matrices

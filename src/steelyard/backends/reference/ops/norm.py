"""RMS norms and layer norms."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import unit_rms
from steelyard.backends.reference.supports import FLOAT_WEIGHT, NORM, ROWS
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops


@kernel(ops.Normalize, Fields(x=ROWS, norm=NORM, out=ROWS))
def normalize(ctx: Context, op: ops.Normalize) -> None:
    ctx.rows(op.out)[:] = ctx.norm(op.norm, ctx.rows_for(op.x, op.out))


@kernel(
    ops.LayerNormalize,
    Fields(x=ROWS, norm=Fields(scale=Maybe(FLOAT_WEIGHT), bias=Maybe(FLOAT_WEIGHT), eps=ANY, centered=ANY), out=ROWS),
)
def layer_normalize(ctx: Context, op: ops.LayerNormalize) -> None:
    x = ctx.rows_for(op.x, op.out)
    mean = x.mean(-1, keepdims=True) if op.norm.centered else 0
    normed = unit_rms(x - mean, op.norm.eps)
    if op.norm.scale:
        normed *= ctx.weight(op.norm.scale)
    if op.norm.bias:
        normed += ctx.weight(op.norm.bias)
    ctx.rows(op.out)[:] = normed


@kernel(ops.NormalizeInPlace, Fields(norm=NORM, squares=Maybe(ROWS), x=ROWS))
def normalize_in_place(ctx: Context, op: ops.NormalizeInPlace) -> None:
    x = ctx.rows(op.x)
    # Where ranks hold copies of a KV head, the sum and the count both include every copy.
    mean_square = ctx.rows(op.squares) / np.float32(op.x.width * op.x.axis.ranks) if op.squares else None
    x[:] = ctx.norm(op.norm, x, mean_square)


@kernel(ops.SumSquares, Fields(x=ROWS, out=ROWS))
def sum_squares(ctx: Context, op: ops.SumSquares) -> None:
    ctx.rows(op.out)[:] = np.square(ctx.rows(op.x)).sum(-1, keepdims=True)


@kernel(ops.NormalizeAdd, Fields(x=ROWS, norm=NORM, residual=ROWS, groups=ANY))
def normalize_add(ctx: Context, op: ops.NormalizeAdd) -> None:
    width = op.x.width // op.groups
    ctx.heads(op.residual, width)[:] += ctx.norm(op.norm, ctx.heads(op.x, width))

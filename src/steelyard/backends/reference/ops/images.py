"""Learnt positions of patches, a tower's calibration, and the rows of images among those of text."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import FLOAT_WEIGHT, ROWS
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops


@kernel(ops.AddTableRows, Fields(taps=ROWS, table=FLOAT_WEIGHT, x=ROWS))
def add_table_rows(ctx: Context, op: ops.AddTableRows) -> None:
    x = ctx.rows(op.x)
    for indices, weights in ctx.rows(op.taps).T.reshape(-1, 2, len(x)):
        x += weights[:, None] * ctx.weight(op.table, indices.astype(np.intp))


@kernel(ops.PlaceImageRows, Fields(is_image=ROWS, features=ROWS, piece=ANY, x=ROWS))
def place_image_rows(ctx: Context, op: ops.PlaceImageRows) -> None:
    x = ctx.rows(op.x)
    chosen = ctx.rows(op.is_image)[:, 0] != 0
    piece = ctx.heads(op.features, op.x.width)[chosen, op.piece]
    x[chosen] = x[chosen] + piece if op.piece else piece


@kernel(
    ops.Calibrate,
    Fields(x=ROWS, gain=ANY, bias=Maybe(FLOAT_WEIGHT), scale=Maybe(FLOAT_WEIGHT), limits=Each(FLOAT_WEIGHT), out=ROWS),
)
def calibrate(ctx: Context, op: ops.Calibrate) -> None:
    x = op.gain * ctx.rows(op.x) - (ctx.weight(op.bias) if op.bias else 0)
    x *= ctx.weight(op.scale) if op.scale else 1
    ctx.rows(op.out)[:] = x.clip(*map(ctx.weight, op.limits)) if op.limits else x

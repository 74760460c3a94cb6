"""Learnt positions of patches, and the rows of images among those of text."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import FLOAT_WEIGHT, ROWS
from steelyard.backends.supports import ANY, Fields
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

"""The convolution with a skip connection, which several ops fuse."""

import numpy as np

from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import Floats
from steelyard.backends.reference.supports import FLOAT_WEIGHT, ROWS, STATE
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec.ops import Convolved

CONVOLVED = Fields(
    x=ROWS, convolution=Fields(taps=FLOAT_WEIGHT, by_lag=ANY, scale=ANY, history=STATE), token_taps=Maybe(ROWS)
)


def convolved(ctx: Context, of: Convolved) -> Floats:
    """The result as [row, channel]. The convolution's history advances."""
    rule = of.convolution
    x = ctx.rows(of.x)
    stored = ctx.weight(rule.taps)
    taps = stored if rule.by_lag else stored.reshape(of.x.width, -1).T[::-1]  # [lag, channel]
    windows = np.empty((len(x), *taps.shape), np.float32)
    for row, history in ctx.recur(rule.history):
        windows[row] = np.vstack([x[row], history[::-1]])
        history[:] = windows[row, -2::-1]
    if of.token_taps:
        taps = taps + ctx.heads(of.token_taps).swapaxes(1, 2).repeat(of.x.axis.width, 2)
    y: Floats = rule.scale * (x + (taps * windows).sum(1))
    return y

"""The hidden states that a prediction layer carries from one position to the next."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context, Indices
from steelyard.backends.reference.supports import CACHE_FORMATS, ROWS
from steelyard.backends.supports import ANY, Cache, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.state import PAGE, PagedCache

_RECENT = Cache(CACHE_FORMATS, planes=ANY, ratio=ANY)


def _places(recent: PagedCache, position: int) -> Indices:
    """The position in the same page whose entry, in a cache with a ratio, is this position's place."""
    return np.array([position // PAGE * PAGE + position % ops.RECENT * recent.ratio])


@kernel(ops.KeepRecent, Fields(recent=_RECENT, x=ROWS))
def keep_recent(ctx: Context, op: ops.KeepRecent) -> None:
    for span, rows, positions in ctx.spans():
        for position, state in zip(positions, ctx.rows(op.x)[rows], strict=True):
            ctx.write_cache(op.recent, span, _places(op.recent, position), state[None, None])


@kernel(ops.RecallPrevious, Fields(recent=_RECENT, lag=ANY, x=Maybe(ROWS), out=ROWS))
def recall_previous(ctx: Context, op: ops.RecallPrevious) -> None:
    out = ctx.rows(op.out)
    if op.x:
        out[1:] = ctx.rows(op.x)[:-1]
    for span, rows, _ in ctx.spans():
        position = span.start - op.lag
        out[rows.start] = ctx.read_cache(op.recent, span, _places(op.recent, position))[0] if position >= 0 else 0

"""What latent and compressed attention share: caches of one vector an entry, which every head reads."""

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.reference.context import Context, Indices
from steelyard.backends.reference.functions import Floats
from steelyard.backends.step import Span
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache

Mask = NDArray[np.bool_]


def rope_last(ctx: Context, rope: Rope | None, x: Floats, span: Span, positions: Indices) -> Floats:
    """RoPE on the last channels of x, which is [row, head, channel]."""
    if rope is None:
        return x
    unturned, turned = np.split(x, [-2 * len(rope.frequencies)], -1)
    return np.concatenate([unturned, ctx.rope(rope, turned, span, positions)], -1)


def write_entries(ctx: Context, cache: PagedCache, span: Span, positions: Indices, entries: Floats) -> None:
    """Store entries, which are [position, 1, channel]. A compressed entry's position is that of its last token."""
    ctx.write_cache(cache, span, positions, entries)


def read_entries(ctx: Context, cache: PagedCache, span: Span, positions: Indices) -> tuple[Floats, Mask]:
    """The entries that any of a span's rows may see, as [entry, channel], and which each sees, as [row, entry]."""
    window = cache.window or ctx.program.limits.context
    stored = np.arange(cache.ratio - 1, positions[-1] + 1, cache.ratio)
    stored = stored[stored > span.start - window]
    distance = positions[:, None] - stored
    visible = (distance >= 0) & (distance < window)
    if not len(stored):
        return np.empty((0, cache.heads.width), np.float32), visible
    return ctx.read_cache(cache, span, stored)[0][:, 0], visible


def write_best(scores: Floats, visible: Mask, out: NDArray[np.int32]) -> None:
    """Fill lists with the best of the visible entries, as `IndexerTopK` defines them. Entries are the last axis."""
    ranked = np.argsort(np.where(visible, -scores, np.inf), kind="stable")
    best = np.sort(ranked[..., : out.shape[-1]])
    out[:] = -1
    out[..., : best.shape[-1]] = np.where(np.take_along_axis(visible, best, -1), best, -1)


def selected(topk_indices: Floats, entries: int) -> Mask:
    """Rows that `IndexerTopK` wrote, as a mask of [row, entry]."""
    mask = np.zeros((len(topk_indices), entries + 1), np.bool_)  # -1 lands in the spare last column
    np.put_along_axis(mask, topk_indices.view(np.int32), True, 1)
    return mask[:, :entries]

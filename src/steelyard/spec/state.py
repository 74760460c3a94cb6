"""What a running model keeps between steps, and the limits that size it."""

import math
from dataclasses import dataclass

from steelyard.spec.formats import Format
from steelyard.spec.tree import variant
from steelyard.spec.weights import Axis

PAGE = 32  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Limits:
    """The largest of everything that a program is planned for."""

    context: int  # tokens of one sequence
    sequences: int
    rows: int  # tokens of one step
    outputs: int  # rows of one step that get logits
    cache_tokens: int | None = None  # of all sequences together, where that is less than a context each

    @property
    def pages(self) -> int:
        whole = self.sequences * pages_for(self.context)
        return whole if self.cache_tokens is None else min(whole, pages_for(max(self.cache_tokens, self.context)))


@dataclass(frozen=True, eq=False)
class PagedCache:
    """What one layer keeps for each token, in the cache's format. Layers that share a cache hold one object.

    Attention reads only positions up to a row's own, so committing the first n tokens of a step is
    remembering n: the rest are overwritten before they are read, and rolling back takes no bytes.
    """

    name: str
    heads: Axis
    window: int | None = None  # how many positions a token sees, itself included
    planes: int = variant(2, "a cache that is not keys and values")
    ratio: int = variant(1, "a compressed cache")  # tokens for each entry

    def entry_bytes(self, format: Format) -> int:
        return self.planes * self.heads.parts * format.nbytes(self.heads.width)

    def growth(self, format: Format) -> float:
        """Bytes a token, once the window is full."""
        return 0 if self.window else self.entry_bytes(format) / self.ratio

    def nbytes(self, format: Format, limits: Limits) -> int:
        pages = limits.sequences * pages_for(-(-limits.context // self.ratio))
        pages = min(pages, limits.pages if self.ratio == 1 else limits.pages // self.ratio + limits.sequences)
        if self.window:
            # Each window may straddle one more page, and one step's rows come on top of them all.
            pages = min(pages, limits.sequences * (pages_for(self.window) + 1) + pages_for(limits.rows))
        return pages * PAGE * self.entry_bytes(format)


@dataclass(frozen=True, eq=False)
class FixedState:
    """What one layer keeps for each sequence, however long: a recurrence's matrix, or a convolution's last inputs."""

    name: str
    axes: tuple[Axis, ...]
    format: Format

    @property
    def sequence_bytes(self) -> int:
        return self.format.nbytes(math.prod(axis.size for axis in self.axes))

"""What a running model keeps between steps, and the limits that size it."""

import math
from dataclasses import dataclass

from steelyard.spec.formats import CACHE_INT8, F16, FP8, Format
from steelyard.spec.weights import Axis

PAGE = 32  # tokens
LONGEST_ROLLBACK = 15  # draft tokens of one span, where there is fixed state


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pages_of_window(window: int) -> int:
    return pages_for(window) + 1  # it may straddle one more


@dataclass(frozen=True)
class Limits:
    """The largest of everything that a program is planned for."""

    context: int  # tokens of one sequence
    sequences: int
    rows: int  # tokens of one step
    outputs: int  # rows of one step that get logits
    cache_tokens: int | None = None  # of all sequences together, where that is less than a context each
    draft: int = 0  # the most tokens that are proposed for one sequence in one step

    @property
    def pages(self) -> int:
        """Number of pages of a KV cache that holds every position."""
        whole = self.sequences * pages_for(self.context)
        return whole if self.cache_tokens is None else min(whole, pages_for(max(self.cache_tokens, self.context)))

    def window_pages(self, window: int) -> int:
        """Number of pages of a sliding-window cache: a window for each sequence, and one step's rows besides."""
        return self.sequences * pages_of_window(window) + pages_for(self.rows)

    @property
    def results(self) -> int:
        """Number of sampled tokens that a device has room for: a step's, and with a draft as many that are held."""
        return self.outputs * (2 if self.draft else 1)

    @property
    def snapshots(self) -> int:
        """Least number of slots of fixed state that hold snapshots: one a sequence, and one more to replace them."""
        return self.sequences + 1

    @property
    def spare_slots(self) -> int:
        """Number of slots of fixed state for draft tokens, each of which takes one: at least one a sequence."""
        return min(self.sequences * self.draft, max(self.sequences, LONGEST_ROLLBACK))

    @property
    def state_slots(self) -> int:
        """Number of slots of fixed state: one a sequence, the snapshots and the spares."""
        return self.sequences + self.snapshots + self.spare_slots


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's KV cache, in pages of `PAGE` tokens. Layers that share a cache hold one object.

    Attention reads only positions up to a row's own, so committing the first n tokens of a step is
    remembering n: the rest are overwritten before they are read, and rolling back takes no bytes.
    """

    name: str
    heads: Axis
    window: int | None = None  # how many positions a token sees, itself included
    planes: int = 2
    ratio: int = 1  # tokens for each entry
    may_roll: bool = True  # a draft's may not: it is filled late, through the target's pages
    sensitive: bool = False  # never held in 8 bits: an indexer's keys, whose rounding would change what is chosen
    narrow_values: int | None = None  # the channels of a head's value, where they are fewer than its key's

    @property
    def head_size(self) -> int:
        return self.heads.width

    @property
    def value_size(self) -> int:
        return self.narrow_values or self.head_size

    @property
    def plane_sizes(self) -> tuple[int, ...]:
        """A head's channels in each plane."""
        return (self.head_size, self.value_size)[: self.planes]

    def held_in(self, format: Format) -> Format:
        """The format of its entries, in a program whose KV cache has `format`."""
        return F16 if self.sensitive and format in (CACHE_INT8, FP8) else format

    def entry_bytes(self, format: Format) -> int:
        return self.heads.parts * sum(map(self.held_in(format).nbytes, self.plane_sizes))

    @property
    def page_entries(self) -> int:
        """The entries that a page has room for.

        A compressed entry is kept in the page of its last token, so that a page depends on no later token and can be
        shared like any other. Where `ratio` exceeds a page, some pages therefore leave their one entry unused.
        """
        return -(-PAGE // self.ratio)

    def growth(self, format: Format) -> float:
        """The bytes that each further token takes, once any window is full."""
        return 0 if self.window else self.page_entries * self.entry_bytes(format) / PAGE

    def rolls(self, limits: Limits) -> bool:
        """Whether it holds only its window, on pages of their own. Where that saves nothing, it holds everything."""
        return self.may_roll and self.window is not None and limits.window_pages(self.window) < limits.pages

    def nbytes(self, format: Format, limits: Limits) -> int:
        pages = limits.pages
        if self.window and self.may_roll:
            pages = min(pages, limits.window_pages(self.window))
        return pages * self.page_entries * self.entry_bytes(format)


@dataclass(frozen=True, eq=False)
class FixedState:
    """What one layer keeps for each sequence, however long: a recurrence's matrix, or a convolution's last inputs.

    It has a slot for each sequence, and one for each snapshot. A step changes a slot for good, so one that verifies
    draft tokens leaves the state after each row in a slot of its own, and rolling back is choosing among those.
    """

    name: str
    axes: tuple[Axis, ...]
    format: Format

    @property
    def sequence_bytes(self) -> int:
        return self.format.nbytes(math.prod(axis.size for axis in self.axes))

    def nbytes(self, limits: Limits) -> int:
        return limits.state_slots * self.sequence_bytes

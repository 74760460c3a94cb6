"""The ops by which each row gets the hidden state of the position before it, which an earlier step may have made.

Each page keeps the states of its `RECENT` latest positions, position p in place p % RECENT. So a page in the prefix
cache has its last position's, and the last accepted token's is there however many draft tokens were rejected.
"""

from dataclasses import dataclass, field

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.state import PAGE, PagedCache
from steelyard.spec.weights import Axis

RECENT = 4


def recent_states(name: str, hidden: Axis) -> PagedCache:
    return PagedCache(name, Axis("hidden state", 1, hidden.size), planes=1, ratio=PAGE // RECENT, sensitive=True)


@dataclass(frozen=True, eq=False)
class KeepRecent(Op):
    """recent[position] = x"""

    recent: PagedCache
    x: Buffer


@dataclass(frozen=True, eq=False)
class RecallPrevious(Op):
    """out = recent[position - lag] for a span's first row, or 0 before the text; and x[row - 1] for the others.

    x may be left out where every span has one row.
    """

    recent: PagedCache
    lag: int = field(default=1, kw_only=True)
    x: Buffer | None
    out: Buffer

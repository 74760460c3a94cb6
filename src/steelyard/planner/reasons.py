"""Why admission says no. Each reason is a value, and `str` gives its sentence."""

from dataclasses import dataclass
from typing import Literal

from steelyard.planner.ledger import Rank
from steelyard.units import show_bytes

# The order in which lines are given their part of the budget: the one that can shrink least comes first.
_FILL_ORDER = ("weights", "runtime", "vision", "draft", "workspace", "state", "kv_cache", "expert_cache")


@dataclass(frozen=True)
class Obstacle:
    """Something that cannot run, whatever the budget."""

    subject: Literal["checkpoint", "layout", "device", "draft", "adapter", "text", "kernel"]
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Shortfall:
    """A rank, or its host, that needs more than the budget."""

    ledger: Rank
    budget: int
    rank: int | None  # its number, where there are several
    on_host: bool = False

    @property
    def excess(self) -> int:
        return self.ledger.total - self.budget

    def first_short_line(self) -> tuple[str, int]:
        """The first line of the ledger that does not fit, and the bytes of the budget that are left for it."""
        left = self.budget
        for line in _FILL_ORDER:
            needed = getattr(self.ledger, line)
            if needed > left:
                return line, left
            left -= needed
        raise AssertionError("the lines add up to more than the budget")

    def __str__(self) -> str:
        line, left = self.first_short_line()
        needed = getattr(self.ledger, line)
        message = "" if self.rank is None else f"on rank {self.rank}, "
        message += "it must be offloaded, and on the host " if self.on_host else ""
        message += f"{line} is short by {_exactly(needed - left)}"
        if needed - left != self.excess:
            message += f", and the whole plan by {_exactly(self.excess)}"
        message += f": it needs {show_bytes(needed)}, "
        message += f"and {show_bytes(left)} of the {show_bytes(self.budget)} budget is left for it"
        if self.ledger.draft_lines:
            parts = ", ".join(f"{name} {nbytes:,}" for name, nbytes in self.ledger.draft_lines.items())
            message += f"; the draft takes {_exactly(self.ledger.draft)}: {parts}"
        return message


Reason = Obstacle | Shortfall


def _exactly(nbytes: int) -> str:
    count = f"{nbytes:,} {'byte' if nbytes == 1 else 'bytes'}"
    return f"{count} ({show_bytes(nbytes)})" if nbytes >= 1024 else count

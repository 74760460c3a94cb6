"""What a step must do at least, which is what a ceiling is made from."""

from collections import defaultdict
from dataclasses import dataclass, field

from steelyard.spec.formats import Format


@dataclass(frozen=True)
class Load:
    """A step to be costed: each of `sequences` gains `tokens` after `depth` cached ones, and one row of logits."""

    sequences: float
    tokens: int
    depth: float

    @property
    def rows(self) -> float:
        return self.sequences * self.tokens

    def seen(self, most: int | None = None, ratio: int = 1) -> float:
        """How many entries the average row attends to: one for each `ratio` positions, and `most` at most."""
        cap = most * ratio if most else self.depth + self.tokens
        below = min(max(cap - self.depth, 0), self.tokens)  # rows that see every position so far
        positions = below * (self.depth + (below + 1) / 2) + (self.tokens - below) * cap
        return positions / self.tokens / ratio

    def touched(self, most: int | None = None, ratio: int = 1) -> float:
        """How many entries all the sequences must read or write, if the rows of each agree on what to read."""
        entries = (self.depth + self.tokens) / ratio
        return self.sequences * (min(entries, most + (self.tokens - 1) / ratio) if most else entries)


@dataclass
class Work:
    """The bytes and arithmetic of a step, which each op adds to."""

    read: float = 0  # bytes of weights and state; activations are left out
    sent: float = 0  # bytes to other ranks
    operations: defaultdict[Format, float] = field(default_factory=lambda: defaultdict(float))  # by the stored operand

    def add(self, other: "Work", share: float = 1) -> None:
        self.read += share * other.read
        self.sent += share * other.sent
        for format, operations in other.operations.items():
            self.operations[format] += share * operations

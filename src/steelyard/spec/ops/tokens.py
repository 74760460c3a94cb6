"""The ops that turn tokens into activations, and logits into tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """out = scale * table[tokens]. A rank writes zeros for tokens whose rows it does not hold."""

    table: Weight
    out: Buffer
    scale: float = 1.0

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.out: self.table.axes[0].ranks}

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.read += load.rows / self.table.axes[0].ranks * program.row_bytes(self.table)


@dataclass(frozen=True)
class NgramHash:
    """The rule that gives a token a row of a table for each head. Each length of n-gram, from 2 up, has as many heads.

    An n-gram's hash is the XOR of token * multiplier, from the newest token back, in signed 64 bits. Each head has the
    table's next `sizes[head]` rows, and takes the hash modulo that. A text starts after each `boundary` token, and what
    lies before its start counts as that token.
    """

    stored_multipliers: Weight | None  # in int64
    multipliers: tuple[int, ...]  # where they are not stored
    sizes: tuple[int, ...]
    boundary: int
    history: FixedState  # the tokens before the step's first, oldest first; float32 holds them exactly

    @property
    def length(self) -> int:
        """That of the longest n-gram."""
        return self.history.axes[0].size + 1

    @property
    def heads(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True, eq=False)
class HashNgrams(Op):
    """ids = the rows, as int32, that `rule` gives each token."""

    rule: NgramHash
    ids: Buffer


@dataclass(frozen=True, eq=False)
class LookUpRows(Op):
    """out = the table's rows that a row's int32 `ids` name, side by side. A negative id gives NaN.

    The table's leading axes count as one, so it may be stored in shards. Every rank reads all of it.
    """

    ids: Buffer
    table: Weight
    out: Buffer

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.read += load.rows * self.ids.width * program.row_bytes(self.table)


UNLISTED_LOGIT = -1e30


@dataclass(frozen=True, eq=False)
class ScatterLogits(Op):
    """out[i + offsets[i]] = x[i], wherever that is a token, and every other logit is `UNLISTED_LOGIT`."""

    x: Buffer
    offsets: Weight
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Sample one token from each row of logits, stamped with its step and owner. It may overwrite the logits."""

    logits: Buffer

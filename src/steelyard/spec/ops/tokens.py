"""The ops that turn tokens into activations, and logits into tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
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


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Sample one token from each row of logits, stamped with its step and owner. It may overwrite the logits."""

    logits: Buffer

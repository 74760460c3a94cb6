"""The op that stands for work that is done off the device. Offloading inserts it; no block names it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.formats import F32
from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class Handover(Op):
    """outs = what the host makes of x. It runs the CPU's layers, or else the op with this index among the look-ups."""

    x: tuple[Buffer, ...]
    outs: tuple[Buffer, ...]
    look_up: int | None = None

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.sent += load.rows * sum(F32.nbytes(buffer.width) for buffer in self.buffers)

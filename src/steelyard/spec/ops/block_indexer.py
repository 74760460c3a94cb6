"""The indexer of MiniMax sparse attention, which chooses blocks of tokens for each KV head."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.ops.mla import count_scoring
from steelyard.spec.state import PagedCache
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class IndexerTopBlocks(Op):
    """topk_indices = each head's best blocks, by the largest q @ key among the block's keys that the row sees.

    A block is `block` consecutive tokens, starting at a multiple of that. The last `local_blocks`, which end with the
    row's own, are better than any other. Each head's list is written as in `IndexerTopK`.
    """

    q: Buffer
    cache: PagedCache
    block: int
    local_blocks: int
    topk_indices: Buffer  # [head][choice]

    @property
    def heads(self) -> int:
        return self.q.axis.parts

    @property
    def top_k(self) -> int:
        return self.topk_indices.axis.width

    def count(self, work: Work, program: "Program", load: Load) -> None:
        count_scoring(work, program, load, self.q, self.cache, self.top_k * self.block)

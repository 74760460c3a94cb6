"""Grouped-query attention to chosen runs of tokens, and the keys by which an indexer chooses them.

A run is `run` consecutive tokens, starting at a multiple of that length.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import RmsNorm
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class PoolIndexKeys(Op):
    """Cache rope(k_norm(the mean of k)) for each run that a row finishes, and set q = rope(q_norm(q)).

    `projected` is q and k as they come, or one buffer that holds q and then k. RoPE turns the first channels of a
    head, and a key by the position of its run's first token. All heads count alike, so `head_weights` = 1.
    """

    shifts: Buffer | None = field(default=None, kw_only=True)  # as in `RopeAndCache`
    run_shifts: Buffer | None = field(default=None, kw_only=True)  # those of the first token of each row's run
    projected: tuple[Buffer, ...]
    q_norm: RmsNorm
    k_norm: RmsNorm
    rope: Rope
    pending: FixedState  # the sum of the unfinished run's k
    cache: PagedCache
    head_weights: Buffer
    q: Buffer


@dataclass(frozen=True, eq=False)
class PagedSparseAttention(Op):
    """out = softmax(scale * q @ K.T) @ V, over the runs in `topk_indices`, up to the row's own position.

    A row has one list, or one for each KV head, as many as the axis of `topk_indices` has parts. A list is as
    `IndexerTopK` writes it. With `tail` it is chosen from the finished runs, and the row sees its unfinished run too.
    Without, that run is one of those to choose from.
    """

    q: Buffer
    cache: PagedCache
    topk_indices: Buffer
    run: int
    tail: bool
    scale: float
    out: Buffer

    @property
    def lists(self) -> int:
        """Number of a row's lists."""
        return self.topk_indices.axis.parts

    @property
    def top_k(self) -> int:
        return self.topk_indices.axis.width

    @property
    def most_seen(self) -> int:
        """Number of tokens in the longest list."""
        return self.top_k * self.run + self.tail * (self.run - 1)

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.read += load.touched(self.most_seen) * self.cache.entry_bytes(program.cache_format)
        work.operations[program.cache_format] += 4 * load.rows * load.seen(self.most_seen) * self.q.width

"""The indexer of MiniMax sparse attention. It scores one small key a token, and chooses blocks for each KV head."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Linear, RmsNorm


@dataclass(frozen=True)
class BlockIndexer:
    """A `RunIndexer` whose runs are blocks. Its heads are placed as the KV heads are, and every rank has its keys."""

    q: Linear
    k: Linear
    q_norm: RmsNorm
    k_norm: RmsNorm
    rope: Rope
    cache: PagedCache
    run: int
    top_k: int
    local_blocks: int  # see IndexerTopBlocks
    tail: bool = False

    def select(self, rec: Recorder, x: Buffer) -> Buffer:
        q, k = rec.project(x, self.q, self.k)
        rec.add(ops.RopeQueries(self.q_norm, None, q))
        rec.add(ops.RopeQueries(self.k_norm, None, k))
        rec.add(ops.RopeAndCacheIndexKey(k, None, self.rope, self.cache, q))
        topk_indices = Buffer("topk_indices", q.axis.widened(self.top_k), x.rows)
        rec.add(ops.IndexerTopBlocks(q, self.cache, self.run, self.local_blocks, topk_indices))
        return topk_indices

"""The indexer of Qwen's sparse attention, which scores each run of tokens by the mean of their keys."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm


@dataclass(frozen=True)
class PooledIndexer:
    """Chooses a row's `top_k` best finished runs. The row sees its unfinished run besides."""

    qk: tuple[Linear, ...]  # one matrix that fuses q and k, or one for each
    heads: Axis
    q_norm: RmsNorm
    k_norm: RmsNorm
    rope: Rope
    pending: FixedState
    cache: PagedCache
    top_k: int
    tail: bool = True

    @property
    def run(self) -> int:
        return self.cache.ratio

    def select(self, rec: Recorder, x: Buffer) -> Buffer:
        projected = rec.project(x, *self.qk)
        q = Buffer("index queries", self.heads, x.rows)
        weights = Buffer("head weights", self.heads.widened(1), x.rows)
        rec.add(ops.PoolIndexKeys(projected, self.q_norm, self.k_norm, self.rope, self.pending, self.cache, weights, q))
        topk_indices = Buffer("topk_indices", Axis("lists", 1, self.top_k), x.rows)
        rec.add(ops.IndexerTopK(q, weights, self.cache, topk_indices))
        return topk_indices

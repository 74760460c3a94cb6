"""Multi-head latent attention (MLA). Every head is made from the same cached latent, so each rank keeps all of it."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, RmsNorm, Weight

_CHOSEN = "chosen entries"


@dataclass(frozen=True)
class QueryLatent:
    """The low-rank vector that queries are made from: norm(down(x)), of `q_lora_rank` channels."""

    down: Linear
    norm: RmsNorm

    def project(self, rec: Recorder, x: Buffer, kv: Linear) -> tuple[Buffer, Buffer]:
        """The latent, and kv(x), which one matmul makes with it."""
        latent, projected = rec.project(x, self.down, kv)
        return rec.normalize(latent, self.norm), projected


def _choose(rec: Recorder, q: Buffer, head_weights: Buffer, keys: PagedCache, top_k: Axis) -> Buffer:
    topk_indices = Buffer("topk_indices", top_k, q.rows)
    rec.add(ops.IndexerTopK(q, head_weights, keys, topk_indices))
    rec.kept[_CHOSEN] = topk_indices
    return topk_indices


@dataclass(frozen=True)
class Indexer:
    """The lightning indexer of sparse attention. It scores one small key a token, to choose what attention reads."""

    q: Linear
    k: Linear
    k_norm: LayerNorm
    head_weights: Linear
    rope: Rope
    cache: PagedCache
    top_k: Axis

    def select(self, rec: Recorder, x: Buffer, q_latent: Buffer) -> Buffer:
        (q,) = rec.project(q_latent, self.q)
        k, head_weights = rec.project(x, self.k, self.head_weights)
        rec.add(ops.RopeAndCacheIndexKey(k, self.k_norm, self.rope, self.cache, q))
        return _choose(rec, q, head_weights, self.cache, self.top_k)


@dataclass(frozen=True)
class PoolingIndexer:
    """An indexer without positions, which pools the keys of each run of tokens into one and so chooses whole runs."""

    q: Linear
    k: Linear
    k_norm: LayerNorm
    gate: Linear
    position_bias: Weight
    head_weights: Linear
    pending: FixedState  # see Compress
    cache: PagedCache
    top_k: Axis

    def select(self, rec: Recorder, x: Buffer, q_latent: Buffer) -> Buffer:
        (q,) = rec.project(q_latent, self.q)
        k, gate, head_weights = rec.project(x, self.k, self.gate, self.head_weights)
        rec.add(ops.LayerNormalize(k, self.k_norm, k))
        rec.add(ops.Compress(k, gate, self.position_bias, None, None, self.pending, None, self.cache))
        return _choose(rec, q, head_weights, self.cache, self.top_k)


@dataclass(frozen=True)
class SharedIndexer:
    """In place of an indexer of its own, a layer reads the entries that the last one chose."""

    def select(self, rec: Recorder, x: Buffer, q_latent: Buffer) -> Buffer:
        return rec.kept[_CHOSEN]


@dataclass(frozen=True)
class LatentAttention:
    norm: RmsNorm
    q_latent: QueryLatent | None
    q: Linear
    kv: Linear
    kv_norm: RmsNorm
    kv_b: tuple[Linear, ...]  # as in `PagedLatentAttention`
    o: Linear
    rope: Rope | None
    cache: PagedCache
    scale: float
    indexer: Indexer | PoolingIndexer | SharedIndexer | None = None  # which reads the query latent
    run: int = 1  # see PagedLatentAttention
    tail: bool = False  # likewise

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        self.mix(rec, rec.normalize(residual, self.norm), residual)
        return residual

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += attention(x)"""
        topk_indices = None
        if self.q_latent:
            q_latent, kv = self.q_latent.project(rec, x, self.kv)
            topk_indices = self.indexer.select(rec, x, q_latent) if self.indexer else None
            (q,) = rec.project(q_latent, self.q)
        else:
            q, kv = rec.project(x, self.q, self.kv)
        rec.add(ops.RopeAndCacheLatent(kv, self.kv_norm, self.rope, self.cache, q))
        absorbed = Buffer("absorbed", q.axis.widened(self.kv_norm.scale.elements), x.rows, operand=True)
        attended = Buffer("attended", self.o.inputs, x.rows, operand=True)
        attention = ops.PagedLatentAttention(
            q, self.cache, self.kv_b, self.scale, topk_indices, absorbed, attended, self.run, self.tail
        )
        rec.add(attention)
        rec.linear_add(out, attended, self.o)

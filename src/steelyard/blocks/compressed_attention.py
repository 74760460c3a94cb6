"""Attention to a sliding window of tokens, and to a past in which each run of tokens is pooled into one entry."""

from dataclasses import dataclass

from steelyard.blocks.latent_attention import QueryLatent
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight


@dataclass(frozen=True)
class Compressor:
    """Pools each run of tokens into one entry of its cache."""

    kv: Linear
    gate: Linear
    position_bias: Weight
    norm: RmsNorm
    pending: FixedState
    overlap: FixedState | None
    cache: PagedCache

    def store(self, rec: Recorder, x: Buffer, rope: Rope) -> PagedCache:
        kv, gate = rec.project(x, self.kv, self.gate)
        rec.add(ops.Compress(kv, gate, self.position_bias, self.norm, rope, self.pending, self.overlap, self.cache))
        return self.cache


@dataclass(frozen=True)
class CompressedIndexer:
    """The indexer of compressed sparse attention. It pools the same runs into small keys, and scores those."""

    q: Linear
    keys: Compressor
    head_weights: Linear
    top_k: Axis

    def select(self, rec: Recorder, x: Buffer, q_latent: Buffer, rope: Rope) -> Buffer:
        keys = self.keys.store(rec, x, rope)
        (q,) = rec.project(q_latent, self.q)
        rec.add(ops.RopeIndexQueries(rope, q))
        (head_weights,) = rec.project(x, self.head_weights)
        topk_indices = Buffer("topk_indices", self.top_k, x.rows)
        rec.add(ops.IndexerTopK(q, head_weights, keys, topk_indices))
        return topk_indices


@dataclass(frozen=True)
class CompressedAttention:
    norm: RmsNorm
    q_latent: QueryLatent
    q: Linear
    kv: Linear
    kv_norm: RmsNorm
    sinks: Weight
    o_groups: Linear
    o: Linear
    rope: Rope
    window: PagedCache
    compressor: Compressor | None
    indexer: CompressedIndexer | None

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += attention(x)"""
        q_latent, kv = self.q_latent.project(rec, x, self.kv)
        compressed = self.compressor.store(rec, x, self.rope) if self.compressor else None
        topk = self.indexer.select(rec, x, q_latent, self.rope) if self.indexer else None
        (q,) = rec.project(q_latent, self.q)
        rec.add(ops.RopeAndCacheWindow(kv, self.kv_norm, self.rope, self.window, q))
        attended = Buffer("attended", q.axis, x.rows, operand=True)
        scale = q.axis.width**-0.5
        rec.add(ops.PagedCompressedAttention(q, self.window, compressed, topk, self.sinks, self.rope, scale, attended))
        grouped = Buffer("grouped", self.o.inputs, x.rows, operand=True)
        rec.add(ops.ProjectGroups(attended, self.o_groups, grouped))
        rec.linear_add(out, grouped, self.o)

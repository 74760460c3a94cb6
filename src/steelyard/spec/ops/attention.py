"""RoPE, the KV cache and grouped-query attention."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import RmsNorm, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class RopeAndCache(Op):
    """q = rope(q_norm(q)) in place; rope(k_norm(k)) and v enter the cache. Norms apply to each head."""

    shifts: Buffer | None = field(default=None, kw_only=True)  # added to a row's position, for each of RoPE's pairs
    q: Buffer
    k: Buffer
    v: Buffer
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None
    rope: Rope
    cache: PagedCache
    v_norm_eps: float | None = None  # it has no learnt scale
    late_norm_eps: float | None = None  # of a norm on q and k after RoPE, with no learnt scale either


@dataclass(frozen=True, eq=False)
class RopeQueries(Op):
    """q = rope(q_norm(q)) in place, for a layer that reads another layer's cache."""

    offset: int = field(default=0, kw_only=True)  # added to each row's position
    q_norm: RmsNorm | None
    rope: Rope | None
    q: Buffer

    @property
    def head_size(self) -> int:
        return self.q.axis.width


@dataclass(frozen=True)
class QueryScale:
    """Llama 4's factor on a query, which keeps attention sharp: 1 + beta * ln(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class ScaleQueries(Op):
    """q *= scale(position)"""

    scale: QueryScale
    q: Buffer


@dataclass(frozen=True, eq=False)
class CacheStore(Op):
    """Write keys and values to the cache without RoPE. `entries` has a buffer for each of its planes."""

    cache: PagedCache
    entries: tuple[Buffer, ...]


@dataclass(frozen=True)
class RowScores:
    """Scores that each row brings for each of its heads. They exclude a soft cap, other sinks and `whole_span`."""

    distance_bias: Buffer  # added to the score of a token that lies so far back; further ones get nothing
    sinks: Buffer

    @property
    def extent(self) -> int:
        return self.distance_bias.axis.width


@dataclass(frozen=True, eq=False)
class PagedAttention(Op):
    """out = softmax(scale * q @ K.T) @ V, over the row's own sequence up to its own position, within the window.

    Scores pass through `soft_cap` as in `SoftCap`. A head's sink is one more score, whose value is zero.
    """

    q: Buffer
    cache: PagedCache
    scale: float
    row_scores: RowScores | None = field(default=None, kw_only=True)
    ahead: Buffer | None = field(default=None, kw_only=True)  # how many later rows of its span each row sees too
    out: Buffer
    soft_cap: float | None = None
    sinks: Weight | None = None
    whole_span: bool = False  # each row sees as far as its span's last, and back as far as its own window
    chunked: bool = False  # the window does not slide: a row sees back to the last multiple of its length

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        if self.chunked and self.cache.window:
            load = replace(load, depth=load.depth % self.cache.window)
        work.read += load.touched(self.cache.window) * self.cache.entry_bytes(program.cache_format)
        pairs = load.rows * load.seen(self.cache.window)
        work.operations[program.cache_format] += 2 * pairs * (self.q.width + self.out.width)

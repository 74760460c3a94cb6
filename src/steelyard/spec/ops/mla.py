"""The ops of multi-head latent attention (MLA, arXiv 2405.04434), and of the indexer that makes it sparse."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import LayerNorm, Linear, RmsNorm, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class RopeAndCacheLatent(Op):
    """Cache norm(latent) and rope(key) as one entry, where kv is a latent and then a key that all heads share.

    RoPE also turns the last channels of each head of q, in place. Without RoPE there is no shared key.
    """

    kv: Buffer
    norm: RmsNorm
    rope: Rope | None
    cache: PagedCache
    q: Buffer


@dataclass(frozen=True, eq=False)
class PagedLatentAttention(Op):
    """out = softmax(scale * q @ K.T) @ V, where `kv_b` makes each head's key and value from a cached latent.

    A head's key ends with the entry's shared RoPE key. With `topk_indices`, a row sees only the runs that they number.
    A run is `run` consecutive tokens, starting at a multiple of that, and only finished ones are numbered.

    The product can be taken in either order. Expanded, every entry goes through `kv_b`. Absorbed, every query and
    result does, and heads attend to the entries as they are.
    """

    q: Buffer
    cache: PagedCache
    kv_b: tuple[Linear, ...]  # [head and (key, value), latent]; or [head, latent, key] and [head, value, latent]
    scale: float
    topk_indices: Buffer | None
    absorbed: Buffer  # scratch: a latent for each head
    out: Buffer
    run: int = 1
    tail: bool = False  # a row also sees the tokens of its own run, if it does not finish that

    @property
    def most_entries(self) -> int | None:
        """The most entries that a row sees, where an indexer chooses them."""
        return self.topk_indices.width * self.run + self.tail * (self.run - 1) if self.topk_indices else None

    @property
    def key_size(self) -> int:
        """The channels of a head's key that `kv_b` makes. The shared RoPE key follows them."""
        return self.q.axis.width - (self.cache.head_size - self.absorbed.axis.width)

    @property
    def value_size(self) -> int:
        return self.out.axis.width

    @property
    def products(self) -> dict[Buffer, tuple[Weight, ...]]:
        """Nothing, since `kv_b` multiplies cached latents and no buffer."""
        return {}

    def count(self, work: Work, program: "Program", load: Load) -> None:
        """Count whichever order is cheaper: absorbed in decode, and expanded in a long prefill."""
        entries = load.touched(self.most_entries)
        pairs = load.rows * load.seen(self.most_entries)
        work.read += sum(map(program.weight_bytes, self.matrices))
        work.read += entries * self.cache.entry_bytes(program.cache_format)

        # Each order as (vectors that go through `kv_b`, channels that a pair of query and entry multiplies).
        expanded = (entries, self.q.width + self.out.width)
        absorbed = (load.rows, self.q.axis.parts * self.cache.heads.width + self.absorbed.width)
        # Where a format has arithmetic of its own, devices do it at twice the rate of the cache's.
        price = sum(matrix.elements / (2 if program.formats[matrix].arithmetic else 1) for matrix in self.matrices)
        vectors, channels = min(expanded, absorbed, key=lambda order: order[0] * price + pairs * order[1])
        work.operations[program.cache_format] += 2 * pairs * channels
        for matrix in self.matrices:
            work.operations[program.formats[matrix]] += 2 * vectors * matrix.elements


@dataclass(frozen=True, eq=False)
class RopeAndCacheIndexKey(Op):
    """Cache the indexer's key rope(norm(k)), and set q = rope(q). RoPE turns the first channels of a head."""

    k: Buffer
    norm: LayerNorm | None
    rope: Rope
    cache: PagedCache
    q: Buffer


@dataclass(frozen=True, eq=False)
class IndexerTopK(Op):
    """topk_indices = a row's best cached entries, by the sum over heads of head_weight * relu(q @ key).

    Indices are int32, in rising order, and count a sequence's entries from 0. Among equal scores the earlier entry is
    the better. A row that sees too few entries takes them all, and -1 fills the rest.
    """

    q: Buffer
    head_weights: Buffer
    cache: PagedCache
    topk_indices: Buffer

    @property
    def heads(self) -> int:
        return self.head_weights.width

    def count(self, work: Work, program: "Program", load: Load) -> None:
        count_scoring(work, program, load, self.q, self.cache, self.topk_indices.width)


def count_scoring(work: Work, program: "Program", load: Load, q: Buffer, keys: PagedCache, chosen: int) -> None:
    """An indexer's cost. A row scores every key, unless it sees so few that they are all `chosen`."""
    ratio = keys.ratio
    first_scoring_position = (chosen + 1) * ratio - 1
    idle = min(max(int(first_scoring_position - load.depth), 0), load.tokens)
    scoring = Load(load.sequences, load.tokens - idle, load.depth + idle)
    entries = load.touched(ratio=ratio) if scoring.tokens else load.rows / ratio
    work.read += entries * keys.entry_bytes(program.cache_format)
    if scoring.tokens:
        work.operations[keys.held_in(program.cache_format)] += 2 * scoring.rows * scoring.seen(ratio=ratio) * q.width

"""The ops of attention over a sliding window and a compressed past, as in DeepSeek-V4.

One cached vector is both the key and the value of every head. RoPE turns the last channels of a head. A run is as
many consecutive tokens as the compressed cache's `ratio`, starting at a multiple of it, and is pooled into one entry.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Linear, RmsNorm, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class RopeAndCacheWindow(Op):
    """Cache rope(norm(kv)) in the window, and set each head of q = rope(q / rms(q)), with the norm's eps."""

    kv: Buffer
    norm: RmsNorm
    rope: Rope
    window: PagedCache
    q: Buffer


@dataclass(frozen=True, eq=False)
class RopeIndexQueries(Op):
    """q = rope(q) in place, on the last channels of each head."""

    rope: Rope
    q: Buffer


@dataclass(frozen=True, eq=False)
class Compress(Op):
    """Cache rope(norm(sum(softmax(gate + position_bias) * kv))) for each run of tokens that a row finishes.

    The softmax and the sum are over the run, channel by channel. RoPE takes the position of the run's first token.

    With `overlap`, kv and gate are two entries wide. A run then pools its own second halves together with the first
    halves of the run before, if there is one.
    """

    kv: Buffer
    gate: Buffer
    position_bias: Weight
    norm: RmsNorm | None
    rope: Rope | None
    pending: FixedState  # the unfinished run, as [kv or biased gate, token, channel]
    overlap: FixedState | None  # the first halves of the last finished run, likewise
    cache: PagedCache

    def count(self, work: Work, program: "Program", load: Load) -> None:
        """Each token of the state is written and read once a run, not once a step."""
        whole_run = Work()
        super().count(whole_run, program, load)
        work.read += whole_run.read * min(1, load.tokens / self.cache.ratio)


@dataclass(frozen=True, eq=False)
class PagedCompressedAttention(Op):
    """out = rope(softmax(scale * q @ E.T) @ E), where RoPE turns backwards by the row's position.

    E is the window and then the compressed entries, up to one that the row itself finishes. With `topk_indices`, a
    row sees only those compressed entries. A head's sink is one more score in the softmax, with no value.
    """

    q: Buffer
    window: PagedCache
    compressed: PagedCache | None
    topk_indices: Buffer | None
    sinks: Weight
    rope: Rope
    scale: float
    out: Buffer

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        sources = [(self.window, self.window.window)]
        if self.compressed:
            sources.append((self.compressed, self.topk_indices.width if self.topk_indices else None))
        for cache, most in sources:
            work.read += load.touched(most, cache.ratio) * cache.entry_bytes(program.cache_format)
            work.operations[program.cache_format] += 4 * load.rows * load.seen(most, cache.ratio) * self.q.width


@dataclass(frozen=True, eq=False)
class ProjectGroups(Op):
    """A block-diagonal matmul: each group of the matrix's rows multiplies its own group of x's channels."""

    x: Buffer
    linear: Linear
    out: Buffer

    @property
    def group_outputs(self) -> int:
        return self.linear.outputs.width

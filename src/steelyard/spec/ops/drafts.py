"""The ops that only drafts have: DFlash 2's convolution and selector, and the clusters of Gemma 4's assistants."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.weights import Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True, eq=False)
class ConvolveBlock(Op):
    """out[t] = the sum over lags of (taps[side, lag] + token_taps[t, side, lag]) * x[t - lag], within t's span.

    There are two sides. `taps` has a value for each channel, and `token_taps` one for each of some equal runs of them.
    """

    x: Buffer
    taps: Weight
    token_taps: Buffer
    side: int
    add: bool  # to what `out` holds
    out: Buffer

    @property
    def kernel_size(self) -> int:
        return self.taps.shape[1]

    @property
    def groups(self) -> int:
        return self.token_taps.width // (2 * self.kernel_size)


@dataclass(frozen=True, eq=False)
class SelectPath(Op):
    """Each output keeps its `top_k` logits, to which it adds successors[token] @ (predecessors[before] * hidden).

    Its other logits become `UNLISTED_LOGIT`. A span's outputs are its last rows, and never its first. For the first of
    them, `before` is the token of the row before. For the others it is what the output before would sample from its new
    logits, with its temperature and noise but no filter.
    """

    hidden: Buffer
    predecessors: Weight
    successors: Weight
    top_k: int
    logits: Buffer

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.read += load.rows * (1 + self.top_k) * program.row_bytes(self.successors)


@dataclass(frozen=True, eq=False)
class MaskClusters(Op):
    """The logits of a cluster's tokens become `UNLISTED_LOGIT` if `top_k` others have higher scores.

    `tokens` lists those of each cluster in turn, in int64. An entry that is no token is passed over.
    """

    scores: Buffer
    tokens: Weight
    top_k: int
    logits: Buffer

"""The ops of manifold-constrained hyper-connections (mHC), where the residual is several streams side by side.

Each token has its own weights for the n streams. They come from logits of up to three kinds, in this order: n `pre`
logits to read the streams, n `post` logits to write a block's result to them, and n x n `comb` logits to mix them.
"""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.weights import Linear, Weight


@dataclass(frozen=True)
class Mixer:
    """logits = scale * linear(streams / rms(streams)) + base, where the RMS is over all of a row's streams."""

    linear: Linear
    base: Weight
    scale: Weight  # one number for each kind of logit
    norm_eps: float
    eps: float  # keeps weights and their sums above zero


@dataclass(frozen=True, eq=False)
class ExpandStreams(Op):
    """Every stream = x"""

    x: Buffer
    streams: Buffer


@dataclass(frozen=True, eq=False)
class AverageStreams(Op):
    """out = the mean of the streams"""

    streams: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class ReadStreams(Op):
    """logits = mixer(streams), and out = the sum over streams of (sigmoid(pre) + eps) * stream."""

    streams: Buffer
    mixer: Mixer
    logits: Buffer
    out: Buffer

    @property
    def stream_count(self) -> int:
        return self.streams.axis.parts


@dataclass(frozen=True, eq=False)
class WriteStreams(Op):
    """streams = sinkhorn(softmax(comb) + eps).T @ streams + 2 * sigmoid(post) * update, in place.

    The softmax normalizes the rows, and counts as the first half of Sinkhorn's first iteration. Then columns and rows
    are divided by (their sum + eps) in turn, ending with the columns.
    """

    update: Buffer
    logits: Buffer
    sinkhorn_iters: int
    eps: float
    streams: Buffer

    @property
    def stream_count(self) -> int:
        return self.streams.axis.parts

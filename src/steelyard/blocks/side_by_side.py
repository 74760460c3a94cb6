"""Attention and an MLP that read one norm of the residual, where most layers run one after the other."""

from dataclasses import dataclass

from steelyard.blocks.attention import Attention
from steelyard.blocks.mlp import FeedForward
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Norm


@dataclass(frozen=True)
class SideBySide:
    """A parallel layer: residual += attention(x) + feed_forward(x), with x = norm(residual). Ranks all-reduce once."""

    norm: Norm
    attention: Attention  # without a norm of its own
    feed_forward: FeedForward

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        x = rec.normalize(residual, self.norm)
        self.attention.mix(rec, x, residual)
        activated = self.feed_forward.activate(rec, x)
        rec.linear_add(residual, activated, self.feed_forward.down)
        return residual

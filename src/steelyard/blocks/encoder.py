"""The blocks of an encoder such as BERT: every row sees its whole text, and each norm follows its block."""

from dataclasses import dataclass

from steelyard.blocks.mlp import FeedForward
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import LayerNorm, Linear, Weight


@dataclass(frozen=True)
class LearntPositions:
    """residual = norm(residual + positions[position] + token_types[type]). `padding` is as in `AddPositions`."""

    positions: Weight
    token_types: Weight
    padding: int | None
    norm: LayerNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.add(ops.AddPositions(self.positions, self.token_types, self.padding, residual))
        rec.add(ops.LayerNormalize(residual, self.norm, residual))
        return residual


@dataclass(frozen=True)
class EncoderAttention:
    """residual = norm(residual + o(attention(residual))), in both directions.

    A text passes through in one step, so nothing reads its keys and values again, and all layers share one cache.
    """

    qkv: tuple[Linear, ...]
    o: Linear
    cache: PagedCache
    norm: LayerNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        q = rec.rope_and_cache(rec.project(rec.as_operand(residual), *self.qkv), None, self.cache)
        attended = rec.paged_attention(q, self.cache, self.cache.head_size**-0.5, whole_span=True)
        rec.linear_add(residual, attended, self.o)
        rec.add(ops.LayerNormalize(residual, self.norm, residual))
        return residual


@dataclass(frozen=True)
class EncoderMlp:
    """residual = norm(residual + feed_forward(residual))"""

    feed_forward: FeedForward
    norm: LayerNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        activated = self.feed_forward.activate(rec, rec.as_operand(residual))
        rec.linear_add(residual, activated, self.feed_forward.down)
        rec.add(ops.LayerNormalize(residual, self.norm, residual))
        return residual

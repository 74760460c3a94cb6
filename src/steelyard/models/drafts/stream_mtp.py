"""A prediction layer over several residual streams, as in DeepSeek-V4 and Qwen3.8-Flash-Next.

Its hidden state is all the streams, before they are merged for the head. Each stream starts as one projection of the
token's embedding, plus another of the same stream of the position before. Otherwise it is as in `mtp.py`.
"""

from dataclasses import dataclass, replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.drafts.next_token import (
    EMBEDDED,
    NextTokenDraft,
    both_axis,
    context_pass,
    side_by_side,
    target_pass,
)
from steelyard.models.parts.dense import Parts
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import DRAFT, Pass, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm

_STREAMS = "streams"  # an output of the target's pass


def projections(parts: Parts, layer: str, from_embedding: str, from_stream: str) -> tuple[Linear, ...]:
    """The two matrices of those names, which a GGUF has side by side in one."""
    if parts.config.from_gguf:
        return (Linear.named(f"{layer}.eh_proj", parts.hidden, both_axis(parts.hidden)),)
    return tuple(Linear.named(name, parts.hidden, parts.hidden) for name in (from_embedding, from_stream))


@dataclass(frozen=True)
class StreamPredictionLayer(NextTokenDraft):
    """Its `hidden_norm` takes each stream by itself, or all as one row, as the size of its scale says."""

    streams: Axis
    projections: tuple[Linear, ...]
    blocks: tuple[Block, ...]  # the first is attention, and no other has a cache
    merge: Block
    norm: RmsNorm | None

    def decoder(self, target: Decoder) -> Decoder:
        """The layer between the target's embedding and head."""
        return replace(target, layers=((self,),)).with_lm_head(norm=self.norm)

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        """The drafting pass, whose spans have one row each. It is given their embeddings."""
        streams = self._fused(rec, residual)
        for block in self.blocks:
            streams = block.forward(rec, streams)
        merged = self.merge.forward(rec, streams)  # which may be the one to add the last block's result to them
        rec.add(ops.KeepRecent(self.recent, streams))
        return merged

    def record(self, target: Decoder, rec: Recorder) -> Trace:
        *earlier, (*last, merge) = target.layers
        model = target_pass(replace(target, layers=(*earlier, (*last, _KeepStreams(), merge))), rec)
        embedded = model.outputs[EMBEDDED]
        states = rec.kept[_STREAMS]
        model = replace(model, outputs={**model.outputs, _STREAMS: states})
        context = Recorder()
        fused = self._fused(context, embedded, states)
        context.add(ops.KeepRecent(self.recent, states))
        self.blocks[0].forward(context, fused)
        return Trace((model, context_pass(context, embedded, states), Pass(DRAFT, self.decoder(target).trace.ops)))

    def _fused(self, rec: Recorder, embedded: Buffer, states: Buffer | None = None) -> Buffer:
        previous = self.recall(rec, Buffer("streams", self.streams, Rows.STEP), states)
        spans_streams = self.hidden_norm.scale.elements == self.streams.size
        if spans_streams:
            rec.normalize_in_place(previous, self.hidden_norm)
        rec.normalize_in_place(embedded, self.embedding_norm)
        fused = Buffer("fused streams", self.streams, Rows.STEP)
        for piece, stream in enumerate(rec.split(previous, *[embedded.axis] * self.streams.parts)):
            if not spans_streams:
                rec.normalize_in_place(stream, self.hidden_norm)
            rec.add(ops.Capture(self._projected(rec, embedded, stream), piece, fused))
        return fused

    def _projected(self, rec: Recorder, embedded: Buffer, stream: Buffer) -> Buffer:
        if len(self.projections) == 1:
            return rec.project(side_by_side(rec, embedded, stream), *self.projections)[0]
        from_embedding, from_stream = self.projections
        (projected,) = rec.project(rec.as_operand(embedded), from_embedding)
        rec.linear_add(projected, rec.as_operand(stream), from_stream)
        return projected


@dataclass(frozen=True)
class _KeepStreams:
    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.kept[_STREAMS] = residual
        return residual

"""A whole model: an embedding, layers of blocks, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from steelyard.blocks.heads import Head, LmHead
from steelyard.blocks.pooling import EmbeddingHead, ScoreHead
from steelyard.errors import Refused
from steelyard.spec.ops import Buffer, Capture, Rows
from steelyard.spec.program import Task, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Weight

Spelling = tuple[tuple[str, str], ...]  # regular expressions with their replacements, applied in order


class Block(Protocol):
    """A frozen dataclass. `forward` returns the residual, and takes every size from its axes, which ranks shrink."""

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer: ...


@dataclass(frozen=True)
class Decoder:
    """The description of a model, from which its checkpoint's check, its plan and its program all derive."""

    embedding: Weight
    layers: tuple[tuple[Block, ...], ...]
    head: Head
    context: int  # the longest that the model was made for
    ignored: tuple[str, ...] = ()  # regular expressions found in the names of tensors that are never loaded
    spellings: tuple[Spelling, ...] = ()  # other ways in which checkpoints name the same weights
    embedding_scale: float = 1.0
    plain_residual: bool = True  # what a layer returns is the whole of its result

    def forward(self, rec: Recorder, taps: Sequence[int] = ()) -> Trace:
        """Record the model's pass. The results of the layers in `taps`, side by side, are its output `taps`."""
        residual = rec.embed(self.embedding, self.embedding_scale)
        tapped = Buffer("hidden states", self.tapped_axis(taps), Rows.STEP, operand=True)
        for index, layer in enumerate(self.layers):
            rec.start_layer()
            for block in layer:
                residual = block.forward(rec, residual)
            if index in taps and (residual.width != self.embedding.shape[1] or not self.plain_residual):
                raise Refused("a draft cannot read the hidden states of a model with several residual streams")
            for piece, tap in enumerate(taps):
                if tap == index:
                    rec.add(Capture(residual, piece, tapped))
        outputs = self.head.forward(rec, residual, self.embedding)
        if taps:
            outputs["taps"] = tapped
        return rec.finish(**outputs)

    def tapped_axis(self, taps: Sequence[int]) -> Axis:
        return Axis("hidden states", len(taps), self.embedding.shape[1])

    @cached_property
    def trace(self) -> Trace:
        return self.forward(Recorder())

    @property
    def task(self) -> Task:
        """What the model is for, which its head decides."""
        if isinstance(self.head, EmbeddingHead):
            return "embed"
        return "rerank" if isinstance(self.head, ScoreHead) else "generate"

    @property
    def tied(self) -> bool:
        """Whether the head shares the embedding's table."""
        return isinstance(self.head, LmHead) and self.head.tied

    @property
    def lm_head(self) -> LmHead:
        """The head of a decoder that is known to give logits."""
        assert isinstance(self.head, LmHead)
        return self.head

    def with_lm_head(self, **changes: Any) -> "Decoder":
        return replace(self, head=replace(self.lm_head, **changes))

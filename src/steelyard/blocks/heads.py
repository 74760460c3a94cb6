"""Heads: the block that ends a decoder, and declares what its pass gives out."""

from dataclasses import dataclass
from typing import Protocol

from steelyard.spec.ops import Buffer, Elementwise, SoftCap
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, Norm, RmsNorm, Weight


class Head(Protocol):
    """A frozen dataclass. `forward` returns the outputs of the pass by name. It may share the embedding's table."""

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]: ...


@dataclass(frozen=True)
class LmHead:
    """The language-model head: logits for a step's output rows, and a token sampled from each.

    The residual is an output too, so that a later step without spans can run the head over other rows of it.
    """

    norm: Norm | None
    table: Weight
    tied: bool = False  # the embedding's table stands in for `table`
    soft_cap: float | None = None
    logit_scale: float = 1.0
    padding: int = 0  # rows at the table's end that stand for no token

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]:
        x = rec.output_rows(residual, self.norm)
        (shard,) = rec.project(x, Linear(embedding if self.tied else self.table))
        logits = rec.gathered(shard)
        if self.padding:
            tokens = Axis.replicated("vocabulary", logits.width - self.padding)
            logits, _ = rec.split(logits, tokens, Axis.replicated("padding", self.padding))
        if self.logit_scale != 1:
            rec.add(Elementwise(scale=self.logit_scale, x=logits, out=logits))
        if self.soft_cap:
            rec.add(SoftCap(self.soft_cap, logits))
        self.adjust(rec, x, logits)
        rec.sample(logits)
        return {"logits": logits, "residual": residual}

    def adjust(self, rec: Recorder, x: Buffer, logits: Buffer) -> None:
        """A draft's head may change the logits of x here, before they are sampled."""


@dataclass(frozen=True)
class HiddenStates:
    """A head that samples nothing. It gives out the last layer's result for every row, after `norm` if there is one."""

    norm: RmsNorm | None = None

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]:
        rec.complete(residual)
        return {"hidden_states": rec.normalize(residual, self.norm) if self.norm else residual}

"""The heads of models for retrieval. Each gives one row for a whole text, as the pass's output `POOLED`."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import POOLED
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Linear, Norm, Weight


def _pool(rec: Recorder, x: Buffer, pooling: str) -> Buffer:
    out = Buffer("pooled", x.axis, Rows.OUTPUT)
    rec.add(ops.PoolRows(x, pooling, out))
    return out


@dataclass(frozen=True)
class EmbeddingHead:
    """A text's vector: its last hidden states, after `norm` if there is one, pooled as in `PoolRows`."""

    pooling: str
    norm: Norm | None = None

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]:
        x = rec.normalize(residual, self.norm) if self.norm else residual
        return {POOLED: _pool(rec, x, self.pooling)}


@dataclass(frozen=True)
class ScoreHead:
    """A cross-encoder's score for a pair of texts: classifier(tanh(dense(the first row)))."""

    dense: Linear
    classifier: Linear

    def forward(self, rec: Recorder, residual: Buffer, embedding: Weight) -> dict[str, Buffer]:
        first = _pool(rec, residual, "cls")
        (x,) = rec.project(rec.as_operand(first), self.dense)
        rec.add(ops.SoftCap(1.0, x))  # which is tanh
        (score,) = rec.project(rec.as_operand(x), self.classifier)
        return {POOLED: score}

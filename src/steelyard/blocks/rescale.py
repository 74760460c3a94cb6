"""Blocks that scale the whole residual."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import LayerNorm, Weight


@dataclass(frozen=True)
class Rescale:
    """residual *= factor"""

    factor: Weight

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.add(ops.Elementwise(factor=self.factor, x=residual, out=residual))
        return residual


@dataclass(frozen=True)
class UnitRms:
    """residual /= sqrt(mean(residual²) + eps)"""

    eps: float

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.add(ops.LayerNormalize(residual, LayerNorm(None, None, self.eps, centered=False), residual))
        return residual

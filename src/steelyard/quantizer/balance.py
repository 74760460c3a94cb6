"""Scaling a matrix's input channels before the rotation, and undoing it in the weights that make them.

A rotation spreads each channel's rounding error over its neighbours, so one loud channel would pay for all.
"""

from dataclasses import dataclass

import numpy as np

from steelyard.backends.reference.functions import Floats
from steelyard.spec import ops
from steelyard.spec.expert_ops import ApplyExperts
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Trace
from steelyard.spec.weights import Linear, Weight

_FURTHEST = 16  # factor either way, which keeps 16-bit activations in range
EXPONENTS = (0.25, 0.25)


@dataclass(frozen=True)
class Maker:
    """Weights whose last outputs, each plus `offset`, are factors of a buffer's channels."""

    weights: tuple[Weight, ...]
    offset: float = 0.0


def maker_of(buffer: Buffer, layer: Trace) -> Maker | None:
    users = [op for op in layer.ops if buffer in op.buffers]
    if any(buffer not in op.products for op in users[1:]):
        return None
    match users[0]:
        case ops.Normalise(norm=norm):
            return Maker((norm.scale,), norm.offset)
        case ops.Gate(up=up, limit=None) | ApplyExperts(inner=(*_, up), limit=None):
            return _linear(up)
        case ops.Activate(x=x) if x.width == 2 * buffer.width:
            return _linear(next(op for op in layer.ops if isinstance(op, ops.Project) and op.outs == (x,)).linears[0])
    return None


def _linear(linear: Linear) -> Maker:
    return Maker((linear.matrix, linear.bias) if linear.bias else (linear.matrix,))


def channel_scales(moment: Floats, column_power: Floats) -> Floats:
    """What the columns are multiplied by. It splits the difference between even inputs and even weights."""
    inputs, weights = (np.log(each + 1e-3 * np.median(each) + 1e-30) for each in (moment.diagonal(), column_power))
    logs = EXPONENTS[0] * inputs - EXPONENTS[1] * weights
    return np.exp(logs - np.median(logs)).clip(1 / _FURTHEST, _FURTHEST)

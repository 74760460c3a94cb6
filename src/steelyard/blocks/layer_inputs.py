"""Per-layer inputs: each token has a narrow embedding for every layer, which that layer gates and adds."""

from dataclasses import dataclass, replace

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Linear, RmsNorm, Weight

_KEPT = "layer inputs"


@dataclass(frozen=True)
class LayerInputs:
    """The inputs of all the layers: (table[token] + norm(projection(x) / sqrt(x's width))) / sqrt(2).

    This block comes first, while the residual x is still the token's embedding. The norm applies to each layer's part.
    """

    table: Weight
    projection: Linear
    norm: RmsNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        inputs = Buffer(_KEPT, self.table.axes[1], residual.rows)
        rec.kept[_KEPT] = inputs
        rec.add(ops.Embed(self.table, inputs, scale=inputs.axis.width**0.5))
        (projected,) = rec.project(rec.as_operand(residual), self.projection)
        # To divide a norm's input by sqrt(n) is to multiply its eps by n.
        norm = replace(self.norm, eps=self.norm.eps * residual.width)
        rec.add(ops.NormalizeAdd(projected, norm, inputs, groups=inputs.axis.parts))
        rec.add(ops.Elementwise(scale=2**-0.5, x=inputs, out=inputs))
        return residual


@dataclass(frozen=True)
class AddLayerInput:
    """residual += post_norm(projection(activation(gate(residual)) * this layer's input))"""

    layer: int
    gate: Linear
    activation: str
    projection: Linear
    post_norm: RmsNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        (gate,) = rec.project(rec.as_operand(residual), self.gate)
        gated = Buffer("gated", gate.axis, gate.rows, operand=True)
        rec.add(ops.Elementwise(activation=self.activation, x=gate, other=rec.kept[_KEPT], piece=self.layer, out=gated))
        rec.linear_add(residual, gated, self.projection, self.post_norm)
        return residual

"""Routed experts that work in a space narrower than the residual."""

from dataclasses import dataclass

from steelyard.blocks.experts import Experts
from steelyard.blocks.mlp import FeedForward
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Linear


@dataclass(frozen=True)
class LatentExperts:
    """A latent MoE block: residual += widen(experts(narrow(x))) + shared(x). The router reads x at its whole width."""

    narrow: Linear
    experts: Experts  # without a shared one
    widen: Linear
    shared: FeedForward

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        x = rec.normalize(residual, self.experts.norm)
        (latent,) = rec.project(x, self.narrow)
        mixed = rec.zeros("mixed", latent)
        self.experts.mix(rec, rec.as_operand(latent), mixed, route_by=x)
        rec.linear_add(residual, rec.as_operand(mixed), self.widen)
        activated = self.shared.activate(rec, x)
        rec.linear_add(residual, activated, self.shared.down)
        return residual

"""A mixture of experts, with or without a shared one that every token takes."""

from dataclasses import dataclass

from steelyard.blocks.mlp import FeedForward, Mlp
from steelyard.spec import ops
from steelyard.spec.expert_ops import ApplyExperts, Route, Router
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm


@dataclass(frozen=True)
class Experts:
    norm: RmsNorm
    router: Router
    routed: FeedForward  # its matrices have the experts as a first axis
    shared: FeedForward | None = None
    shared_gate: Linear | None = None

    def forward(self, op: Recorder, residual: Buffer) -> Buffer:
        self.mix(op, op.normalise(residual, self.norm), residual)
        return residual

    def mix(self, op: Recorder, x: Buffer, out: Buffer, route_by: Buffer | None = None) -> None:
        """out += experts(x)"""
        top_k, routed = self.router.top_k, self.routed
        routes = Buffer("routes", Axis("chosen", top_k, 2), x.rows)
        scores = Buffer("scores", self.router.linear.outputs, x.rows)
        op.add(Route(route_by or x, self.router, scores, routes))
        # At worst, every row of every replica chooses only experts of this rank.
        most = op.sharing_experts * min(top_k, routed.down.matrix.shape[0])
        activated = Buffer("activated", Axis("routed", most, routed.down.inputs.size), x.rows, operand=True)
        matrices, variants = (routed.inner, routed.down), (routed.limit, op.sharing_experts)
        op.add(ApplyExperts(x, routes, *matrices, routed.activation, top_k, activated, out, *variants))
        if self.shared:
            activated = self.shared.activate(op, x)
            if self.shared_gate:
                op.add(ops.Weigh(op.project(x, self.shared_gate)[0], "sigmoid", activated))
            op.accumulate(out, activated, self.shared.down)


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """residual += post_norm(mlp(residual) + experts(residual)), where each branch has a norm before and after it."""

    mlp: Mlp
    experts: Experts
    router_norm: RmsNorm
    experts_post_norm: RmsNorm
    post_norm: RmsNorm

    def forward(self, op: Recorder, residual: Buffer) -> Buffer:
        both, routed = op.zeros("branches", residual), op.zeros("routed", residual)
        self.mlp.add(op, residual, both)
        x, route_by = op.normalise(residual, self.experts.norm), op.normalise(residual, self.router_norm)
        self.experts.mix(op, x, routed, route_by)
        op.add(ops.AddNormed(routed, self.experts_post_norm, both))
        op.add(ops.AddNormed(both, self.post_norm, residual))
        return residual

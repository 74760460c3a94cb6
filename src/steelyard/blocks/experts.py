"""A mixture of experts, with or without a shared one that every token takes."""

from dataclasses import dataclass

from steelyard.blocks.mlp import FeedForward, Mlp
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, FusedMoe, Route, Router
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm


@dataclass(frozen=True)
class Experts:
    """A pre-norm MoE block: residual += routed(x) + sigmoid(shared_gate(x)) * shared(x), with x = norm(residual)."""

    norm: RmsNorm
    router: Router
    routed: FeedForward  # its matrices have the experts as a first axis
    shared: FeedForward | None = None
    shared_gate: Linear | None = None

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        self.mix(rec, rec.normalize(residual, self.norm), residual)
        return residual

    def mix(self, rec: Recorder, x: Buffer, out: Buffer, route_by: Buffer | None = None) -> None:
        """out += experts(x). The router reads `route_by` where that is given, and otherwise x."""
        top_k = self.router.top_k
        routed = self.routed
        routes = Buffer("routes", Axis("chosen", top_k, 2), x.rows)
        scores = Buffer("scores", self.router.linear.outputs, x.rows)
        rec.add(Route(route_by or x, self.router, scores, routes))
        # At worst, every row of every replica chooses only experts of this rank. A table may name one of them twice.
        local = top_k if self.router.by_token else min(top_k, routed.down.matrix.shape[0])
        most = rec.sharing_experts * local
        activated = Buffer("activated", Axis("routed", most, routed.down.inputs.size), x.rows, operand=True)
        moe = FusedMoe(
            x=x,
            routes=routes,
            inner=routed.inner,
            down=routed.down,
            activation=routed.activation,
            top_k=top_k,
            activated=activated,
            out=out,
            limit=routed.limit,
            sharing=rec.sharing_experts,
            gated=routed.gated,
            interleaved=routed.interleaved,
            weighs_input=routed.weighs_input,
            soft_caps=routed.soft_caps,
        )
        rec.add(moe)
        if self.shared:
            self._add_shared(rec, self.shared, x, out)

    def _add_shared(self, rec: Recorder, shared: FeedForward, x: Buffer, out: Buffer) -> None:
        activated = shared.activate(rec, x)
        if self.shared_gate:
            (gate,) = rec.project(x, self.shared_gate)
            rec.add(ops.MulGate(gate, "sigmoid", activated))
        rec.linear_add(out, activated, shared.down)


@dataclass(frozen=True)
class PostNormExperts:
    """residual += norm(experts(residual)): the experts' norm comes after them, and nothing comes before."""

    experts: Experts

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        mixed = rec.zeros("mixed", residual)
        self.experts.mix(rec, rec.as_operand(residual), mixed)
        rec.add(ops.NormalizeAdd(mixed, self.experts.norm, residual))
        return residual


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """residual += post_norm(mlp(residual) + experts(residual)), where each branch has a norm before and after it."""

    mlp: Mlp
    experts: Experts
    router_norm: RmsNorm
    experts_post_norm: RmsNorm
    post_norm: RmsNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        both = rec.zeros("branches", residual)
        routed = rec.zeros("routed", residual)
        self.mlp.add(rec, residual, both)
        x = rec.normalize(residual, self.experts.norm)
        route_by = rec.normalize(residual, self.router_norm)
        self.experts.mix(rec, x, routed, route_by)
        rec.add(ops.NormalizeAdd(routed, self.experts_post_norm, both))
        rec.add(ops.NormalizeAdd(both, self.post_norm, residual))
        return residual

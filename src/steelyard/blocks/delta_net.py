"""The gated delta net: linear attention whose memory is one matrix a head, however long the sequence."""

from dataclasses import dataclass

from steelyard.spec.ops import Buffer, CausalConv1d, Convolution, Decay, GatedDeltaRule, NormalizeThenGate
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Axis, Linear, RmsNorm


@dataclass(frozen=True)
class Projections:
    """Several projections of one input: a matrix for each, or one fused matrix whose result splits into `pieces`."""

    linears: tuple[Linear, ...]
    pieces: tuple[Axis, ...] = ()
    by_head: bool = False

    def apply(self, rec: Recorder, x: Buffer) -> tuple[Buffer, ...]:
        results = rec.project(x, *self.linears)
        return rec.split(results[0], *self.pieces, by_head=self.by_head) if self.pieces else results


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention: project, convolve, apply the gated delta rule, normalize and gate, and project back."""

    norm: RmsNorm
    qkv_and_gate: Projections
    beta_and_dt: Projections
    convolution: Convolution
    decay: Decay
    state: FixedState
    tiled: bool  # see GatedDeltaRule
    head_norm: RmsNorm
    out: Linear
    gate_activation: str = "silu"

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        self.mix(rec, rec.normalize(residual, self.norm), residual)
        return residual

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += delta_net(x), for an x that is already normed."""
        *qkv, gate = self.qkv_and_gate.apply(rec, x)
        beta, dt = self.beta_and_dt.apply(rec, x)
        q, k, v = (Buffer(axis.name, axis, x.rows) for axis in self.convolution.channels.pieces)
        rec.add(CausalConv1d(tuple(qkv), self.convolution, (q, k, v)))
        recalled = Buffer("recalled", v.axis, x.rows)
        rec.add(GatedDeltaRule(q, k, v, beta, dt, self.decay, self.state, self.tiled, recalled))
        gated = Buffer("gated", v.axis, x.rows, operand=True)
        rec.add(NormalizeThenGate(recalled, gate, self.head_norm, gated, self.gate_activation))
        rec.linear_add(out, gated, self.out)

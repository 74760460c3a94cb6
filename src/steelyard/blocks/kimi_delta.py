"""Kimi delta attention (KDA, arXiv 2510.26692): a gated delta net in which each channel of a key has its own decay."""

from dataclasses import dataclass

from steelyard.spec.ops import Buffer, CausalConv1d, Convolution, Decay, GatedDeltaRule, NormalizeThenGate
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Linear, RmsNorm


@dataclass(frozen=True)
class KimiDeltaAttention:
    """Linear attention as in `DeltaNet`. The decay's dt and the output's gate each come through a low rank."""

    norm: RmsNorm
    qkv: tuple[Linear, ...]
    convolutions: tuple[Convolution, ...]  # one for each of q, k and v, or one for all
    beta: Linear
    dt: tuple[Linear, Linear]  # down, up
    gate: tuple[Linear, Linear]
    decay: Decay
    state: FixedState
    head_norm: RmsNorm
    out: Linear

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += attention(x)"""
        q, k, v = self._convolve(rec, rec.project(x, *self.qkv))
        beta, dt_latent, gate_latent = rec.project(x, self.beta, self.dt[0], self.gate[0])
        (dt,) = rec.project(rec.as_operand(dt_latent), self.dt[1])
        (gate,) = rec.project(rec.as_operand(gate_latent), self.gate[1])
        recalled = Buffer("recalled", v.axis, x.rows)
        rec.add(GatedDeltaRule(q, k, v, beta, dt, self.decay, self.state, False, recalled))
        gated = Buffer("gated", v.axis, x.rows, operand=True)
        rec.add(NormalizeThenGate(recalled, gate, self.head_norm, gated, "sigmoid"))
        rec.linear_add(out, gated, self.out)

    def _convolve(self, rec: Recorder, qkv: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        outs = tuple(Buffer("convolved", each.axis, each.rows) for each in qkv)
        count = len(qkv) // len(self.convolutions)
        for index, convolution in enumerate(self.convolutions):
            own = slice(index * count, (index + 1) * count)
            rec.add(CausalConv1d(qkv[own], convolution, outs[own]))
        return outs

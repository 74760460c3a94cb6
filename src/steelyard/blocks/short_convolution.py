"""A gated convolution over the last few tokens, in place of attention."""

from dataclasses import dataclass

from steelyard.spec.ops import Buffer, CausalConv1d, Convolution, Elementwise
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Linear, RmsNorm


@dataclass(frozen=True)
class ShortConvolution:
    """residual += post_norm(out(c * convolution(b * x))), where b, c and x are projections of norm(residual)."""

    norm: RmsNorm
    fused: Linear  # to b, c and x
    convolution: Convolution
    out: Linear
    post_norm: RmsNorm | None = None

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        normed = rec.normalize(residual, self.norm)
        (projected,) = rec.project(normed, self.fused)
        b, c, x = rec.split(projected)
        rec.add(Elementwise(x=x, other=b, out=x))
        convolved = Buffer("convolved", x.axis, x.rows)
        rec.add(CausalConv1d((x,), self.convolution, (convolved,)))
        gated = Buffer("gated", x.axis, x.rows, operand=True)
        rec.add(Elementwise(x=convolved, other=c, out=gated))
        rec.linear_add(residual, gated, self.out, self.post_norm)
        return residual

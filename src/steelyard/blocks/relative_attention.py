"""Gated attention with convolved keys and values, in which each token sets its own sinks and its bias by distance."""

from dataclasses import dataclass

from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Convolved, SkipConvolution
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Linear

_AT_ONCE = 3  # projections of one input


@dataclass(frozen=True)
class ConvolvedProjection:
    """A projection to keys or values, and its convolution, to whose taps each token may add."""

    linear: Linear
    convolution: SkipConvolution
    token_taps: Linear | None

    def convolved(self, projected: dict[Linear, Buffer]) -> Convolved:
        token_taps = projected[self.token_taps] if self.token_taps else None
        return Convolved(projected[self.linear], self.convolution, token_taps)


@dataclass(frozen=True)
class RelativeAttention:
    q: Linear
    gate: Linear
    relative: Linear
    sinks: Linear
    k: ConvolvedProjection
    v: ConvolvedProjection
    heads: ops.RelativeHeads
    cache: PagedCache
    o: Linear

    def apply(self, rec: Recorder, for_q: Buffer, for_k: Buffer, for_v: Buffer) -> Buffer:
        """o(attention), from three normed inputs, which may be one."""
        inputs = dict.fromkeys((self.q, self.gate, self.relative, self.sinks), for_q)
        for x, part in ((for_k, self.k), (for_v, self.v)):
            inputs |= dict.fromkeys(filter(None, (part.linear, part.token_taps)), x)
        projected = _project(rec, inputs)
        q = projected[self.q]
        k = self.k.convolved(projected)
        v = self.v.convolved(projected)
        extent = self.heads.profiles.shape[0 if self.heads.by_distance else 1]
        bias = Buffer("distance bias", q.axis.widened(extent), q.rows)
        rec.add(
            ops.ClipAndCache((for_q, for_k, for_v), k, v, projected[self.relative], self.heads, self.cache, bias, q)
        )
        attended = Buffer("attended", q.axis, q.rows, operand=True)
        scores = ops.RowScores(bias, projected[self.sinks])
        rec.add(ops.PagedAttention(q, self.cache, q.axis.width**-0.5, attended, row_scores=scores))
        rec.add(ops.MulGate(projected[self.gate], "sigmoid", attended))
        return rec.project(attended, self.o)[0]


def _project(rec: Recorder, inputs: dict[Linear, Buffer]) -> dict[Linear, Buffer]:
    """The result of each linear for its input, in as few ops as will do."""
    results: dict[Linear, Buffer] = {}
    for x in dict.fromkeys(inputs.values()):
        linears = [linear for linear in inputs if inputs[linear] is x]
        for first in range(0, len(linears), _AT_ONCE):
            together = linears[first : first + _AT_ONCE]
            results.update(zip(together, rec.project(x, *together), strict=True))
    return results

"""The ops of gated residual streams, as in Qwen4: a block reads each channel of each stream through a gate.

The streams lie side by side in one buffer. A norm over them has a scale for every channel, and a mean for each stream.
"""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.weights import RmsNorm


@dataclass(frozen=True, eq=False)
class NormalizeStreams(Op):
    """streams += 2 * sigmoid(gains) * update, and then normed = out = norm(streams) / the number of streams.

    `update` is the result of the block before, if there was one. It has a gain for each stream, or else is as wide as
    they all are. `out` is the copy that matrices multiply.
    """

    update: Buffer | None
    gains: Buffer | None
    streams: Buffer
    norm: RmsNorm
    normed: Buffer
    out: Buffer | None


@dataclass(frozen=True, eq=False)
class MixStreams(Op):
    """out = the sum over streams of sigmoid(gates) * normed, and cleared = 0, for a block to add its result to."""

    normed: Buffer
    gates: Buffer
    cleared: Buffer | None
    out: Buffer


@dataclass(frozen=True, eq=False)
class GateByStreams(Op):
    """For each stream, gated = sigmoid(signed_root(match)) * value; stream += gated; and out = out_norm(gated).

    match = query @ key_norm(key) / sqrt(len(key)), where the query is the normed stream: `queries` times their number.
    signed_root(x) = sign(x) * sqrt(max(|x|, 1e-6)).
    """

    queries: Buffer
    keys: Buffer
    value: Buffer
    key_norm: RmsNorm
    out_norm: RmsNorm
    streams: Buffer
    out: Buffer

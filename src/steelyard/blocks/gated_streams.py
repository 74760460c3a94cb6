"""Gated residual streams: a block reads a gated mean of several streams, and its result is added to each.

That addition is left to the next block, which does it as it normalizes the streams.
"""

from dataclasses import dataclass
from typing import Protocol

from steelyard.blocks.delta_net import Projections
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight

# What a block leaves to be added.
_UPDATE = "update"
_GAINS = "update's gains"


class Branch(Protocol):
    """A block that can add its result to something other than its input. Any norm of its own is left out."""

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None: ...


def _normalize(rec: Recorder, streams: Buffer, norm: RmsNorm, operand: Buffer | None = None) -> Buffer:
    update = rec.kept.pop(_UPDATE, None)
    gains = rec.kept.pop(_GAINS, None)
    normed = Buffer("normed streams", streams.axis, streams.rows)
    rec.add(ops.NormalizeStreams(update, gains, streams, norm, normed, operand))
    return normed


@dataclass(frozen=True)
class StreamGates:
    """The mean over streams of sigmoid(up(silu(down(x) / n))) * x, where x is the n normed streams.

    As a block, it merges them into one residual after the last layer.
    """

    norm: RmsNorm
    down: Projections  # and beside it, the gains of a block that writes back
    up: Linear

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        merged = Buffer("residual", Axis.replicated("hidden", residual.axis.width), residual.rows)
        self.read(rec, residual, merged)
        return merged

    def read(self, rec: Recorder, streams: Buffer, out: Buffer, cleared: Buffer | None = None) -> list[Buffer]:
        """Record the mean, and return whatever else `down` gives."""
        x = Buffer("normed", streams.axis, streams.rows, operand=True)
        normed = _normalize(rec, streams, self.norm, x)
        low_rank, *others = self.down.apply(rec, x)
        (gates,) = rec.project(rec.activate(low_rank, "silu", low_rank.axis), self.up)
        rec.add(ops.MixStreams(normed, gates, cleared, out))
        return others


@dataclass(frozen=True)
class GatedResidual:
    """streams += 2 * sigmoid(gains(x) / n) * branch(gates(streams)), with x and n as in `StreamGates`."""

    gates: StreamGates
    branch: Branch

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        hidden = Axis.replicated("hidden", residual.axis.width)
        x = Buffer("mixed", hidden, residual.rows, operand=True)
        update = Buffer(_UPDATE, hidden, residual.rows)
        (gains,) = self.gates.read(rec, residual, x, update)
        self.branch.mix(rec, x, update)
        rec.kept |= {_UPDATE: update, _GAINS: gains}
        return residual


@dataclass(frozen=True)
class NgramInputs:
    """streams += g + convolution(conv_norm(g)), where g is a value of the token's n-grams, gated for each stream."""

    rule: ops.NgramHash
    table: Weight
    table_scale: Weight | None
    key: Linear
    value: Linear
    query_norm: RmsNorm
    key_norm: RmsNorm
    conv_norm: RmsNorm
    convolution: ops.Convolution

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        ids = Buffer("n-gram ids", Axis.replicated("n-gram heads", self.rule.heads), residual.rows)
        rec.add(ops.HashNgrams(self.rule, ids))
        embedded = Buffer("n-grams", self.key.inputs, residual.rows)
        rec.add(ops.LookUpRows(ids, self.table, embedded))
        x = Buffer("scaled n-grams", embedded.axis, embedded.rows, operand=True)
        rec.add(ops.Elementwise(factor=self.table_scale, x=embedded, out=x))
        keys, value = rec.project(x, self.key, self.value)
        queries = _normalize(rec, residual, self.query_norm)
        gated = Buffer("gated n-grams", residual.axis, residual.rows)
        rec.add(ops.GateByStreams(queries, keys, value, self.key_norm, self.conv_norm, residual, gated))
        update = Buffer(_UPDATE, residual.axis, residual.rows)
        rec.add(ops.CausalConv1d((gated,), self.convolution, (update,)))
        rec.kept[_UPDATE] = update
        return residual

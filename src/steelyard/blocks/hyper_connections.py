"""Hyper-connections: a block reads a weighted sum of several residual streams, and its result goes back to all."""

from dataclasses import dataclass
from typing import Protocol

from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Mixer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, RmsNorm


class Branch(Protocol):
    """A block that can add its result to something other than its input."""

    @property
    def norm(self) -> RmsNorm | None: ...

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None: ...


def _one_stream(streams: Buffer) -> Buffer:
    return Buffer("residual", Axis.replicated("hidden", streams.axis.width), streams.rows)


def _read(rec: Recorder, streams: Buffer, mixer: Mixer) -> tuple[Buffer, Buffer]:
    logits = Buffer("stream logits", mixer.linear.outputs, streams.rows)
    out = _one_stream(streams)
    rec.add(ops.ReadStreams(streams, mixer, logits, out))
    return out, logits


@dataclass(frozen=True)
class Fork:
    """Copies the embedding into every stream, before the first block."""

    streams: Axis

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        streams = Buffer("streams", self.streams, residual.rows)
        rec.add(ops.ExpandStreams(residual, streams))
        return streams


@dataclass(frozen=True)
class HyperConnected:
    """A block whose residual connection is replaced by a read from the streams and a write to them."""

    mixer: Mixer
    sinkhorn_iters: int
    branch: Branch

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        x, logits = _read(rec, residual, self.mixer)
        update = rec.zeros("update", x)
        self.branch.mix(rec, rec.branch_input(x, self.branch.norm), update)
        rec.add(ops.WriteStreams(update, logits, self.sinkhorn_iters, self.mixer.eps, residual))
        return residual


@dataclass(frozen=True)
class Merge:
    """Sums the streams into one residual, after the last block."""

    mixer: Mixer

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        return _read(rec, residual, self.mixer)[0]


@dataclass(frozen=True)
class Average:
    """Takes the mean of the streams as the residual, after the last block."""

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        out = _one_stream(residual)
        rec.add(ops.AverageStreams(residual, out))
        return out

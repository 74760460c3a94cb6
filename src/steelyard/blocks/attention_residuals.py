"""Attention residuals: the residual is kept as one sum for each block of layers, and a layer attends to those sums.

A branch's result is added by the op that makes the next branch's input. Layers may also run in a loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steelyard.blocks.experts import Experts
from steelyard.blocks.relative_attention import RelativeAttention
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Convolved, Query, ResidualRead, SkipConvolution
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, RmsNorm

_KEPT = "attention residuals"


def _like(x: Buffer, name: str, operand: bool = False) -> Buffer:
    return Buffer(name, x.axis, x.rows, operand)


class _Sums(NamedTuple):
    """The sums of the finished blocks, and `total`, that of the present one.

    Where there is an `update`, the total is still to be written: it is that, plus any `base`.
    """

    finished: tuple[Buffer, ...]
    total: Buffer
    update: Convolved | None = None
    base: Buffer | None = None

    @property
    def sources(self) -> tuple[Buffer, ...]:
        return (*self.finished, self.total)

    def plus(self, update: Convolved, starts_block: bool = False) -> "_Sums":
        total = _like(self.total, "block's sum")
        return _Sums(self.sources, total, update) if starts_block else _Sums(self.finished, total, update, self.total)

    def read(self, rec: Recorder, reads: Sequence[ResidualRead] = (), cleared: Buffer | None = None) -> "_Sums":
        """Record the reads, and before them the total, if it is due."""
        if self.update or reads:
            total = self.total if self.update else None
            rec.add(ops.AttendResiduals(self.update, self.base, total, cleared, tuple(reads)))
        return _Sums(self.finished, self.total)


def _sums(rec: Recorder, embedded: Buffer) -> _Sums:
    sums: _Sums = rec.kept.get(_KEPT) or _Sums((), embedded)
    return sums


@dataclass(frozen=True)
class Message:
    """What a looped layer asks of the pass before, for one of its inputs."""

    query: Query
    gate: ops.MessageGate


@dataclass(frozen=True)
class BranchInput:
    """norm(gate(the sums as `query` weighs them, message)). The first layer has no query, and a first pass no gate."""

    query: Query | None
    norm: RmsNorm
    message: Message | None = None


def _branch_inputs(
    rec: Recorder, sums: _Sums, inputs: Sequence[BranchInput], senders: tuple[Buffer, ...], cleared: Buffer | None
) -> list[Buffer]:
    """Record each distinct input once. `senders` are the sums of the pass before, from which messages come."""
    outs = {each: _like(sums.total, "normed", operand=True) for each in inputs}
    if not senders:
        sums.read(rec, [ResidualRead(sums.sources, each.query, each.norm, out) for each, out in outs.items()], cleared)
        return [outs[each] for each in inputs]

    mixed = {each.query: _like(sums.total, "mixed") for each in inputs}
    reads = [ResidualRead(sums.sources, query, None, out) for query, out in mixed.items()]
    messages = []
    norms = []
    for each, out in outs.items():
        assert each.message
        gate = each.message.gate
        message = _like(out, "message")
        gated = _like(out, "gated")
        low_rank = Buffer("low rank", Axis.replicated("rank", gate.rank), out.rows)
        reads.append(ResidualRead(senders, each.message.query, None, message))
        messages.append(ops.GatedMessage(mixed[each.query], message, gate, low_rank, gated))
        norms.append(ResidualRead((gated,), None, each.norm, out))
    settled = sums.read(rec, reads, cleared)
    rec.add(ops.GateMessages(tuple(messages)))
    settled.read(rec, norms)
    return [outs[each] for each in inputs]


@dataclass(frozen=True)
class ResidualLayer:
    """Attention and then experts. The result of each is convolved, and added to the sum of the present block."""

    starts_block: bool
    qkv_inputs: tuple[BranchInput, ...]
    attention: RelativeAttention
    after_attention: SkipConvolution
    experts_input: BranchInput
    experts: Experts
    after_experts: SkipConvolution

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.kept[_KEPT] = self.advance(rec, _sums(rec, residual))
        return residual

    def advance(self, rec: Recorder, sums: _Sums, senders: tuple[Buffer, ...] = ()) -> _Sums:
        attended = self.attention.apply(rec, *_branch_inputs(rec, sums, self.qkv_inputs, senders, None))
        sums = sums.plus(Convolved(attended, self.after_attention), self.starts_block)
        update = _like(attended, "update")
        (x,) = _branch_inputs(rec, sums, [self.experts_input], senders, update)
        self.experts.mix(rec, x, update)
        return sums.plus(Convolved(update, self.after_experts))


@dataclass(frozen=True)
class Loop:
    """Layers that run several times, each time from the same sums. Passes share their weights, and not their caches.

    It is one block, so that no pipeline parts it and holds a weight twice.
    """

    passes: tuple[tuple[ResidualLayer, ...], ...]

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        start = _sums(rec, residual)
        sums = start
        senders: tuple[Buffer, ...] = ()
        for number, layers in enumerate(self.passes):
            if number:
                senders = sums.sources[len(start.sources) :]
                sums = _Sums(start.finished, start.total)
            for layer in layers:
                sums = layer.advance(rec, sums, senders)
            sums = sums.read(rec)
        rec.kept[_KEPT] = sums
        return residual


@dataclass(frozen=True)
class NormalizeEmbedding:
    norm: RmsNorm

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        rec.normalize_in_place(residual, self.norm)
        return residual


@dataclass(frozen=True)
class MergeSums:
    """Weighs the sums into one residual, after the last layer."""

    query: Query

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        sums = _sums(rec, residual)
        merged = _like(residual, "residual")
        sums.read(rec, [ResidualRead(sums.sources, self.query, None, merged)])
        return merged

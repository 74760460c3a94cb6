"""Gated residual streams."""

from steelyard.backends.abi import I32
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import NORM, ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Fields, Maybe
from steelyard.spec import ops


class NormalizeStreamsArgs(OpArgs):
    function = "op_normalize_streams"
    update: structs.Buffer
    gains: structs.Buffer
    streams: structs.Buffer
    count: I32  # of streams
    norm: structs.RmsNorm
    normed: structs.Buffer
    out: structs.Buffer


@kernel(
    ops.NormalizeStreams,
    Fields(update=Maybe(ROWS), gains=Maybe(ROWS), streams=ROWS, norm=NORM, normed=ROWS, out=Maybe(ROWS)),
)
def normalize_streams(ctx: LoweringContext, op: ops.NormalizeStreams) -> NormalizeStreamsArgs:
    return NormalizeStreamsArgs(
        update=ctx.buffer(op.update),
        gains=ctx.buffer(op.gains),
        streams=ctx.buffer(op.streams),
        count=op.streams.axis.parts,
        norm=ctx.norm(op.norm),
        normed=ctx.buffer(op.normed),
        out=ctx.buffer(op.out),
    )


class MixStreamsArgs(OpArgs):
    function = "op_mix_streams"
    normed: structs.Buffer
    gates: structs.Buffer
    cleared: structs.Buffer
    out: structs.Buffer


@kernel(ops.MixStreams, Fields(normed=ROWS, gates=ROWS, cleared=Maybe(ROWS), out=ROWS))
def mix_streams(ctx: LoweringContext, op: ops.MixStreams) -> MixStreamsArgs:
    return MixStreamsArgs(
        normed=ctx.buffer(op.normed), gates=ctx.buffer(op.gates), cleared=ctx.buffer(op.cleared), out=ctx.buffer(op.out)
    )


class GateByStreamsArgs(OpArgs):
    function = "op_gate_by_streams"
    queries: structs.Buffer
    keys: structs.Buffer
    value: structs.Buffer
    key_norm: structs.RmsNorm
    out_norm: structs.RmsNorm
    streams: structs.Buffer
    out: structs.Buffer


@kernel(
    ops.GateByStreams,
    Fields(queries=ROWS, keys=ROWS, value=ROWS, key_norm=NORM, out_norm=NORM, streams=ROWS, out=ROWS),
)
def gate_by_streams(ctx: LoweringContext, op: ops.GateByStreams) -> GateByStreamsArgs:
    return GateByStreamsArgs(
        queries=ctx.buffer(op.queries),
        keys=ctx.buffer(op.keys),
        value=ctx.buffer(op.value),
        key_norm=ctx.norm(op.key_norm),
        out_norm=ctx.norm(op.out_norm),
        streams=ctx.buffer(op.streams),
        out=ctx.buffer(op.out),
    )

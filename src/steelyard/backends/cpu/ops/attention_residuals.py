"""Attention residuals, and the gates on a looped layer's messages."""

from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.skip_convolution import CONVOLVED, Convolved, lower_convolved
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import NORM, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range
from steelyard.spec import ops

MAX_SOURCES = 16
MAX_READS = 6
MAX_MESSAGES = 3

CONSTANTS = {"MAX_SOURCES": MAX_SOURCES}


class ResidualRead(Struct):
    sources: Annotated[tuple[structs.Buffer, ...], Length(MAX_SOURCES)]
    count: I32
    queries: structs.Weight  # without bytes for none
    query: I32  # a row of those
    norm: structs.RmsNorm
    out: structs.Buffer


class AttendResidualsArgs(OpArgs):
    function = "op_attend_residuals"
    update: Convolved
    base: structs.Buffer
    total: structs.Buffer
    cleared: structs.Buffer
    reads: Annotated[tuple[ResidualRead, ...], Length(MAX_READS)]
    count: I32
    source_eps: Float


_READ = Fields(
    sources=Each(TOKEN_ROWS, count=Range(most=MAX_SOURCES)),
    query=Maybe(Fields(weight=VECTOR, row=ANY)),
    norm=Maybe(NORM),
    out=TOKEN_ROWS,
)


def _read(ctx: LoweringContext, read: ops.ResidualRead) -> ResidualRead:
    return ResidualRead(
        sources=ctx.buffers(read.sources),
        count=len(read.sources),
        queries=ctx.weight(read.query.weight if read.query else None),
        query=read.query.row if read.query else 0,
        norm=ctx.norm(read.norm),
        out=ctx.buffer(read.out),
    )


@kernel(
    ops.AttendResiduals,
    Fields(
        update=Maybe(CONVOLVED),
        base=Maybe(TOKEN_ROWS),
        total=Maybe(TOKEN_ROWS),
        cleared=Maybe(TOKEN_ROWS),
        reads=Each(_READ, count=Range(0, MAX_READS)),
    ),
)
def attend_residuals(ctx: LoweringContext, op: ops.AttendResiduals) -> AttendResidualsArgs:
    return AttendResidualsArgs(
        update=lower_convolved(ctx, op.update),
        base=ctx.buffer(op.base),
        total=ctx.buffer(op.total),
        cleared=ctx.buffer(op.cleared),
        reads=tuple(_read(ctx, read) for read in op.reads),
        count=len(op.reads),
        source_eps=ops.SOURCE_EPS,
    )


class GatedMessage(Struct):
    x: structs.Buffer
    message: structs.Buffer
    down: structs.Weight
    forget: structs.Weight
    gain: structs.Weight
    eps: Float
    low_rank: structs.Buffer
    out: structs.Buffer


class GateMessagesArgs(OpArgs):
    function = "op_gate_messages"
    messages: Annotated[tuple[GatedMessage, ...], Length(MAX_MESSAGES)]
    count: I32


_GATE = Fields(down=VECTOR, forget=VECTOR, gain=VECTOR, eps=ANY)
_MESSAGE = Fields(x=TOKEN_ROWS, message=TOKEN_ROWS, gate=_GATE, low_rank=TOKEN_ROWS, out=TOKEN_ROWS)


def _message(ctx: LoweringContext, each: ops.GatedMessage) -> GatedMessage:
    return GatedMessage(
        x=ctx.buffer(each.x),
        message=ctx.buffer(each.message),
        down=ctx.weight(each.gate.down),
        forget=ctx.weight(each.gate.forget),
        gain=ctx.weight(each.gate.gain),
        eps=each.gate.eps,
        low_rank=ctx.buffer(each.low_rank),
        out=ctx.buffer(each.out),
    )


@kernel(ops.GateMessages, Fields(messages=Each(_MESSAGE, count=Range(1, MAX_MESSAGES))))
def gate_messages(ctx: LoweringContext, op: ops.GateMessages) -> GateMessagesArgs:
    return GateMessagesArgs(messages=tuple(_message(ctx, each) for each in op.messages), count=len(op.messages))

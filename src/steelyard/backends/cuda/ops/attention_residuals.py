"""Attention residuals, and the gates on a looped layer's messages."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Struct
from steelyard.backends.cuda.common import hadamard
from steelyard.backends.cuda.common.accepts import NORM, STEP, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.skip_convolution import SKIP_CONVOLUTION, Convolved, convolved
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, FloatType, Norm, StepView, Vector, VoidPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range, Rows
from steelyard.spec import ops

MOST_SOURCES = 16
MOST_READS = 6
MOST_MESSAGES = 3
ROW_THREADS = 1024  # the most in a block that holds a row
DOWN_RANKS = 4  # rows of a gate's first matrix that a block has
UP_THREADS = 256
UP_LANES = 8  # that share a channel of the other two

CONSTANTS = {
    "DOWN_RANKS": DOWN_RANKS,
    "UP_THREADS": UP_THREADS,
    "UP_LANES": UP_LANES,
}

_ROW = Rows(rows=STEP, operand=ANY, width=Range(most=8 * ROW_THREADS, step=8))
_BLOCKS_PER_SM = 4  # of a gate's kernels, whose blocks keep their weights for several rows


class ResidualRead(Struct):
    sources: Annotated[tuple[ConstFloatPtr, ...], Length(MOST_SOURCES)]
    count: I32
    query: Vector  # whose data begins with the query's row
    norm: Norm
    out: VoidPtr
    out_type: FloatType


class ResidualReads(Struct):
    each: Annotated[tuple[ResidualRead, ...], Length(MOST_READS)]
    of_total: I32  # so many come first, and are left to the block that writes the total
    source_eps: Float


class AttendResidualsParams(Params):
    function = "attend_residuals"
    step: StepView
    width: I32
    update: Convolved
    base: ConstFloatPtr
    total: FloatPtr
    cleared: FloatPtr
    reads: ResidualReads


def _row_threads(width: int) -> int:
    """Whole warps, with a thread for each eight channels."""
    return WARP_SIZE * ceil_div(width, 8 * WARP_SIZE)


def _read(ctx: Context, read: ops.ResidualRead) -> ResidualRead:
    struct = ResidualRead(
        sources=tuple(map(ctx.address, read.sources)),
        count=len(read.sources),
        norm=ctx.norm(read.norm),
        out=ctx.address(read.out),
        out_type=FloatType[f"TYPE_{ctx.element_type(read.out).upper()}"],
    )
    if query := read.query:
        struct.query = ctx.vector(query.weight)
        struct.query.data += query.row * ctx.program.row_bytes(query.weight)
    return struct


_READ = Fields(
    sources=Each(STEP_ROWS, count=Range(most=MOST_SOURCES)),
    query=Maybe(Fields(weight=VECTOR, row=ANY)),
    norm=Maybe(NORM),
    out=_ROW,
)


@kernel(
    ops.AttendResiduals,
    Fields(
        update=Maybe(Fields(x=_ROW, convolution=SKIP_CONVOLUTION)),
        base=Maybe(STEP_ROWS),
        total=Maybe(STEP_ROWS),
        cleared=Maybe(STEP_ROWS),
        reads=Each(_READ, count=Range(0, MOST_READS)),
    ),
)
def attend_residuals(ctx: Context, op: ops.AttendResiduals, bucket: int) -> Iterator[Call]:
    width = op.buffers[-1].width
    of_total = [read for read in op.reads if op.total in read.sources]
    others = [read for read in op.reads if read not in of_total]
    params = AttendResidualsParams(
        step=ctx.step,
        width=width,
        update=convolved(ctx, op.update) if op.update else Convolved(),
        base=ctx.address(op.base) if op.base else 0,
        total=ctx.address(op.total) if op.total else 0,
        cleared=ctx.address(op.cleared) if op.cleared else 0,
        reads=ResidualReads(
            each=tuple(_read(ctx, read) for read in of_total + others),
            of_total=len(of_total),
            source_eps=ops.SOURCE_EPS,
        ),
    )
    threads = _row_threads(width)
    taps = op.update.convolution.kernel_size if op.update else 0
    sources = max((len(read.sources) for read in op.reads), default=1)
    blocks = bool(op.update) + len(others)
    yield Launch(params, template=(threads, taps, sources), grid=lambda shape: (shape.rows, blocks), threads=threads)
    for read in op.reads[:-1]:  # an op's last result is rotated for it
        yield from hadamard.rotate(ctx, read.out)


class GatedMessage(Struct):
    x: ConstFloatPtr
    message: ConstFloatPtr
    down: Vector
    forget: Vector
    gain: Vector
    eps: Float
    low_rank: FloatPtr
    out: FloatPtr


class GatedMessages(Struct):
    each: Annotated[tuple[GatedMessage, ...], Length(MOST_MESSAGES)]
    width: I32
    rank: I32


class GateMessagesDownParams(Params):
    function = "gate_messages_down"
    step: StepView
    messages: GatedMessages


class GateMessagesUpParams(Params):
    function = "gate_messages_up"
    step: StepView
    messages: GatedMessages


_GATE = Fields(down=VECTOR, forget=VECTOR, gain=VECTOR, eps=ANY, rank=Range(most=256, step=8))
_MESSAGE = Fields(x=_ROW, message=STEP_ROWS, gate=_GATE, low_rank=STEP_ROWS, out=STEP_ROWS)


def _message(ctx: Context, each: ops.GatedMessage) -> GatedMessage:
    return GatedMessage(
        x=ctx.address(each.x),
        message=ctx.address(each.message),
        down=ctx.vector(each.gate.down),
        forget=ctx.vector(each.gate.forget),
        gain=ctx.vector(each.gate.gain),
        eps=each.gate.eps,
        low_rank=ctx.address(each.low_rank),
        out=ctx.address(each.out),
    )


@kernel(ops.GateMessages, Fields(messages=Each(_MESSAGE, count=Range(1, MOST_MESSAGES))))
def gate_messages(ctx: Context, op: ops.GateMessages, bucket: int) -> Iterator[Call]:
    width = op.messages[0].x.width
    rank = op.messages[0].gate.rank
    count = len(op.messages)
    messages = GatedMessages(each=tuple(_message(ctx, each) for each in op.messages), width=width, rank=rank)

    def launch(params: Params, parts: int, threads: int, template: int) -> Launch:
        turns = ceil_div(_BLOCKS_PER_SM * ctx.num_sms, parts * count)

        def grid(shape: Shape) -> tuple[int, int, int]:
            return parts, count, min(shape.rows, turns)

        return Launch(params, template=(template,), grid=grid, threads=threads)

    threads = _row_threads(width)
    yield launch(GateMessagesDownParams(step=ctx.step, messages=messages), rank // DOWN_RANKS, threads, threads)
    parts = ceil_div(width, UP_THREADS // UP_LANES)
    yield launch(
        GateMessagesUpParams(step=ctx.step, messages=messages), parts, UP_THREADS, ceil_div(rank, 8 * UP_LANES)
    )

"""Mamba-2's selective scan: a recurrent kernel for short spans, and a chunked one for long spans."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Struct
from steelyard.backends.cuda.common import recurrence
from steelyard.backends.cuda.common.accepts import FP32_STATE, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.recurrence import CHUNK, Decay
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32

RECURRENT_THREADS = 128  # eight for each channel
BLOCK_CHANNELS = 32  # of a head, in a block of the chunked kernel
PARTS = 4  # into which its warps cut the state's columns
MOVERS = 128  # threads that only move its inputs and results
CHUNKED_THREADS = MOVERS + WARP_SIZE * PARTS * BLOCK_CHANNELS // CHUNK

CONSTANTS = recurrence.CONSTANTS | {
    "RECURRENT_THREADS": RECURRENT_THREADS,
    "BLOCK_CHANNELS": BLOCK_CHANNELS,
    "PARTS": PARTS,
    "MOVERS": MOVERS,
    "CHUNKED_THREADS": CHUNKED_THREADS,
}

_MAX_STATE_SIZE = 256  # a channel's state stays in registers
_SHARED_BYTES = 96 * 1024  # every supported card has this much for a block
_MOST_STAGES = 4


class Scan(Struct):
    x: ConstFloatPtr
    b: ConstFloatPtr
    c: ConstFloatPtr
    dt: ConstFloatPtr
    out: FloatPtr
    state: FloatPtr  # a slot is [head][x's channel][b's channel]
    decay: Decay
    skip: Vector
    heads: I32
    groups: I32
    head_size: I32


class SelectiveScanRecurrentParams(Params):
    function = "selective_scan_recurrent"
    step: StepView
    op: Scan
    longest: I32  # span that it takes


class SelectiveScanChunkedParams(Params):
    function = "selective_scan_chunked"
    step: StepView
    op: Scan


@kernel(
    ops.SelectiveScan,
    Fields(
        x=STEP_ROWS,
        b=STEP_ROWS,
        c=STEP_ROWS,
        dt=STEP_ROWS,
        decay=recurrence.DECAY,
        skip=VECTOR,
        state=FP32_STATE,
        state_size=Range(most=_MAX_STATE_SIZE),
        out=STEP_ROWS,
    ),
)
def selective_scan(ctx: Context, op: ops.SelectiveScan, bucket: int) -> Iterator[Call]:
    heads, head_size, state_size = (axis.size for axis in op.state.axes)
    scan = Scan(
        x=ctx.address(op.x),
        b=ctx.address(op.b),
        c=ctx.address(op.c),
        dt=ctx.address(op.dt),
        out=ctx.address(op.out),
        state=ctx.address(op.state),
        decay=recurrence.decay(ctx, op.decay),
        skip=ctx.vector(op.skip),
        heads=heads,
        groups=op.b.width // state_size,
        head_size=head_size,
    )
    yield Launch(
        SelectiveScanRecurrentParams(step=ctx.step, op=scan, longest=recurrence.longest_recurrent_span(bucket)),
        template=(state_size,),
        grid=lambda shape: (ceil_div(head_size, RECURRENT_THREADS // 8), heads, shape.spans),
        threads=RECURRENT_THREADS,
    )
    if recurrence.has_chunks(bucket):
        yield _chunked(ctx, scan, state_size)


def _chunked(ctx: Context, scan: Scan, state_size: int) -> Launch:
    # A `Stage` has b, c and x in padded rows, and dt. The kernel asserts that it agrees.
    columns = 8 * PARTS * ceil_div(state_size, 8 * PARTS)
    stage_bytes = F32.nbytes(CHUNK * (2 * (columns + 8) + BLOCK_CHANNELS + 4 + 1))
    shares_bytes = F32.nbytes(2 * PARTS * CHUNK * (BLOCK_CHANNELS + 4))
    stages = min(_MOST_STAGES, (_SHARED_BYTES - shares_bytes) // stage_bytes)
    shared_bytes = stages * stage_bytes + shares_bytes
    return Launch(
        SelectiveScanChunkedParams(step=ctx.step, op=scan),
        template=(state_size, scan.head_size % 4 == 0, stages, shared_bytes),
        grid=lambda shape: (ceil_div(scan.head_size, BLOCK_CHANNELS), scan.heads, recurrence.most_long_spans(shape)),
        threads=CHUNKED_THREADS,
        shared_bytes=shared_bytes,
    )

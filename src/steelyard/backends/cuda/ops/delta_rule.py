"""The gated delta rule: a recurrent kernel for short spans, and two chunked ones for long spans."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer, Struct
from steelyard.backends.cuda.common import recurrence
from steelyard.backends.cuda.common.accepts import FP32_STATE, STEP_ROWS
from steelyard.backends.cuda.common.recurrence import CHUNK, Decay
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Range
from steelyard.spec import ops
from steelyard.spec.program import Program

DELTA_THREADS = 128
DELTA_STAGES = 3  # chunks on their way through shared memory

CONSTANTS = recurrence.CONSTANTS | {"DELTA_THREADS": DELTA_THREADS, "DELTA_STAGES": DELTA_STAGES}

_MAX_KEY_SIZE = 256  # a channel's state stays in registers
_MAX_DECAYS = 128  # of a head: one square of a chunk holds them
_DECAY = Fields(**recurrence.DECAY.listed, floor=ANY)
_PREPARED = "delta chunks"


class Delta(Struct):
    q: ConstFloatPtr
    k: ConstFloatPtr
    v: ConstFloatPtr
    beta: ConstFloatPtr
    dt: ConstFloatPtr
    out: FloatPtr
    state: FloatPtr  # a slot is [head][value's channel][key's channel]
    decay: Decay
    heads: I32
    key_heads: I32
    value_size: I32
    tiled: I32


class DeltaRuleRecurrentParams(Params):
    function = "delta_rule_recurrent"
    step: StepView
    op: Delta
    longest: I32  # span that it takes


class DeltaRulePrepareChunksParams(Params):
    function = "delta_rule_prepare_chunks"
    step: StepView
    op: Delta
    prepared: Annotated[int, Pointer("uint4")]


class DeltaRuleScanChunksParams(Params):
    function = "delta_rule_scan_chunks"
    step: StepView
    op: Delta
    prepared: Annotated[int, Pointer("const uint4")]
    scale: Float


def _chunk_bytes(op: ops.GatedDeltaRule) -> int:
    """The size of one head's `Chunk`, in 16-bit squares. The kernel asserts that it agrees."""
    slices = ceil_div(op.key_size, CHUNK)
    return 2 * CHUNK * CHUNK * (3 * slices + 3)


def _scratch(program: Program, op: ops.GatedDeltaRule) -> Iterator[Scratch]:
    limits = program.limits
    if recurrence.has_chunks(limits.rows):
        chunks = recurrence.most_chunks(Shape(limits.rows, prefill_spans=limits.sequences))
        yield Scratch(_PREPARED, chunks * op.beta.width * _chunk_bytes(op))


@kernel(
    ops.GatedDeltaRule,
    Fields(
        q=STEP_ROWS,
        k=STEP_ROWS,
        v=STEP_ROWS,
        beta=STEP_ROWS,
        dt=STEP_ROWS,
        decay=_DECAY,
        decays_per_head=Range(most=_MAX_DECAYS),
        state=FP32_STATE,
        key_size=Range(most=_MAX_KEY_SIZE, step=4),
        tiled=ANY,
        out=STEP_ROWS,
    ),
    _scratch,
)
def gated_delta_rule(ctx: Context, op: ops.GatedDeltaRule, bucket: int) -> Iterator[Call]:
    heads, key_size, value_size = (axis.size for axis in op.state.axes)
    by_channel = op.decays_per_head > 1
    delta = Delta(
        q=ctx.address(op.q),
        k=ctx.address(op.k),
        v=ctx.address(op.v),
        beta=ctx.address(op.beta),
        dt=ctx.address(op.dt),
        out=ctx.address(op.out),
        state=ctx.address(op.state),
        decay=recurrence.decay(ctx, op.decay),
        heads=heads,
        key_heads=op.k.width // key_size,
        value_size=value_size,
        tiled=op.tiled,
    )
    yield Launch(
        DeltaRuleRecurrentParams(step=ctx.step, op=delta, longest=recurrence.longest_recurrent_span(bucket)),
        template=(key_size, by_channel),
        grid=lambda shape: (ceil_div(value_size, 16), heads, shape.spans),
        threads=DELTA_THREADS,
    )
    if not recurrence.has_chunks(bucket):
        return
    prepared = ctx.address(_PREPARED)
    yield Launch(
        DeltaRulePrepareChunksParams(step=ctx.step, op=delta, prepared=prepared),
        template=(key_size, by_channel),
        grid=lambda shape: (recurrence.most_chunks(shape), ceil_div(heads, 4)),
        threads=DELTA_THREADS,
    )
    scale = ctx.precision.state_scale(op.state)
    yield Launch(
        DeltaRuleScanChunksParams(step=ctx.step, op=delta, prepared=prepared, scale=scale),
        template=(key_size, by_channel, _chunk_bytes(op)),
        grid=lambda shape: (ceil_div(value_size, 64), heads, recurrence.most_long_spans(shape)),
        threads=DELTA_THREADS,
        shared_bytes=DELTA_STAGES * _chunk_bytes(op),
    )

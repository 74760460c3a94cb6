"""The gated delta rule for long spans: one kernel prepares every chunk, and another carries the state along them."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import Float, Pointer
from steelyard.backends.cuda.common import delta_rule, recurrence
from steelyard.backends.cuda.common.delta_rule import DELTA_THREADS, Delta
from steelyard.backends.cuda.common.recurrence import CHUNK
from steelyard.backends.cuda.common.structs import StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.program import Program

DELTA_STAGES = 3  # chunks on their way through shared memory

CONSTANTS = delta_rule.CONSTANTS | {"DELTA_STAGES": DELTA_STAGES}

_PREPARED = "delta chunks"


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


def scratch(program: Program, op: ops.GatedDeltaRule) -> Iterator[Scratch]:
    limits = program.limits
    if recurrence.has_chunks(limits.rows):
        chunks = recurrence.most_chunks(Shape(limits.rows, prefill_spans=limits.sequences))
        yield Scratch(_PREPARED, chunks * op.beta.width * _chunk_bytes(op))


def lower(ctx: Context, op: ops.GatedDeltaRule, delta: Delta) -> Iterator[Call]:
    heads, key_size, value_size = (axis.size for axis in op.state.axes)
    by_channel = op.decays_per_head > 1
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

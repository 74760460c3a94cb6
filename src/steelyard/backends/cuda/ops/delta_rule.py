"""The gated delta rule. Short spans go token by token, and long ones to `delta_rule_chunks.py`."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common import delta_rule, recurrence
from steelyard.backends.cuda.common.accepts import FP32_STATE, STEP_ROWS
from steelyard.backends.cuda.common.delta_rule import DELTA_THREADS, Delta
from steelyard.backends.cuda.common.structs import StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops import delta_rule_chunks
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Range
from steelyard.spec import ops

CONSTANTS = delta_rule.CONSTANTS

_MAX_KEY_SIZE = 256  # a channel's state stays in registers
_MAX_DECAYS = 128  # of a head: one square of a chunk holds them
_DECAY = Fields(**recurrence.DECAY.listed, floor=ANY)


class DeltaRuleRecurrentParams(Params):
    function = "delta_rule_recurrent"
    step: StepView
    op: Delta
    longest: I32  # span that it takes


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
    delta_rule_chunks.scratch,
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
    if recurrence.has_chunks(bucket):
        yield from delta_rule_chunks.lower(ctx, op, delta)

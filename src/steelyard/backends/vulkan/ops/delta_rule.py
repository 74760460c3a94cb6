"""The gated delta rule, token by token."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float
from steelyard.backends.gpu.structs import FloatPtr, StepView, Vector
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, OneOf, Range
from steelyard.backends.vulkan.common.accepts import FP32_STATE, STEP_ROWS, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops

_TEAM = 8  # lanes, as in team.slang
_THREADS = 128
_MAX_KEY_SIZE = 256  # a channel's state stays in registers


class DeltaRuleParams(Params):
    function = "delta_rule"
    step: StepView
    q: FloatPtr
    k: FloatPtr
    v: FloatPtr
    beta: FloatPtr
    dt: FloatPtr
    out: FloatPtr
    state: FloatPtr  # a slot is [head][value's channel][key's channel]
    rate: Vector
    bias: Vector
    exponentiated: I32
    least_step: Float
    heads: I32
    key_heads: I32
    value_size: I32
    tiled: I32


@kernel(
    ops.GatedDeltaRule,
    Fields(
        q=STEP_ROWS,
        k=STEP_ROWS,
        v=STEP_ROWS,
        beta=STEP_ROWS,
        dt=STEP_ROWS,
        decay=Fields(rate=VECTOR, bias=VECTOR, exponentiated=ANY, least_step=ANY),
        decays_per_head=OneOf(1),
        state=FP32_STATE,
        key_size=Range(most=_MAX_KEY_SIZE, step=4),
        tiled=ANY,
        out=STEP_ROWS,
    ),
)
def gated_delta_rule(ctx: Context, op: ops.GatedDeltaRule, bucket: int) -> Iterator[Launch]:
    heads, key_size, value_size = (axis.size for axis in op.state.axes)
    params = DeltaRuleParams(
        step=ctx.step,
        q=ctx.address(op.q),
        k=ctx.address(op.k),
        v=ctx.address(op.v),
        beta=ctx.address(op.beta),
        dt=ctx.address(op.dt),
        out=ctx.address(op.out),
        state=ctx.address(op.state),
        rate=ctx.vector(op.decay.rate),
        bias=ctx.vector(op.decay.bias),
        exponentiated=op.decay.exponentiated,
        least_step=op.decay.least_step,
        heads=heads,
        key_heads=op.k.width // key_size,
        value_size=value_size,
        tiled=op.tiled,
    )
    across = ceil_div(value_size, _THREADS // _TEAM)
    yield Launch(params, lambda shape: (across, heads, shape.spans), _THREADS, defines={"KEY_SIZE": key_size})

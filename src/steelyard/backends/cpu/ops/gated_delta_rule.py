"""The gated delta rule, in its recurrent form."""

from steelyard.backends.abi import I32, Bool, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, FloatPointer, OpArgs
from steelyard.backends.cpu.supports import F32_STATE, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Range
from steelyard.spec import ops


class GatedDeltaRuleArgs(OpArgs):
    function = "op_gated_delta_rule"
    q: structs.Buffer
    k: structs.Buffer
    v: structs.Buffer
    beta: structs.Buffer
    dt: structs.Buffer
    out: structs.Buffer
    rate: structs.Weight
    bias: structs.Weight
    state: FloatPointer  # [slot][head][strip][key's channel][value's channel in the strip]
    key_size: I32
    floor: Float  # 0 for none
    exponentiated: Bool
    tiled: Bool


@kernel(
    ops.GatedDeltaRule,
    Fields(
        q=TOKEN_ROWS,
        k=TOKEN_ROWS,
        v=TOKEN_ROWS,
        beta=TOKEN_ROWS,
        dt=TOKEN_ROWS,
        decay=Fields(rate=VECTOR, bias=VECTOR, exponentiated=ANY, floor=ANY),
        state=F32_STATE,
        key_size=Range(most=MAX_HEAD_SIZE),
        tiled=ANY,
        out=TOKEN_ROWS,
    ),
)
def gated_delta_rule(ctx: LoweringContext, op: ops.GatedDeltaRule) -> GatedDeltaRuleArgs:
    return GatedDeltaRuleArgs(
        q=ctx.buffer(op.q),
        k=ctx.buffer(op.k),
        v=ctx.buffer(op.v),
        beta=ctx.buffer(op.beta),
        dt=ctx.buffer(op.dt),
        out=ctx.buffer(op.out),
        rate=ctx.weight(op.decay.rate),
        bias=ctx.weight(op.decay.bias),
        state=ctx.address(op.state),
        key_size=op.state.axes[1].size,
        floor=op.decay.floor or 0,
        exponentiated=op.decay.exponentiated,
        tiled=op.tiled,
    )

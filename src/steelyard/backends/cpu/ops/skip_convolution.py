"""The convolution with a skip connection, which other ops fuse."""

from steelyard.backends.abi import I32, Bool, Float, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.causal_conv1d import MAX_TAPS
from steelyard.backends.cpu.structs import FloatPointer
from steelyard.backends.cpu.supports import F32_STATE, TOKEN_ROWS, VECTOR
from steelyard.backends.supports import ANY, Fields, Maybe, Range
from steelyard.spec import ops

CONVOLVED = Fields(
    x=TOKEN_ROWS,
    convolution=Fields(taps=VECTOR, by_lag=ANY, scale=ANY, history=F32_STATE, kernel_size=Range(2, MAX_TAPS)),
    token_taps=Maybe(TOKEN_ROWS),
)


class Convolved(Struct):
    x: structs.Buffer
    taps: structs.Weight
    size: I32  # the number of taps
    by_lag: Bool
    scale: Float
    history: FloatPointer  # [slot][earlier token][channel]
    token_taps: structs.Buffer


def lower_convolved(ctx: LoweringContext, of: ops.Convolved | None) -> Convolved:
    if of is None:
        return Convolved()
    rule = of.convolution
    return Convolved(
        x=ctx.buffer(of.x),
        taps=ctx.weight(rule.taps),
        size=rule.kernel_size,
        by_lag=rule.by_lag,
        scale=rule.scale,
        history=ctx.address(rule.history),
        token_taps=ctx.buffer(of.token_taps),
    )

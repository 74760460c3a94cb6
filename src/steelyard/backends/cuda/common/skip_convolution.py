"""The convolution with a skip connection, which several kernels fuse."""

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.accepts import FP32_STATE, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.supports import ANY, Fields, Maybe, Range
from steelyard.spec import ops

SKIP_CONVOLUTION = Fields(taps=VECTOR, by_lag=ANY, scale=ANY, history=FP32_STATE, kernel_size=Range(2, 8))
CONVOLVED = Fields(x=STEP_ROWS, convolution=SKIP_CONVOLUTION, token_taps=Maybe(STEP_ROWS))


class Convolved(Struct):
    x: ConstFloatPtr
    channels: I32
    taps: Vector
    by_lag: I32
    scale: Float
    history: FloatPtr  # [slot][earlier token][channel]
    token_taps: ConstFloatPtr


def convolved(ctx: Context, of: ops.Convolved) -> Convolved:
    rule = of.convolution
    return Convolved(
        x=ctx.address(of.x),
        channels=of.x.width,
        taps=ctx.vector(rule.taps),
        by_lag=rule.by_lag,
        scale=rule.scale,
        history=ctx.address(rule.history),
        token_taps=ctx.address(of.token_taps) if of.token_taps else 0,
    )

"""The short causal convolution before a recurrent layer."""

from typing import Annotated

from steelyard.backends.abi import I32, Length
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import Activation, FloatPointer, OpArgs
from steelyard.backends.cpu.supports import ACTIVATION, F32_STATE, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Each, Fields, Maybe, Range
from steelyard.spec import ops

MAX_TAPS = 8
MAX_DILATION = 5
MAX_CONV_BUFFERS = 3

CONSTANTS = {"MAX_TAPS": MAX_TAPS, "MAX_DILATION": MAX_DILATION, "MAX_CONV_BUFFERS": MAX_CONV_BUFFERS}


class CausalConv1dArgs(OpArgs):
    function = "op_causal_conv1d"
    inputs: Annotated[tuple[structs.Buffer, ...], Length(MAX_CONV_BUFFERS)]
    outs: Annotated[tuple[structs.Buffer, ...], Length(MAX_CONV_BUFFERS)]
    taps: structs.Weight  # [channel][tap]
    bias: structs.Weight
    activation: Activation
    dilation: I32
    history: FloatPointer  # [slot][earlier token][channel]


BUFFERS = Each(TOKEN_ROWS, count=Range(most=MAX_CONV_BUFFERS))
CONVOLUTION = Fields(
    taps=VECTOR,
    kernel_size=Range(2, MAX_TAPS),
    activation=ACTIVATION,
    history=F32_STATE,
    bias=Maybe(VECTOR),
    dilation=Range(1, MAX_DILATION),
)


@kernel(ops.CausalConv1d, Fields(inputs=BUFFERS, convolution=CONVOLUTION, outs=BUFFERS))
def causal_conv1d(ctx: LoweringContext, op: ops.CausalConv1d) -> CausalConv1dArgs:
    return CausalConv1dArgs(
        inputs=ctx.buffers(op.inputs),
        outs=ctx.buffers(op.outs),
        taps=ctx.weight(op.convolution.taps),
        bias=ctx.weight(op.convolution.bias),
        activation=Activation.named(op.convolution.activation),
        dilation=op.convolution.dilation,
        history=ctx.address(op.convolution.history),
    )

"""The causal convolution before a recurrence."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.accepts import ACTIVATION, FP32_STATE, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import ACTIVATIONS, MAX_PIECES, FloatPtr, Pieces, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Each, Fields, Maybe, Range
from steelyard.spec import ops

CONV_ROWS = 16  # that one thread takes at a time

CONSTANTS = {"CONV_ROWS": CONV_ROWS}

_THREADS = 128
_PIECES = Each(STEP_ROWS, count=Range(1, MAX_PIECES))
_CONVOLUTION = Fields(
    taps=VECTOR,
    kernel_size=Range(2, 8),
    activation=ACTIVATION,
    history=FP32_STATE,
    bias=Maybe(VECTOR),
    dilation=Range(1, 5),
)


class CausalConv1dParams(Params):
    function = "causal_conv1d"
    step: StepView
    inputs: Pieces
    all_taps: Vector
    biases: Vector
    channels: I32
    history: FloatPtr
    outs: Pieces


@kernel(ops.CausalConv1d, Fields(inputs=_PIECES, convolution=_CONVOLUTION, outs=_PIECES))
def causal_conv1d(ctx: Context, op: ops.CausalConv1d, bucket: int) -> Iterator[Call]:
    convolution = op.convolution
    channels = convolution.channels.size
    channel_blocks = ceil_div(channels, _THREADS)
    params = CausalConv1dParams(
        step=ctx.step,
        inputs=ctx.pieces(op.inputs),
        all_taps=ctx.vector(convolution.taps),
        biases=ctx.vector(convolution.bias),
        channels=channels,
        history=ctx.address(convolution.history),
        outs=ctx.pieces(op.outs),
    )

    def grid(shape: Shape) -> tuple[int, int]:
        runs = ceil_div(shape.rows, CONV_ROWS) if shape.longest_span >= convolution.kernel_size else 0
        return channel_blocks, shape.spans + runs

    template = (convolution.kernel_size, convolution.dilation, ACTIVATIONS[convolution.activation])
    yield Launch(params, template=template, grid=grid, threads=_THREADS)

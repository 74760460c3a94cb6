"""The causal convolution before a recurrence."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.gpu.structs import ACTIVATIONS, MAX_PIECES, FloatPtr, Pieces, StepView, Vector
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Each, Fields, Maybe, Range
from steelyard.backends.vulkan.common.accepts import ACTIVATION, FP32_STATE, STEP_ROWS, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops

TILE_ROWS = 16  # that one thread takes; no fewer than the taps reach back, or than a span with draft tokens has

CONSTANTS = {"TILE_ROWS": TILE_ROWS}

_THREADS = 128
_PIECES = Each(STEP_ROWS, count=Range(1, MAX_PIECES))
_CONVOLUTION = Fields(
    taps=VECTOR, kernel_size=Range(2, 8), activation=ACTIVATION, history=FP32_STATE, bias=Maybe(VECTOR)
)


class CausalConv1dParams(Params):
    function = "causal_conv1d"
    step: StepView
    inputs: Pieces
    outs: Pieces
    taps: Vector
    bias: Vector
    history: FloatPtr  # a slot is [earlier token][channel]
    channels: I32


@kernel(ops.CausalConv1d, Fields(inputs=_PIECES, convolution=_CONVOLUTION, outs=_PIECES))
def causal_conv1d(ctx: Context, op: ops.CausalConv1d, bucket: int) -> Iterator[Launch]:
    convolution = op.convolution
    params = CausalConv1dParams(
        step=ctx.step,
        inputs=ctx.pieces(op.inputs),
        outs=ctx.pieces(op.outs),
        taps=ctx.vector(convolution.taps),
        bias=ctx.vector(convolution.bias),
        history=ctx.address(convolution.history),
        channels=convolution.channels.size,
    )
    across = ceil_div(convolution.channels.size, _THREADS)
    yield Launch(
        params,
        grid=lambda shape: (across, shape.rows // TILE_ROWS + shape.spans),
        threads=_THREADS,
        defines={"TAPS": convolution.kernel_size, "ACTIVATION": ACTIVATIONS[convolution.activation]},
    )

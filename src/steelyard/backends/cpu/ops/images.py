"""Learnt positions of patches, a tower's calibration, and the rows of images among those of text."""

from steelyard.backends.abi import I32, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import ROWS, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops


class AddTableRowsArgs(OpArgs):
    function = "op_add_table_rows"
    taps: structs.Buffer
    table: structs.Weight  # as it is stored, row after row
    x: structs.Buffer


@kernel(ops.AddTableRows, Fields(taps=TOKEN_ROWS, table=VECTOR, x=TOKEN_ROWS))
def add_table_rows(ctx: LoweringContext, op: ops.AddTableRows) -> AddTableRowsArgs:
    return AddTableRowsArgs(taps=ctx.buffer(op.taps), table=ctx.weight(op.table), x=ctx.buffer(op.x))


class PlaceImageRowsArgs(OpArgs):
    function = "op_place_image_rows"
    is_image: structs.Buffer
    features: structs.Buffer
    x: structs.Buffer
    piece: I32


@kernel(ops.PlaceImageRows, Fields(is_image=TOKEN_ROWS, features=TOKEN_ROWS, piece=ANY, x=TOKEN_ROWS))
def place_image_rows(ctx: LoweringContext, op: ops.PlaceImageRows) -> PlaceImageRowsArgs:
    is_image, features, x = ctx.buffers(tuple(op.buffers))
    return PlaceImageRowsArgs(is_image=is_image, features=features, x=x, piece=op.piece)


class CalibrateArgs(OpArgs):
    function = "op_calibrate"
    x: structs.Buffer
    out: structs.Buffer
    bias: structs.Weight
    scale: structs.Weight
    least: structs.Weight
    greatest: structs.Weight
    gain: Float


@kernel(ops.Calibrate, Fields(x=ROWS, gain=ANY, bias=Maybe(VECTOR), scale=Maybe(VECTOR), limits=Each(VECTOR), out=ROWS))
def calibrate(ctx: LoweringContext, op: ops.Calibrate) -> CalibrateArgs:
    least, greatest = op.limits or (None, None)
    return CalibrateArgs(
        x=ctx.buffer(op.x),
        out=ctx.buffer(op.out),
        bias=ctx.weight(op.bias),
        scale=ctx.weight(op.scale),
        least=ctx.weight(least),
        greatest=ctx.weight(greatest),
        gain=op.gain,
    )

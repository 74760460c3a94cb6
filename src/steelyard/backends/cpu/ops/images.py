"""Learnt positions of patches, and the rows of images among those of text."""

from steelyard.backends.abi import I32
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields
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

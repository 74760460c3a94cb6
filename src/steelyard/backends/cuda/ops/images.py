"""Learnt positions of patches, a tower's calibration, and the rows of images among those of text."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.cuda.common.accepts import ROWS_OR_OPERAND, STEP, STEP_ROWS, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, StepView, Vector, VoidPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params, block_per_row
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F32

_RESIDUAL = Rows(rows=STEP, width=VECTORIZED)
_THREADS = 128


class AddTableRowsParams(Params):
    function = "add_table_rows"
    step: StepView
    taps: ConstFloatPtr
    taps_width: I32
    table: Vector  # as it is stored, row after row
    width: I32
    x: FloatPtr


@kernel(ops.AddTableRows, Fields(taps=STEP_ROWS, table=VECTOR, x=_RESIDUAL))
def add_table_rows(ctx: Context, op: ops.AddTableRows, bucket: int) -> Iterator[Call]:
    params = AddTableRowsParams(
        step=ctx.step,
        taps=ctx.address(op.taps),
        taps_width=op.taps.width,
        table=ctx.vector(op.table),
        width=op.x.width,
        x=ctx.address(op.x),
    )
    yield Launch(params, grid=block_per_row, threads=_THREADS)


class PlaceImageRowsParams(Params):
    function = "place_image_rows"
    step: StepView
    is_image: ConstFloatPtr
    piece: ConstFloatPtr
    pitch: I32
    adds: I32
    width: I32
    x: FloatPtr


@kernel(ops.PlaceImageRows, Fields(is_image=STEP_ROWS, features=STEP_ROWS, piece=ANY, x=_RESIDUAL))
def place_image_rows(ctx: Context, op: ops.PlaceImageRows, bucket: int) -> Iterator[Call]:
    params = PlaceImageRowsParams(
        step=ctx.step,
        is_image=ctx.address(op.is_image),
        piece=ctx.address(op.features) + F32.nbytes(op.piece * op.x.width),
        pitch=op.features.width,
        adds=op.piece > 0,
        width=op.x.width,
        x=ctx.address(op.x),
    )
    yield Launch(params, grid=block_per_row, threads=_THREADS)


class CalibrateParams(Params):
    function = "calibrate"
    live_rows: ConstIntPtr
    x: Annotated[int, Pointer("const void")]
    gain: Float
    bias: Vector
    scale: Vector
    least: Vector
    greatest: Vector
    width: I32
    out: VoidPtr


@kernel(
    ops.Calibrate,
    Fields(
        x=ROWS_OR_OPERAND, gain=ANY, bias=Maybe(VECTOR), scale=Maybe(VECTOR), limits=Each(VECTOR), out=ROWS_OR_OPERAND
    ),
)
def calibrate(ctx: Context, op: ops.Calibrate, bucket: int) -> Iterator[Call]:
    least, greatest = op.limits or (None, None)
    params = CalibrateParams(
        live_rows=ctx.live_rows(op.x),
        x=ctx.address(op.x),
        gain=op.gain * ctx.precision.operand(op.x).scale,
        bias=ctx.vector(op.bias),
        scale=ctx.vector(op.scale),
        least=ctx.vector(least),
        greatest=ctx.vector(greatest),
        width=op.x.width,
        out=ctx.address(op.out),
    )
    template = (ctx.element_type(op.x), ctx.element_type(op.out))
    yield Launch(params, template=template, grid=block_per_row, threads=_THREADS)

"""Learnt positions, and pooling."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer
from steelyard.backends.cuda.common.accepts import STEP, VECTOR, VECTORIZED
from steelyard.backends.cuda.common.structs import FloatPtr, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, block_per_row, ceil_div
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, OneOf, Rows
from steelyard.spec import ops

_POOLINGS = ("cls", "lasttoken", "mean", "mean_sqrt_len_tokens", "max")

CONSTANTS = {f"POOL_{name.upper()}": number for number, name in enumerate(_POOLINGS)}

_WARPS = 4


class AddPositionsParams(Params):
    function = "add_positions"
    step: StepView
    positions: Vector  # both tables lie as they are stored, row after row
    token_types: Vector
    padding: I32
    width: I32
    x: FloatPtr


@kernel(
    ops.AddPositions, Fields(positions=VECTOR, token_types=VECTOR, padding=ANY, x=Rows(rows=STEP, width=VECTORIZED))
)
def add_positions(ctx: Context, op: ops.AddPositions, bucket: int) -> Iterator[Call]:
    params = AddPositionsParams(
        step=ctx.step,
        positions=ctx.vector(op.positions),
        token_types=ctx.vector(op.token_types),
        padding=-1 if op.padding is None else op.padding,
        width=op.x.width,
        x=ctx.address(op.x),
    )
    yield Launch(params, grid=block_per_row, threads=WARP_SIZE * _WARPS)


class PoolRowsParams(Params):
    function = "pool_rows"
    step: StepView
    x: Annotated[int, Pointer("const void")]
    width: I32
    out: FloatPtr


@kernel(ops.PoolRows, Fields(x=Rows(rows=STEP, operand=ANY, width=VECTORIZED), pooling=OneOf(*_POOLINGS), out=Rows()))
def pool_rows(ctx: Context, op: ops.PoolRows, bucket: int) -> Iterator[Call]:
    blocks = ceil_div(op.x.width, 8 * _WARPS)
    yield Launch(
        PoolRowsParams(step=ctx.step, x=ctx.address(op.x), width=op.x.width, out=ctx.address(op.out)),
        template=(ctx.element_type(op.x), _POOLINGS.index(op.pooling)),
        grid=lambda shape: (shape.rows, blocks),
        threads=WARP_SIZE * _WARPS,
    )

"""Lookups of rows: the embedding, and tables with other ids than tokens."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Pointer
from steelyard.backends.cuda.common.accepts import STEP, STEP_ROWS, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstIntPtr, FloatPtr, Matrix, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import WEIGHT_FORMATS
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, block_per_row
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.matrices import PACKED_FORMATS
from steelyard.backends.supports import ANY, Fields, Rows, Stored
from steelyard.spec import ops

TABLE = Stored([name for name, format in WEIGHT_FORMATS.items() if format.embeds], PACKED_FORMATS)


class EmbedParams(Params):
    function = "embed"
    step: StepView
    last: Annotated[int, Pointer("const ResultEntry")]  # the last step's results, for tokens that are carried
    table: Matrix
    first_token: I32  # of this rank's share of the vocabulary
    scale: Float
    out: FloatPtr


@kernel(ops.Embed, Fields(table=TABLE, out=Rows(rows=STEP, width=VECTORIZED), scale=ANY))
def embed(ctx: Context, op: ops.Embed, bucket: int) -> Iterator[Call]:
    params = EmbedParams(
        step=ctx.step,
        last=ctx.address(RESULTS),
        table=ctx.matrix(op.table),
        first_token=ctx.program.shard.first(op.table.axes[0]),
        scale=op.scale,
        out=ctx.address(op.out),
    )
    yield Launch(params, template=(ctx.decoder_type(op.table),), grid=block_per_row, threads=256)


class LookUpRowsParams(Params):
    function = "look_up_rows"
    step: StepView
    ids: ConstIntPtr
    table: Matrix
    out: FloatPtr


@kernel(ops.LookUpRows, Fields(ids=STEP_ROWS, table=Stored(TABLE.formats, width=VECTORIZED), out=STEP_ROWS))
def look_up_rows(ctx: Context, op: ops.LookUpRows, bucket: int) -> Iterator[Call]:
    yield Launch(
        LookUpRowsParams(step=ctx.step, ids=ctx.address(op.ids), table=ctx.matrix(op.table), out=ctx.address(op.out)),
        template=(ctx.decoder_type(op.table),),
        grid=lambda shape: (shape.rows, op.ids.width),
        threads=WARP_SIZE,
    )

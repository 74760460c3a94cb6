"""Look-ups of rows: the embedding, and tables with other ids than tokens."""

from steelyard.backends.abi import I32, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import DECODABLE, TOKEN_ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Stored
from steelyard.spec import ops


class EmbedArgs(OpArgs):
    function = "op_embed"
    table: structs.Weight
    out: structs.Buffer
    scale: Float
    first_token: I32  # the token of this rank's first row


@kernel(ops.Embed, Fields(table=DECODABLE, out=TOKEN_ROWS, scale=ANY))
def embed(ctx: LoweringContext, op: ops.Embed) -> EmbedArgs:
    return EmbedArgs(
        table=ctx.weight(op.table),
        out=ctx.buffer(op.out),
        scale=op.scale,
        first_token=ctx.program.shard.first(op.table.axes[0]),
    )


class LookUpRowsArgs(OpArgs):
    function = "op_look_up_rows"
    ids: structs.Buffer
    table: structs.Weight  # its first shard
    out: structs.Buffer


@kernel(ops.LookUpRows, Fields(ids=TOKEN_ROWS, table=Stored(DECODABLE.formats), out=TOKEN_ROWS))
def look_up_rows(ctx: LoweringContext, op: ops.LookUpRows) -> LookUpRowsArgs:
    return LookUpRowsArgs(ids=ctx.buffer(op.ids), table=ctx.weight(op.table), out=ctx.buffer(op.out))

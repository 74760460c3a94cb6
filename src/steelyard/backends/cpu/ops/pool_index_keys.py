"""An indexer's queries, and its keys for runs of tokens, which are means."""

from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.rope import ROPE, Rope, lower_rope
from steelyard.backends.cpu.structs import FloatPointer, OpArgs
from steelyard.backends.cpu.supports import COMPRESSED_CACHE, F32_STATE, NORM, TOKEN_ROWS
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Each, Fields, Maybe, OneOf
from steelyard.spec import ops


class PoolIndexKeysArgs(OpArgs):
    function = "op_pool_index_keys"
    queries: structs.Buffer  # whose rows begin with them
    keys: structs.Buffer  # whose rows end with them
    q_norm: structs.RmsNorm
    k_norm: structs.RmsNorm
    rope: Rope
    shifts: structs.Buffer
    run_shifts: structs.Buffer
    pending: FloatPointer  # [slot][channel]
    cache: structs.Cache
    head_weights: structs.Buffer
    q: structs.Buffer


@kernel(
    ops.PoolIndexKeys,
    Fields(
        shifts=Maybe(TOKEN_ROWS),
        run_shifts=Maybe(TOKEN_ROWS),
        projected=Each(TOKEN_ROWS, count=OneOf(1, 2)),
        q_norm=NORM,
        k_norm=NORM,
        rope=ROPE,
        pending=F32_STATE,
        cache=COMPRESSED_CACHE,
        head_weights=TOKEN_ROWS,
        q=TOKEN_ROWS,
    ),
)
def pool_index_keys(ctx: LoweringContext, op: ops.PoolIndexKeys) -> PoolIndexKeysArgs:
    return PoolIndexKeysArgs(
        queries=ctx.buffer(op.projected[0]),
        keys=ctx.buffer(op.projected[-1]),
        q_norm=ctx.norm(op.q_norm),
        k_norm=ctx.norm(op.k_norm),
        rope=lower_rope(ctx, op.rope),
        shifts=ctx.buffer(op.shifts),
        run_shifts=ctx.buffer(op.run_shifts),
        pending=ctx.address(op.pending),
        cache=ctx.cache(op.cache),
        head_weights=ctx.buffer(op.head_weights),
        q=ctx.buffer(op.q),
    )

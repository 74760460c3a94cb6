"""An indexer's queries, and its keys for runs of tokens, which are means."""

from collections.abc import Iterator

from steelyard.backends.cuda.common import entry_cache, entry_writing
from steelyard.backends.cuda.common.accepts import FP32_STATE, NORM, STEP_ROWS
from steelyard.backends.cuda.common.entry_writing import EntryRecipe
from steelyard.backends.cuda.common.structs import MAX_PIECES, ConstFloatPtr, FloatPtr, Norm, Pieces, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, Launch, Params
from steelyard.backends.gpu.rope import ROPE
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import Each, Fields, Maybe, Range
from steelyard.spec import ops


class PoolIndexKeysParams(Params):
    function = "pool_index_keys"
    step: StepView
    projected: Pieces
    q_norm: Norm
    recipe: EntryRecipe
    shifts: ConstFloatPtr
    run_shifts: ConstFloatPtr
    pending: FloatPtr
    head_weights: FloatPtr
    q: FloatPtr


@kernel(
    ops.PoolIndexKeys,
    Fields(
        shifts=Maybe(STEP_ROWS),
        run_shifts=Maybe(STEP_ROWS),
        projected=Each(STEP_ROWS, count=Range(1, MAX_PIECES)),
        q_norm=NORM,
        k_norm=NORM,
        rope=ROPE,
        pending=FP32_STATE,
        cache=entry_cache.INDEX_KEYS,
        head_weights=STEP_ROWS,
        q=STEP_ROWS,
    ),
)
def pool_index_keys(ctx: Context, op: ops.PoolIndexKeys, bucket: int) -> Iterator[Call]:
    params = PoolIndexKeysParams(
        step=ctx.step,
        projected=ctx.pieces(op.projected),
        q_norm=ctx.norm(op.q_norm),
        recipe=entry_writing.recipe(ctx, op.cache, op.k_norm, op.rope),
        shifts=ctx.address(op.shifts) if op.shifts else 0,
        run_shifts=ctx.address(op.run_shifts) if op.run_shifts else 0,
        pending=ctx.address(op.pending),
        head_weights=ctx.address(op.head_weights),
        q=ctx.address(op.q),
    )
    yield Launch(
        params,
        template=(entry_cache.cache_type(ctx, op.cache),),
        grid=lambda shape: (shape.rows, op.q.axis.parts + 1),
        threads=entry_writing.writer_threads(op.cache),
    )

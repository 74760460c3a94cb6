"""RoPE for attention to entries: on the queries, and on the one entry that a token adds to the cache."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common import entry_cache, entry_writing
from steelyard.backends.cuda.common.accepts import NORM, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.entry_cache import ANY_ENTRIES
from steelyard.backends.cuda.common.entry_writing import EntryRecipe, first_turned
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, HalfPtr, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, block_per_row, ceil_div
from steelyard.backends.gpu.rope import ROPE, Rope, lower_rope
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops, weights
from steelyard.spec import rope as spec
from steelyard.spec.ops import Buffer
from steelyard.spec.state import PagedCache

_THREADS = 512
_FEW_ROWS = 64  # up to this many, each head has a warp; with more, a warp's angles serve several heads


class QueryHeads(Struct):
    data: FloatPtr
    heads: I32
    size: I32
    first_turned: I32
    normalized: I32  # each head is first divided by its RMS
    eps: Float


class RopeAndCacheEntryParams(Params):
    function = "rope_and_cache_entry"
    step: StepView
    q: QueryHeads
    kv: ConstFloatPtr
    recipe: EntryRecipe


class RopeIndexQueriesParams(Params):
    function = "rope_index_queries"
    step: StepView
    q: QueryHeads
    rope: Rope


class TurnBackParams(Params):
    function = "turn_back"
    step: StepView
    out: HalfPtr
    heads: I32
    size: I32
    first_turned: I32
    rope: Rope


def _query_heads(ctx: Context, q: Buffer, rope: spec.Rope | None) -> QueryHeads:
    if rope is None:
        return QueryHeads()
    size = q.axis.width
    return QueryHeads(data=ctx.address(q), heads=q.axis.parts, size=size, first_turned=first_turned(rope, size))


def _head_blocks(heads: int, threads: int, bucket: int) -> int:
    return ceil_div(heads, threads // WARP_SIZE) if bucket <= _FEW_ROWS else 1


def _rope_and_cache(
    ctx: Context,
    q: QueryHeads,
    kv: Buffer,
    norm: weights.Norm | None,
    rope: spec.Rope | None,
    cache: PagedCache,
    bucket: int,
) -> Launch:
    recipe = entry_writing.recipe(ctx, cache, norm, rope)
    threads = entry_writing.writer_threads(cache)
    blocks = 1 + _head_blocks(q.heads, threads, bucket)
    return Launch(
        RopeAndCacheEntryParams(step=ctx.step, q=q, kv=ctx.address(kv), recipe=recipe),
        template=(entry_cache.cache_type(ctx, cache),),
        grid=lambda shape: (shape.rows, blocks),
        threads=threads,
    )


@kernel(ops.RopeAndCacheLatent, Fields(kv=STEP_ROWS, norm=NORM, rope=Maybe(ROPE), cache=ANY_ENTRIES, q=STEP_ROWS))
def rope_and_cache_latent(ctx: Context, op: ops.RopeAndCacheLatent, bucket: int) -> Iterator[Call]:
    yield _rope_and_cache(ctx, _query_heads(ctx, op.q, op.rope), op.kv, op.norm, op.rope, op.cache, bucket)


@kernel(ops.RopeAndCacheWindow, Fields(kv=STEP_ROWS, norm=NORM, rope=ROPE, window=ANY_ENTRIES, q=STEP_ROWS))
def rope_and_cache_window(ctx: Context, op: ops.RopeAndCacheWindow, bucket: int) -> Iterator[Call]:
    q = _query_heads(ctx, op.q, op.rope)
    q.normalized = True
    q.eps = op.norm.eps
    yield _rope_and_cache(ctx, q, op.kv, op.norm, op.rope, op.window, bucket)


@kernel(
    ops.RopeAndCacheIndexKey,
    Fields(
        k=STEP_ROWS, norm=Maybe(Fields(scale=VECTOR, bias=VECTOR, eps=ANY)), rope=ROPE, cache=ANY_ENTRIES, q=STEP_ROWS
    ),
)
def rope_and_cache_index_key(ctx: Context, op: ops.RopeAndCacheIndexKey, bucket: int) -> Iterator[Call]:
    yield _rope_and_cache(ctx, _query_heads(ctx, op.q, op.rope), op.k, op.norm, op.rope, op.cache, bucket)


@kernel(ops.RopeIndexQueries, Fields(rope=ROPE, q=STEP_ROWS))
def rope_index_queries(ctx: Context, op: ops.RopeIndexQueries, bucket: int) -> Iterator[Call]:
    params = RopeIndexQueriesParams(step=ctx.step, q=_query_heads(ctx, op.q, op.rope), rope=lower_rope(ctx, op.rope))
    blocks = _head_blocks(op.q.axis.parts, _THREADS, bucket)
    yield Launch(params, grid=lambda shape: (shape.rows, blocks), threads=_THREADS)


def turn_back(ctx: Context, out: Buffer, rope: spec.Rope) -> Launch:
    """The launch that turns each head of an operand back by its row's position."""
    params = TurnBackParams(
        step=ctx.step,
        out=ctx.address(out),
        heads=out.axis.parts,
        size=out.axis.width,
        first_turned=first_turned(rope, out.axis.width),
        rope=lower_rope(ctx, rope),
    )
    return Launch(params, template=(ctx.operand_type(out),), grid=block_per_row, threads=_THREADS)

"""RoPE, and the store into the KV cache."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.accepts import ANY_KV_CACHE, KV_CACHE, NORM, STEP_ROWS, VECTORIZED
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, KvCacheView, Norm, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.gpu.rope import ROPE, Rope, lower_rope
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import RmsNorm

_WARPS = 4
_FEW_ROWS = 64
_WARP_CHANNELS = 1024  # that a warp of a large step holds in its registers
_MOST_HEADS_PER_WARP = 8


class Heads(Struct):
    """The queries, keys or values of a step, and the norms that each head gets before and after RoPE."""

    data: FloatPtr
    count: I32  # in a row
    normed: I32
    norm: Norm  # which may have no scale
    normed_late: I32
    late_eps: Float
    offset: I32  # added to the position, where there are only queries


def _heads(ctx: Context, x: Buffer, size: int, norm: RmsNorm | None = None, late_eps: float | None = None) -> Heads:
    return Heads(
        data=ctx.address(x),
        count=x.width // size,
        normed=norm is not None,
        norm=ctx.norm(norm),
        normed_late=late_eps is not None,
        late_eps=late_eps or 0,
    )


class RopeAndCacheParams(Params):
    function = "rope_and_cache"
    step: StepView
    q: Heads
    k: Heads
    v: Heads
    rope: Rope
    shifts: ConstFloatPtr
    cache_view: KvCacheView


def _launch(params: RopeAndCacheParams, cache_type: str, head_size: int, value_size: int, bucket: int) -> Launch:
    """A small step has a warp for each head. In a large one, working out the sines for each would be the cost."""
    heads_per_warp = 1 if bucket <= _FEW_ROWS else min(ceil_div(_WARP_CHANNELS, head_size), _MOST_HEADS_PER_WARP)
    warps = sum(ceil_div(heads.count, heads_per_warp) for heads in (params.q, params.k, params.v))
    blocks = ceil_div(warps, _WARPS)
    return Launch(
        params,
        template=(cache_type, head_size, value_size, _WARPS, heads_per_warp),
        grid=lambda shape: (shape.rows, blocks),
        threads=WARP_SIZE * _WARPS,
    )


@kernel(
    ops.RopeAndCache,
    Fields(
        shifts=Maybe(STEP_ROWS),
        q=STEP_ROWS,
        k=STEP_ROWS,
        v=STEP_ROWS,
        q_norm=Maybe(NORM),
        k_norm=Maybe(NORM),
        rope=ROPE,
        cache=ANY_KV_CACHE,
        v_norm_eps=ANY,
        late_norm_eps=ANY,
    ),
)
def rope_and_cache(ctx: Context, op: ops.RopeAndCache, bucket: int) -> Iterator[Call]:
    size = op.cache.head_size
    values = _heads(ctx, op.v, op.cache.value_size)
    if op.v_norm_eps is not None:
        values.normed = True
        values.norm = Norm(eps=op.v_norm_eps)
    params = RopeAndCacheParams(
        step=ctx.step,
        q=_heads(ctx, op.q, size, op.q_norm, op.late_norm_eps),
        k=_heads(ctx, op.k, size, op.k_norm, op.late_norm_eps),
        v=values,
        rope=lower_rope(ctx, op.rope),
        shifts=ctx.address(op.shifts) if op.shifts else 0,
        cache_view=ctx.kv_cache(op.cache),
    )
    yield _launch(params, ctx.cache_type(op.cache), size, op.cache.value_size, bucket)


@kernel(ops.RopeQueries, Fields(offset=ANY, q_norm=Maybe(NORM), rope=Maybe(ROPE), q=STEP_ROWS, head_size=VECTORIZED))
def rope_queries(ctx: Context, op: ops.RopeQueries, bucket: int) -> Iterator[Call]:
    queries = _heads(ctx, op.q, op.head_size, op.q_norm)
    queries.offset = op.offset
    params = RopeAndCacheParams(
        step=ctx.step,
        q=queries,
        k=Heads(),
        v=Heads(),
        rope=lower_rope(ctx, op.rope) if op.rope else Rope(),
        shifts=0,
        cache_view=KvCacheView(),
    )
    yield _launch(params, "Fp16", op.head_size, op.head_size, bucket)


@kernel(ops.CacheStore, Fields(cache=KV_CACHE, entries=Each(STEP_ROWS, count=OneOf(2))))
def cache_store(ctx: Context, op: ops.CacheStore, bucket: int) -> Iterator[Call]:
    size = op.cache.head_size
    keys, values = (_heads(ctx, entry, size) for entry in op.entries)
    params = RopeAndCacheParams(
        step=ctx.step, q=Heads(), k=keys, v=values, rope=Rope(), shifts=0, cache_view=ctx.kv_cache(op.cache)
    )
    yield _launch(params, ctx.cache_type(op.cache), size, size, bucket)

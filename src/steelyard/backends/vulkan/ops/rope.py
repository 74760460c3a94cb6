"""RoPE, and the store into the KV cache."""

from collections.abc import Iterator
from typing import Any

from steelyard.backends.abi import I32, Float
from steelyard.backends.gpu.rope import ROPE, Rope, lower_rope
from steelyard.backends.gpu.structs import FloatPtr, KvCacheView, Norm, StepView
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf
from steelyard.backends.vulkan.common import kv_cache
from steelyard.backends.vulkan.common.accepts import NORM, STEP_ROWS
from steelyard.backends.vulkan.common.kv_cache import HEAD_SIZE, KV_CACHE
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops


class RopeAndCacheParams(Params):
    """What an op lacks is left empty."""

    function = "rope_and_cache"
    step: StepView
    q: FloatPtr
    k: FloatPtr
    v: FloatPtr
    query_heads: I32
    q_norm: Norm
    k_norm: Norm
    v_eps: Float
    late_eps: Float
    rope: Rope
    cache: KvCacheView


def _launch(ctx: Context, defines: dict[str, int], **given: Any) -> Launch:
    empty = {name: kind.ctype() for name, kind in RopeAndCacheParams.c_types.items()}
    params = RopeAndCacheParams(**empty | given | {"step": ctx.step})
    heads = params.query_heads + 2 * params.cache.heads
    size = ctx.features.subgroup_size
    switches = {"NORMS_VALUES": "v_eps" in given, "NORMS_LATE": "late_eps" in given}
    return Launch(
        params,
        grid=lambda shape: (heads, shape.rows),
        threads=size * ceil_div(defines["KEY_SIZE"] // 2, size),
        defines=defines | switches,
    )


@kernel(
    ops.RopeAndCache,
    Fields(
        q=STEP_ROWS,
        k=STEP_ROWS,
        v=STEP_ROWS,
        q_norm=Maybe(NORM),
        k_norm=Maybe(NORM),
        rope=ROPE,
        cache=KV_CACHE,
        v_norm_eps=ANY,
        late_norm_eps=ANY,
    ),
)
def rope_and_cache(ctx: Context, op: ops.RopeAndCache, bucket: int) -> Iterator[Launch]:
    epsilons = {"v_eps": op.v_norm_eps, "late_eps": op.late_norm_eps}
    yield _launch(
        ctx,
        kv_cache.defines(ctx, op.cache),
        q=ctx.address(op.q),
        k=ctx.address(op.k),
        v=ctx.address(op.v),
        query_heads=op.q.width // op.cache.head_size,
        q_norm=ctx.norm(op.q_norm),
        k_norm=ctx.norm(op.k_norm),
        rope=lower_rope(ctx, op.rope),
        cache=ctx.kv_cache(op.cache),
        **{name: eps for name, eps in epsilons.items() if eps is not None},
    )


@kernel(ops.RopeQueries, Fields(q_norm=Maybe(NORM), rope=Maybe(ROPE), q=STEP_ROWS, head_size=HEAD_SIZE))
def rope_queries(ctx: Context, op: ops.RopeQueries, bucket: int) -> Iterator[Launch]:
    yield _launch(
        ctx,
        {"CACHE_F16": 1, "KEY_SIZE": op.head_size, "VALUE_SIZE": op.head_size},
        q=ctx.address(op.q),
        query_heads=op.q.width // op.head_size,
        q_norm=ctx.norm(op.q_norm),
        rope=lower_rope(ctx, op.rope) if op.rope else Rope(),
    )


@kernel(ops.CacheStore, Fields(cache=KV_CACHE, entries=Each(STEP_ROWS, count=OneOf(2))))
def cache_store(ctx: Context, op: ops.CacheStore, bucket: int) -> Iterator[Launch]:
    k, v = map(ctx.address, op.entries)
    yield _launch(ctx, kv_cache.defines(ctx, op.cache), k=k, v=v, cache=ctx.kv_cache(op.cache))

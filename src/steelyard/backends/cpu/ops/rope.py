"""RoPE on queries and keys, fused with their norms and with the write to the KV cache."""

from typing import Annotated

from steelyard.backends.abi import I32, Bool, Float, Length, Pointer, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, OpArgs
from steelyard.backends.cpu.supports import ANY_KV_CACHE, KV_CACHE, LATENT_CACHE, NORM, TOKEN_ROWS, VECTOR, WINDOW_CACHE
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range
from steelyard.spec import ops, rope
from steelyard.spec.formats import F32
from steelyard.spec.state import PagedCache


class RopeFactors(Struct):
    frequencies: Annotated[int, Pointer("const float")]
    divisors: structs.Weight


class Rope(Struct):
    factors: Annotated[tuple[RopeFactors, ...], Length(2)]  # by a span's `long_rope`; the same twice without LongRoPE
    pairs: I32
    magnitude: Float
    interleaved: Bool


class RopeAndCacheArgs(OpArgs):
    function = "op_rope_and_cache"
    shifts: structs.Buffer  # absent unless pairs have positions of their own
    q: structs.Buffer  # absent where there is no RoPE
    k: structs.Buffer
    v: structs.Buffer
    q_norm: structs.RmsNorm
    k_norm: structs.RmsNorm
    norms_v: Bool
    v_norm_eps: Float
    norms_late: Bool
    late_norm_eps: Float
    rope: Rope
    cache: structs.Cache


ROPE = Fields(
    frequencies=ANY,
    magnitude=ANY,
    interleaved=ANY,
    divisors=Maybe(VECTOR),
    unturned=ANY,
    long=Maybe(Fields(trained_context=ANY, frequencies=ANY, divisors=Maybe(VECTOR))),
)


def lower_rope(ctx: LoweringContext, spec: rope.Rope | None) -> Rope:
    if spec is None:
        return Rope()
    pairs = len(spec.frequencies)
    sets = []
    for index, factors in enumerate(spec.factor_sets):
        frequencies = ctx.address(spec) + F32.nbytes(index * pairs)
        sets.append(RopeFactors(frequencies=frequencies, divisors=ctx.weight(factors.divisors)))
    return Rope(factors=(sets[0], sets[-1]), pairs=pairs, magnitude=spec.magnitude, interleaved=spec.interleaved)


@kernel(
    ops.RopeAndCache,
    Fields(
        shifts=Maybe(TOKEN_ROWS),
        q=TOKEN_ROWS,
        k=TOKEN_ROWS,
        v=TOKEN_ROWS,
        q_norm=Maybe(NORM),
        k_norm=Maybe(NORM),
        rope=ROPE,
        cache=ANY_KV_CACHE,
        v_norm_eps=ANY,
        late_norm_eps=ANY,
    ),
)
def rope_and_cache(ctx: LoweringContext, op: ops.RopeAndCache) -> RopeAndCacheArgs:
    return RopeAndCacheArgs(
        shifts=ctx.buffer(op.shifts),
        q=ctx.buffer(op.q),
        k=ctx.buffer(op.k),
        v=ctx.buffer(op.v),
        q_norm=ctx.norm(op.q_norm),
        k_norm=ctx.norm(op.k_norm),
        norms_v=op.v_norm_eps is not None,
        v_norm_eps=op.v_norm_eps or 0,
        norms_late=op.late_norm_eps is not None,
        late_norm_eps=op.late_norm_eps or 0,
        rope=lower_rope(ctx, op.rope),
        cache=ctx.cache(op.cache),
    )


@kernel(ops.CacheStore, Fields(cache=KV_CACHE, entries=Each(TOKEN_ROWS, count=OneOf(2))))
def cache_store(ctx: LoweringContext, op: ops.CacheStore) -> RopeAndCacheArgs:
    k, v = ctx.buffers(op.entries)
    return RopeAndCacheArgs(k=k, v=v, cache=ctx.cache(op.cache))


class RopeQueriesArgs(OpArgs):
    function = "op_rope_queries"
    q: structs.Buffer
    q_norm: structs.RmsNorm
    rope: Rope
    head_size: I32
    offset: I32


@kernel(
    ops.RopeQueries,
    Fields(offset=ANY, q=TOKEN_ROWS, q_norm=Maybe(NORM), rope=Maybe(ROPE), head_size=Range(most=MAX_HEAD_SIZE)),
)
def rope_queries(ctx: LoweringContext, op: ops.RopeQueries) -> RopeQueriesArgs:
    return RopeQueriesArgs(
        q=ctx.buffer(op.q),
        q_norm=ctx.norm(op.q_norm),
        rope=lower_rope(ctx, op.rope),
        head_size=op.head_size,
        offset=op.offset,
    )


class RopeAndCacheEntryArgs(OpArgs):
    function = "op_rope_and_cache_entry"
    q: structs.Buffer
    kv: structs.Buffer
    norm: structs.RmsNorm  # of an entry's first channels, or of all
    rope: Rope
    cache: structs.Cache
    head_size: I32  # of q
    norms_q: Bool  # with no learnt scale


def _rope_and_cache_entry(
    ctx: LoweringContext, op: ops.RopeAndCacheLatent | ops.RopeAndCacheWindow, cache: PagedCache, norms_q: bool
) -> RopeAndCacheEntryArgs:
    return RopeAndCacheEntryArgs(
        q=ctx.buffer(op.q),
        kv=ctx.buffer(op.kv),
        norm=ctx.norm(op.norm),
        rope=lower_rope(ctx, op.rope),
        cache=ctx.cache(cache),
        head_size=op.q.axis.width,
        norms_q=norms_q,
    )


@kernel(ops.RopeAndCacheLatent, Fields(kv=TOKEN_ROWS, norm=NORM, rope=Maybe(ROPE), cache=LATENT_CACHE, q=TOKEN_ROWS))
def rope_and_cache_latent(ctx: LoweringContext, op: ops.RopeAndCacheLatent) -> RopeAndCacheEntryArgs:
    return _rope_and_cache_entry(ctx, op, op.cache, norms_q=False)


@kernel(ops.RopeAndCacheWindow, Fields(kv=TOKEN_ROWS, norm=NORM, rope=ROPE, window=WINDOW_CACHE, q=TOKEN_ROWS))
def rope_and_cache_window(ctx: LoweringContext, op: ops.RopeAndCacheWindow) -> RopeAndCacheEntryArgs:
    return _rope_and_cache_entry(ctx, op, op.window, norms_q=True)


class RopeAndCacheIndexKeyArgs(OpArgs):
    function = "op_rope_and_cache_index_key"
    q: structs.Buffer
    k: structs.Buffer
    norm: structs.RmsNorm  # a layer norm is this, of values less their mean, and then the bias
    bias: structs.Weight
    rope: Rope
    cache: structs.Cache


@kernel(
    ops.RopeAndCacheIndexKey,
    Fields(
        k=TOKEN_ROWS,
        norm=Maybe(Fields(scale=VECTOR, bias=VECTOR, eps=ANY)),
        rope=ROPE,
        cache=LATENT_CACHE,
        q=TOKEN_ROWS,
    ),
)
def rope_and_cache_index_key(ctx: LoweringContext, op: ops.RopeAndCacheIndexKey) -> RopeAndCacheIndexKeyArgs:
    return RopeAndCacheIndexKeyArgs(
        q=ctx.buffer(op.q),
        k=ctx.buffer(op.k),
        norm=structs.RmsNorm(scale=ctx.weight(op.norm.scale), eps=op.norm.eps) if op.norm else structs.RmsNorm(),
        bias=ctx.weight(op.norm.bias if op.norm else None),
        rope=lower_rope(ctx, op.rope),
        cache=ctx.cache(op.cache),
    )

"""RoPE, the KV cache and grouped-query attention."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import soft_cap, softmax, unit_rms
from steelyard.backends.reference.supports import CACHE_FORMATS, FLOAT_WEIGHT, KV_CACHE, NORM, ROPE, ROWS
from steelyard.backends.supports import ANY, Cache, Each, Fields, Maybe
from steelyard.spec import ops


@kernel(
    ops.RopeAndCache,
    Fields(
        shifts=Maybe(ROWS),
        q=ROWS,
        k=ROWS,
        v=ROWS,
        q_norm=Maybe(NORM),
        k_norm=Maybe(NORM),
        rope=ROPE,
        cache=KV_CACHE,
        v_norm_eps=ANY,
        late_norm_eps=ANY,
    ),
)
def rope_and_cache(ctx: Context, op: ops.RopeAndCache) -> None:
    q = ctx.heads(op.q)
    k = ctx.norm(op.k_norm, ctx.heads(op.k))
    v = ctx.heads(op.v)
    if op.v_norm_eps is not None:
        v = unit_rms(v, op.v_norm_eps)
    for span, rows, positions in ctx.spans():
        shifted = ctx.shifted(positions, op.shifts, rows)
        q[rows] = ctx.rope(op.rope, ctx.norm(op.q_norm, q[rows]), span, shifted)
        keys = ctx.rope(op.rope, k[rows], span, shifted)
        if op.late_norm_eps is not None:
            q[rows] = unit_rms(q[rows], op.late_norm_eps)
            keys = unit_rms(keys, op.late_norm_eps)
        ctx.write_cache(op.cache, span, positions, keys, v[rows])


@kernel(ops.RopeQueries, Fields(offset=ANY, q_norm=Maybe(NORM), rope=Maybe(ROPE), q=ROWS))
def rope_queries(ctx: Context, op: ops.RopeQueries) -> None:
    q = ctx.heads(op.q)
    for span, rows, positions in ctx.spans():
        q[rows] = ctx.rope(op.rope, ctx.norm(op.q_norm, q[rows]), span, positions + op.offset)


@kernel(ops.ScaleQueries, Fields(scale=Fields(beta=ANY, period=ANY, offset=ANY), q=ROWS))
def scale_queries(ctx: Context, op: ops.ScaleQueries) -> None:
    q = ctx.rows(op.q)
    for _, rows, positions in ctx.spans():
        q[rows] *= 1 + op.scale.beta * np.log1p((positions + op.scale.offset) // op.scale.period)[:, None]


@kernel(ops.CacheStore, Fields(cache=Cache(CACHE_FORMATS, window=ANY, planes=ANY), entries=Each(ROWS)))
def cache_store(ctx: Context, op: ops.CacheStore) -> None:
    planes = [ctx.heads(plane, op.cache.heads.width) for plane in op.entries]
    for span, rows, positions in ctx.spans():
        ctx.write_cache(op.cache, span, positions, *(plane[rows] for plane in planes))


@kernel(
    ops.PagedAttention,
    Fields(
        q=ROWS,
        cache=KV_CACHE,
        scale=ANY,
        soft_cap=ANY,
        sinks=Maybe(FLOAT_WEIGHT),
        whole_span=ANY,
        chunked=ANY,
        row_scores=Maybe(Fields(distance_bias=ROWS, sinks=ROWS)),
        ahead=Maybe(ROWS),
        out=ROWS,
    ),
)
def paged_attention(ctx: Context, op: ops.PagedAttention) -> None:
    kv_heads = op.cache.heads
    window = op.cache.window or ctx.program.limits.context
    grouped = (-1, kv_heads.parts, op.q.axis.parts // kv_heads.parts)
    # Both are [KV head, query head of its group, row, channel].
    q = ctx.rows(op.q).reshape(*grouped, op.cache.head_size).transpose(1, 2, 0, 3)
    out = ctx.rows(op.out).reshape(*grouped, op.cache.value_size).transpose(1, 2, 0, 3)
    for span, rows, positions in ctx.spans():
        seen = np.arange(max(0, span.start - window + 1), positions[-1] + 1)
        keys, values = (plane.swapaxes(0, 1)[:, None] for plane in ctx.read_cache(op.cache, span, seen))
        scores = soft_cap(q[:, :, rows] @ keys.swapaxes(-1, -2) * op.scale, op.soft_cap)
        last_seen = np.full_like(positions, positions[-1]) if op.whole_span else positions
        distance = last_seen[:, None] - seen
        if own := op.row_scores:
            padded = np.pad(ctx.heads(own.distance_bias)[rows], ((0, 0), (0, 0), (0, 1)))  # with a zero for the rest
            bias = np.take_along_axis(padded, distance.clip(0, own.extent)[:, None], 2)
            scores += bias.swapaxes(0, 1).reshape(scores.shape)
        ahead = ctx.rows(op.ahead)[rows] if op.ahead else 0
        scores[..., (distance < -ahead) | (positions[:, None] - seen >= window)] = -np.inf
        if op.chunked:
            scores[..., positions[:, None] // window > seen // window] = -np.inf
        if op.sinks:
            sinks = np.broadcast_to(ctx.weight(op.sinks).reshape(kv_heads.parts, -1, 1, 1), (*scores.shape[:-1], 1))
            scores = np.concatenate([scores, sinks], -1)
        if own:
            scores = np.concatenate([scores, ctx.rows(own.sinks)[rows].T.reshape(*scores.shape[:-1], 1)], -1)
        out[:, :, rows] = softmax(scores)[..., : len(seen)] @ values

"""Grouped-query attention to chosen runs of tokens, and the keys by which an indexer chooses them."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.entries import selected, write_entries
from steelyard.backends.reference.functions import softmax
from steelyard.backends.reference.supports import CACHE_FORMATS, NORM, ROPE, ROWS, STATE
from steelyard.backends.supports import ANY, Cache, Each, Fields, Maybe, OneOf
from steelyard.spec import ops


@kernel(
    ops.PoolIndexKeys,
    Fields(
        shifts=Maybe(ROWS),
        run_shifts=Maybe(ROWS),
        projected=Each(ROWS),
        q_norm=NORM,
        k_norm=NORM,
        rope=ROPE,
        pending=STATE,
        cache=Cache(CACHE_FORMATS, planes=OneOf(1), ratio=ANY),
        head_weights=ROWS,
        q=ROWS,
    ),
)
def pool_index_keys(ctx: Context, op: ops.PoolIndexKeys) -> None:
    run = op.cache.ratio
    q, k = np.split(np.hstack([ctx.rows(buffer) for buffer in op.projected]), [op.q.width], 1)
    q = ctx.norm(op.q_norm, q.reshape(ctx.heads(op.q).shape))
    finishes = np.concatenate([(positions + 1) % run == 0 for _, _, positions in ctx.spans()])
    sums = np.empty_like(k)
    for row, pending in ctx.recur(op.pending):
        sums[row] = pending + k[row]
        pending[:] = 0 if finishes[row] else sums[row]
    for span, rows, positions in ctx.spans():
        ctx.heads(op.q)[rows] = ctx.rope(op.rope, q[rows], span, ctx.shifted(positions, op.shifts, rows))
        if len(last := positions[finishes[rows]]):
            keys = ctx.norm(op.k_norm, sums[rows][finishes[rows], None] / np.float32(run))
            first = ctx.shifted(positions + 1 - run, op.run_shifts, rows)[finishes[rows]]
            write_entries(ctx, op.cache, span, last, ctx.rope(op.rope, keys, span, first))
    ctx.rows(op.head_weights)[:] = 1


@kernel(
    ops.PagedSparseAttention,
    Fields(q=ROWS, cache=Cache(CACHE_FORMATS), topk_indices=ROWS, run=ANY, tail=ANY, scale=ANY, out=ROWS),
)
def paged_sparse_attention(ctx: Context, op: ops.PagedSparseAttention) -> None:
    kv_heads = op.cache.heads
    grouped = (-1, kv_heads.parts, op.q.axis.parts // kv_heads.parts, kv_heads.width)
    q = ctx.rows(op.q).reshape(grouped).transpose(1, 2, 0, 3)  # [KV head, query head of its group, row, channel]
    out = ctx.rows(op.out).reshape(grouped).transpose(1, 2, 0, 3)
    lists = ctx.heads(op.topk_indices).swapaxes(0, 1)
    for span, rows, positions in ctx.spans():
        past = np.arange(positions[-1] + 1)
        runs = past // op.run
        visible = np.stack([selected(each[rows], runs[-1] + 1)[:, runs] for each in lists])  # [list, row, position]
        if op.tail:
            visible |= runs == (positions[:, None] + 1) // op.run
        visible &= past <= positions[:, None]
        keys, values = (plane.swapaxes(0, 1)[:, None] for plane in ctx.read_cache(op.cache, span, past))
        scores = np.where(visible[:, None], op.scale * (q[:, :, rows] @ keys.swapaxes(-1, -2)), -np.inf)
        out[:, :, rows] = softmax(scores) @ values

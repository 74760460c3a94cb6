"""Multi-head latent attention, and the indexer that makes attention sparse."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.entries import read_entries, rope_last, selected, write_best, write_entries
from steelyard.backends.reference.functions import Floats, softmax, unit_rms
from steelyard.backends.reference.supports import CACHE_FORMATS, FLOAT_WEIGHT, NORM, ROPE, ROWS, UNROTATED_LINEAR
from steelyard.backends.supports import ANY, Cache, Each, Fields, Maybe, OneOf
from steelyard.spec import ops

_CACHE = Cache(CACHE_FORMATS, planes=OneOf(1))


@kernel(ops.RopeAndCacheLatent, Fields(kv=ROWS, norm=NORM, rope=Maybe(ROPE), cache=_CACHE, q=ROWS))
def rope_and_cache_latent(ctx: Context, op: ops.RopeAndCacheLatent) -> None:
    q = ctx.heads(op.q)
    latent, key = np.split(ctx.heads(op.kv), [op.norm.scale.elements], -1)
    kv = np.concatenate([ctx.norm(op.norm, latent), key], -1)
    for span, rows, positions in ctx.spans():
        q[rows] = rope_last(ctx, op.rope, q[rows], span, positions)
        write_entries(ctx, op.cache, span, positions, rope_last(ctx, op.rope, kv[rows], span, positions))


@kernel(
    ops.PagedLatentAttention,
    Fields(
        q=ROWS,
        cache=_CACHE,
        kv_b=Each(UNROTATED_LINEAR, count=OneOf(1, 2)),
        scale=ANY,
        topk_indices=Maybe(ROWS),
        absorbed=ROWS,
        out=ROWS,
        run=ANY,
        tail=ANY,
    ),
)
def paged_latent_attention(ctx: Context, op: ops.PagedLatentAttention) -> None:
    """Attend in the absorbed order, so that no key or value is ever made."""
    k_b, v_b = _key_and_value_matrices(ctx, op)
    _, nope_width, latent_width = k_b.shape
    q_nope, q_rope = np.split(ctx.heads(op.q).swapaxes(0, 1), [nope_width], -1)
    q = np.concatenate([q_nope @ k_b, q_rope], -1)  # [head, row, channel of an entry]
    out = ctx.heads(op.out).swapaxes(0, 1)
    for span, rows, positions in ctx.spans():
        entries, visible = read_entries(ctx, op.cache, span, positions)
        if op.topk_indices:
            runs = np.arange(len(entries)) // op.run
            in_tail = op.tail & (runs == (positions[:, None] + 1) // op.run)
            visible &= selected(ctx.rows(op.topk_indices)[rows], runs[-1] + 1)[:, runs] | in_tail
        scores = np.where(visible, op.scale * (q[:, rows] @ entries.T), np.finfo(np.float32).min)
        weights = softmax(scores) * visible  # a row that sees nothing gives zeros
        out[:, rows] = weights @ entries[:, :latent_width] @ v_b.swapaxes(1, 2)


def _key_and_value_matrices(ctx: Context, op: ops.PagedLatentAttention) -> tuple[Floats, Floats]:
    """The two halves of `kv_b`, each as [head, channel of a key or a value, channel of the latent]."""
    heads = op.q.axis.parts
    if len(op.kv_b) == 2:
        k_b, v_b = (np.stack([ctx.weight(matrix, head) for head in range(heads)]) for matrix in op.matrices)
        return k_b.swapaxes(1, 2), v_b
    kv_b = ctx.weight(op.kv_b[0].matrix).reshape(heads, -1, op.absorbed.axis.width)
    value_width = op.out.axis.width
    return kv_b[:, :-value_width], kv_b[:, -value_width:]


@kernel(
    ops.RopeAndCacheIndexKey,
    Fields(k=ROWS, norm=Maybe(Fields(scale=FLOAT_WEIGHT, bias=FLOAT_WEIGHT, eps=ANY)), rope=ROPE, cache=_CACHE, q=ROWS),
)
def rope_and_cache_index_key(ctx: Context, op: ops.RopeAndCacheIndexKey) -> None:
    q = ctx.heads(op.q)
    k = ctx.heads(op.k)
    if op.norm:
        assert op.norm.scale and op.norm.bias
        k = unit_rms(k - k.mean(-1, keepdims=True), op.norm.eps)
        k = ctx.weight(op.norm.scale) * k + ctx.weight(op.norm.bias)
    for span, rows, positions in ctx.spans():
        q[rows] = ctx.rope(op.rope, q[rows], span, positions)
        write_entries(ctx, op.cache, span, positions, ctx.rope(op.rope, k[rows], span, positions))


@kernel(
    ops.IndexerTopK,
    Fields(q=ROWS, head_weights=ROWS, cache=Cache(CACHE_FORMATS, planes=OneOf(1), ratio=ANY), topk_indices=ROWS),
)
def indexer_top_k(ctx: Context, op: ops.IndexerTopK) -> None:
    q = ctx.heads(op.q)
    head_weights = ctx.rows(op.head_weights)
    topk_indices = ctx.rows(op.topk_indices).view(np.int32)
    for span, rows, positions in ctx.spans():
        keys, visible = read_entries(ctx, op.cache, span, positions)
        # Through float64, since BLAS may round the products of equal keys differently.
        products = np.maximum(q[rows].astype(np.float64) @ keys.T, 0)
        scores = np.einsum("rh,rhe->re", head_weights[rows], products).astype(np.float32)
        write_best(scores, visible, topk_indices[rows])

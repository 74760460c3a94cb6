"""Attention over a sliding window and a compressed past, and the compressor that makes that past."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context, Indices
from steelyard.backends.reference.entries import Mask, read_entries, rope_last, selected, write_entries
from steelyard.backends.reference.functions import Floats, softmax, unit_rms
from steelyard.backends.reference.supports import CACHE_FORMATS, FLOAT_WEIGHT, NORM, ROWS, STATE, UNROTATED_LINEAR
from steelyard.backends.supports import ANY, Cache, Fields, Maybe, OneOf
from steelyard.spec import ops
from steelyard.spec.state import FixedState

_WINDOW = Cache(CACHE_FORMATS, planes=OneOf(1), window=ANY)
_COMPRESSED = Cache(CACHE_FORMATS, planes=OneOf(1), ratio=ANY)
_ROPE = Fields(frequencies=ANY, magnitude=ANY, interleaved=ANY)


@kernel(ops.RopeAndCacheWindow, Fields(kv=ROWS, norm=NORM, rope=_ROPE, window=_WINDOW, q=ROWS))
def rope_and_cache_window(ctx: Context, op: ops.RopeAndCacheWindow) -> None:
    q = ctx.heads(op.q)
    kv = ctx.norm(op.norm, ctx.heads(op.kv))
    for span, rows, positions in ctx.spans():
        q[rows] = rope_last(ctx, op.rope, unit_rms(q[rows], op.norm.eps), span, positions)
        write_entries(ctx, op.window, span, positions, rope_last(ctx, op.rope, kv[rows], span, positions))


@kernel(ops.RopeIndexQueries, Fields(rope=_ROPE, q=ROWS))
def rope_index_queries(ctx: Context, op: ops.RopeIndexQueries) -> None:
    q = ctx.heads(op.q)
    for span, rows, positions in ctx.spans():
        q[rows] = rope_last(ctx, op.rope, q[rows], span, positions)


@kernel(
    ops.Compress,
    Fields(
        kv=ROWS,
        gate=ROWS,
        position_bias=FLOAT_WEIGHT,
        norm=Maybe(NORM),
        rope=Maybe(_ROPE),
        pending=STATE,
        overlap=Maybe(STATE),
        cache=_COMPRESSED,
    ),
)
def compress(ctx: Context, op: ops.Compress) -> None:
    ratio = op.cache.ratio
    step_positions = np.concatenate([positions for _, _, positions in ctx.spans()])
    runs = _finished_runs(ctx, op, step_positions % ratio)
    if op.overlap:
        runs = _overlapped(ctx, op.overlap, runs, step_positions < ratio)
    for span, rows, positions in ctx.spans():
        finishing = [row for row in range(rows.start, rows.stop) if row in runs]
        if not finishing:
            continue
        pooled = ctx.norm(op.norm, np.stack([_pool(runs[row]) for row in finishing]))
        last = positions[(positions + 1) % ratio == 0]
        write_entries(ctx, op.cache, span, last, rope_last(ctx, op.rope, pooled[:, None], span, last + 1 - ratio))


def _pool(run: Floats) -> Floats:
    kv, gate = run.swapaxes(1, 2)  # each [channel, token]
    pooled: Floats = (softmax(gate) * kv).sum(-1)
    return pooled


def _finished_runs(ctx: Context, op: ops.Compress, offsets: Indices) -> dict[int, Floats]:
    """Each run that this step finishes, as [kv or gate, token, channel], by the row of its last token."""
    kv = ctx.rows(op.kv)
    gate = ctx.rows(op.gate) + ctx.weight(op.position_bias)[offsets]
    runs = {}
    for row, pending in ctx.recur(op.pending):
        pending[0, offsets[row]] = kv[row]
        pending[1, offsets[row]] = gate[row]
        if offsets[row] == op.cache.ratio - 1:
            runs[row] = pending.copy()
    return runs


def _overlapped(ctx: Context, overlap: FixedState, runs: dict[int, Floats], in_first_run: Mask) -> dict[int, Floats]:
    """Each run's second halves, after the first halves of the run before it."""
    joined = {}
    for row, previous in ctx.recur(overlap):
        if row in runs:
            first_halves, second_halves = np.split(runs[row], 2, -1)
            joined[row] = second_halves if in_first_run[row] else np.concatenate([previous, second_halves], 1)
            previous[:] = first_halves
    return joined


@kernel(
    ops.PagedCompressedAttention,
    Fields(
        q=ROWS,
        window=_WINDOW,
        compressed=Maybe(_COMPRESSED),
        topk_indices=Maybe(ROWS),
        sinks=FLOAT_WEIGHT,
        rope=_ROPE,
        scale=ANY,
        out=ROWS,
    ),
)
def paged_compressed_attention(ctx: Context, op: ops.PagedCompressedAttention) -> None:
    q = ctx.heads(op.q)
    out = ctx.heads(op.out)
    for span, rows, positions in ctx.spans():
        entries, visible = read_entries(ctx, op.window, span, positions)
        if op.compressed:
            past, visible_past = read_entries(ctx, op.compressed, span, positions)
            if op.topk_indices:
                visible_past &= selected(ctx.rows(op.topk_indices)[rows], len(past))
            entries = np.vstack([entries, past])
            visible = np.hstack([visible, visible_past])
        scores = np.where(visible[:, None], op.scale * (q[rows] @ entries.T), -np.inf)  # [row, head, entry]
        sinks = np.broadcast_to(ctx.weight(op.sinks)[:, None], (*scores.shape[:2], 1))
        weights = softmax(np.concatenate([scores, sinks], -1))[..., :-1]
        out[rows] = rope_last(ctx, op.rope, weights @ entries, span, -positions)


@kernel(ops.ProjectGroups, Fields(x=ROWS, linear=UNROTATED_LINEAR, out=ROWS))
def project_groups(ctx: Context, op: ops.ProjectGroups) -> None:
    x = ctx.heads(op.x, op.linear.inputs.size)
    matrices = ctx.weight(op.linear.matrix).reshape(op.linear.outputs.parts, -1, op.linear.inputs.size)
    ctx.heads(op.out)[:] = np.einsum("rgi,goi->rgo", x, matrices)

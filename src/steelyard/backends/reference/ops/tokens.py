"""From tokens to activations, and from logits to tokens."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import ROWS, STATE, TABLE
from steelyard.backends.supports import ANY, Fields, Maybe, Stored
from steelyard.spec import ops
from steelyard.spec.formats import FP8


@kernel(ops.Embed, Fields(table=TABLE, scale=ANY, out=ROWS))
def embed(ctx: Context, op: ops.Embed) -> None:
    vocabulary = op.table.axes[0]
    rows = ctx.tokens() - ctx.program.shard.first(vocabulary)
    held = (rows >= 0) & (rows < vocabulary.size)
    ctx.rows(op.out)[:] = np.where(held[:, None], op.scale * ctx.weight(op.table, rows * held), 0)


_HASH = Fields(stored_multipliers=Maybe(Stored(("I64",))), multipliers=ANY, sizes=ANY, boundary=ANY, history=STATE)


@kernel(ops.HashNgrams, Fields(rule=_HASH, ids=ROWS))
def hash_ngrams(ctx: Context, op: ops.HashNgrams) -> None:
    rule = op.rule
    stored = rule.stored_multipliers
    multipliers = ctx.backend.bytes_of(stored).view(np.int64) if stored else np.array(rule.multipliers, np.int64)
    tokens = ctx.tokens()
    starts = {rows.start for span, rows, _ in ctx.spans() if span.slots.source < 0}
    ngrams = np.empty((len(tokens), rule.length), np.int64)  # newest first
    for row, history in ctx.recur(rule.history):
        if row in starts:
            history[:] = rule.boundary
        ngrams[row] = tokens[row], *history[::-1]
        history[:] = *history[1:], tokens[row]
    earlier = ngrams[:, 1:]
    earlier[np.logical_or.accumulate(earlier == rule.boundary, 1)] = rule.boundary
    hashes = np.bitwise_xor.accumulate(ngrams * multipliers, 1)[:, 1:].repeat(rule.heads // (rule.length - 1), 1)
    sizes = np.array(rule.sizes)
    ctx.rows(op.ids).view(np.int32)[:] = hashes % sizes + sizes.cumsum() - sizes


@kernel(ops.LookUpRows, Fields(ids=ROWS, table=Stored((*TABLE.formats, FP8.name)), out=ROWS))
def look_up_rows(ctx: Context, op: ops.LookUpRows) -> None:
    ids = ctx.rows(op.ids).view(np.int32)
    rows = ctx.weight(op.table, np.unravel_index(np.maximum(ids, 0), op.table.shape[:-1]))
    ctx.heads(op.out, op.table.width)[:] = np.where(ids[..., None] < 0, np.nan, rows)


@kernel(ops.ScatterLogits, Fields(x=ROWS, offsets=Stored(("I64",)), out=ROWS))
def scatter_logits(ctx: Context, op: ops.ScatterLogits) -> None:
    tokens = np.arange(op.x.width) + ctx.backend.bytes_of(op.offsets).view(np.int64)
    are_tokens = (tokens >= 0) & (tokens < op.out.width)
    ctx.rows(op.out)[:] = ops.UNLISTED_LOGIT
    ctx.rows(op.out)[:, tokens[are_tokens]] = ctx.rows(op.x)[:, are_tokens]


@kernel(ops.Sample, Fields(logits=ROWS))
def sample(ctx: Context, op: ops.Sample) -> None:
    ctx.sampled = ctx.backend.sample(op.logits, ctx.step)

"""The ops that only drafts have."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.supports import ROWS
from steelyard.backends.sampling import sample_token
from steelyard.backends.step import SamplingParams
from steelyard.backends.supports import ANY, Fields, Stored
from steelyard.spec import ops
from steelyard.spec.formats import FLOATS

_FLOATS = Stored(FLOATS)


@kernel(ops.ConvolveBlock, Fields(x=ROWS, taps=_FLOATS, token_taps=ROWS, side=ANY, add=ANY, out=ROWS))
def convolve_block(ctx: Context, op: ops.ConvolveBlock) -> None:
    token_taps = ctx.rows(op.token_taps).reshape(-1, 2, op.kernel_size, op.groups)[:, op.side]
    taps = ctx.weight(op.taps)[op.side] + token_taps.repeat(op.x.width // op.groups, -1)
    x = ctx.rows(op.x)
    out = ctx.rows(op.out)
    if not op.add:
        out[:] = 0
    for _, rows, _ in ctx.spans():
        for lag in range(min(op.kernel_size, rows.stop - rows.start)):
            out[rows][lag:] += taps[rows][lag:, lag] * x[rows.start : rows.stop - lag]


@kernel(ops.SelectPath, Fields(hidden=ROWS, predecessors=_FLOATS, successors=_FLOATS, top_k=ANY, logits=ROWS))
def select_path(ctx: Context, op: ops.SelectPath) -> None:
    sampled: dict[int, int] = {}  # by row
    tokens = ctx.tokens()
    for output, hidden, logits in zip(ctx.step.outputs, ctx.rows(op.hidden), ctx.rows(op.logits), strict=True):
        before = sampled.get(output.row - 1, tokens[output.row - 1])
        best = np.argsort(-logits, kind="stable")[: op.top_k]
        scores = logits[best] + ctx.weight(op.successors, best) @ (ctx.weight(op.predecessors, before) * hidden)
        logits[:] = ops.UNLISTED_LOGIT
        logits[best] = scores
        sampled[output.row] = sample_token(logits, SamplingParams(output.params.temperature, key=output.params.key))


@kernel(ops.MaskClusters, Fields(scores=ROWS, tokens=Stored(("I64",)), top_k=ANY, logits=ROWS))
def mask_clusters(ctx: Context, op: ops.MaskClusters) -> None:
    clusters = ctx.backend.bytes_of(op.tokens).view(np.int64).reshape(op.scores.width, -1)
    for scores, logits in zip(ctx.rows(op.scores), ctx.rows(op.logits), strict=True):
        masked = clusters[scores < np.sort(scores)[-op.top_k]]
        logits[masked[(masked >= 0) & (masked < len(logits))]] = ops.UNLISTED_LOGIT

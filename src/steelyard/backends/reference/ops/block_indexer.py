"""The indexer that chooses blocks of tokens for each KV head."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.entries import read_entries, write_best
from steelyard.backends.reference.supports import CACHE_FORMATS, ROWS
from steelyard.backends.supports import ANY, Cache, Fields, OneOf
from steelyard.spec import ops


@kernel(
    ops.IndexerTopBlocks,
    Fields(q=ROWS, cache=Cache(CACHE_FORMATS, planes=OneOf(1)), block=ANY, local_blocks=ANY, topk_indices=ROWS),
)
def indexer_top_blocks(ctx: Context, op: ops.IndexerTopBlocks) -> None:
    q = ctx.heads(op.q)
    topk_indices = ctx.heads(op.topk_indices).view(np.int32)
    for span, rows, positions in ctx.spans():
        keys, visible = read_entries(ctx, op.cache, span, positions)
        # Through float64, since BLAS may round the products of equal keys differently.
        products = (q[rows].astype(np.float64) @ keys.T).astype(np.float32)
        products = np.where(visible[:, None], products, -np.inf)  # [row, head, key]
        scores = np.maximum.reduceat(products, np.arange(0, len(keys), op.block), -1)
        distance = positions[:, None, None] // op.block - np.arange(scores.shape[-1])
        write_best(np.where(distance < op.local_blocks, np.inf, scores), distance >= 0, topk_indices[rows])

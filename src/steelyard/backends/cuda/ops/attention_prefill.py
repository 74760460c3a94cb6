"""Prefill attention for any card."""

from steelyard.backends.cuda.common.attention import Attention, attention_of, queries_per_kv, types_of
from steelyard.backends.cuda.common.structs import KvCacheView, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, Shape, ceil_div
from steelyard.spec import ops
from steelyard.spec.formats import F16

PREFILL_THREADS = 128

CONSTANTS = {"PREFILL_THREADS": PREFILL_THREADS}


class AttentionPrefillParams(Params):
    function = "attention_prefill"
    step: StepView
    attention: Attention
    cache_view: KvCacheView


def _most_tiles(op: ops.PagedAttention, shape: Shape, tile_queries: int) -> int:
    """An upper bound on a step's `PrefillTiles`. Each span may end in one that is not full."""
    if not shape.prefill_spans:
        return 0
    return op.cache.heads.parts * (ceil_div(shape.rows * queries_per_kv(op), tile_queries) + shape.prefill_spans - 1)


def launch(ctx: Context, op: ops.PagedAttention) -> Launch:
    # These keep a block within its registers, and within the 99 KiB of shared memory that every card has.
    head_size = op.cache.head_size
    tiles = 2 if head_size <= 128 else 1  # of 16 queries, for each warp
    parts = 1 if head_size <= 256 else 2
    keys = 64 // parts

    block_queries = 16 * tiles * PREFILL_THREADS // WARP_SIZE // parts
    # The queries, keys and values, in padded rows. The kernel asserts that it agrees.
    pitch = 16 * parts * ceil_div(head_size, 16 * parts) + 8
    shared_bytes = F16.nbytes((block_queries + 2 * keys) * pitch)
    return Launch(
        AttentionPrefillParams(step=ctx.step, attention=attention_of(ctx, op), cache_view=ctx.kv_cache(op.cache)),
        template=(*types_of(ctx, op), bool(op.row_scores), op.cache.value_size, tiles, parts, keys, shared_bytes),
        grid=lambda shape: (_most_tiles(op, shape, block_queries),),
        threads=PREFILL_THREADS,
        shared_bytes=shared_bytes,
    )

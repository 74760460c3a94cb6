"""Grouped-query attention to chosen runs of tokens. Rows choose differently, so each gathers its own."""

import math
from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.buckets import buckets_up_to
from steelyard.backends.cuda.common.accepts import MAX_HEAD_SIZE, STEP_OPERAND, STEP_ROWS
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, HalfPtr, KvCacheView, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import CACHE_TYPES
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Cache, Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

GATHERED = 16  # tokens that a warp has at a time, and the most heads
MOST_SPLITS = 64  # of a list
SPLIT_EXTRA = 4  # floats after a split's channels: its largest score, its weights' sum, and padding
MERGING_WARPS = 8

CONSTANTS = {
    "GATHERED": GATHERED,
    "MOST_SPLITS": MOST_SPLITS,
    "SPLIT_EXTRA": SPLIT_EXTRA,
    "MERGING_WARPS": MERGING_WARPS,
}

_PARTIALS = "sparse attention partials"
_WARPS_WANTED = 1024  # about as many as a large card's shared memory holds


class SparseAttention(Struct):
    q: ConstFloatPtr
    cache: KvCacheView
    chosen: ConstIntPtr  # [row][list][top_k]
    lists: I32
    top_k: I32
    tail: I32
    heads: I32
    scale: Float  # to a score in base 2
    splits: I32
    partials: FloatPtr  # [row][head][split], where there are several splits
    out: HalfPtr


class AttendToRunsParams(Params):
    function = "attend_to_runs"
    step: StepView
    op: SparseAttention


class MergeListSplitsParams(Params):
    function = "merge_list_splits"
    step: StepView
    op: SparseAttention


def _groups(op: ops.PagedSparseAttention) -> int:
    """Number of a row's groups of heads. Those of a group share a KV head and a warp."""
    kv_heads = op.cache.heads.parts
    return kv_heads * ceil_div(op.q.axis.parts // kv_heads, GATHERED)


def _splits(program: Program, op: ops.PagedSparseAttention, bucket: int) -> int:
    tiles = ceil_div(min(op.most_seen, program.limits.context), GATHERED)
    return max(1, min(_WARPS_WANTED // (bucket * _groups(op)), MOST_SPLITS, tiles))


def _scratch(program: Program, op: ops.PagedSparseAttention) -> Iterator[Scratch]:
    splits = {bucket: _splits(program, op, bucket) for bucket in buckets_up_to(program.limits.rows)}
    most = max((bucket * count for bucket, count in splits.items() if count > 1), default=1)
    yield Scratch(_PARTIALS, F32.nbytes(most * op.q.axis.parts * (op.cache.head_size + SPLIT_EXTRA)))


@kernel(
    ops.PagedSparseAttention,
    Fields(
        q=STEP_ROWS,
        cache=Cache(CACHE_TYPES, head_size=Range(most=MAX_HEAD_SIZE, step=8)),
        topk_indices=STEP_ROWS,
        run=ANY,
        tail=ANY,
        scale=ANY,
        out=STEP_OPERAND,
    ),
    _scratch,
)
def paged_sparse_attention(ctx: Context, op: ops.PagedSparseAttention, bucket: int) -> Iterator[Call]:
    splits = _splits(ctx.program, op, bucket)
    heads = op.q.axis.parts
    attention = SparseAttention(
        q=ctx.address(op.q),
        cache=ctx.kv_cache(op.cache),
        chosen=ctx.address(op.topk_indices),
        lists=op.lists,
        top_k=op.top_k,
        tail=op.tail,
        heads=heads,
        scale=op.scale * math.log2(math.e),
        splits=splits,
        partials=ctx.address(_PARTIALS),
        out=ctx.address(op.out),
    )
    out_type = ctx.operand_type(op.out)
    yield Launch(
        AttendToRunsParams(step=ctx.step, op=attention),
        template=(out_type, ctx.cache_type(op.cache), op.cache.head_size, op.run),
        grid=lambda shape: (shape.rows, _groups(op), splits),
        threads=WARP_SIZE,
    )
    if splits > 1:
        yield Launch(
            MergeListSplitsParams(step=ctx.step, op=attention),
            template=(out_type, op.cache.head_size),
            grid=lambda shape: (shape.rows, heads, ceil_div(op.cache.head_size, 4 * WARP_SIZE)),
            threads=WARP_SIZE * MERGING_WARPS,
        )

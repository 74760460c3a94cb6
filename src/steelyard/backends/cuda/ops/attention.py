"""Paged attention: one kernel for decode, and one for prefill."""

import math
from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.buckets import DECODE_ATTENTION_ROWS
from steelyard.backends.cuda.common import hadamard, l2_prefetch
from steelyard.backends.cuda.common.accepts import KV_CACHE, STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import (
    ConstFloatPtr,
    FloatPtr,
    HalfPtr,
    KvCacheView,
    L2Prefetch,
    StepView,
    Vector,
    WordPtr,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.kernel import MIB, Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32
from steelyard.spec.program import Program

HEADS_PER_BLOCK = 8  # query heads in one block of the decode kernel
PARTIAL_EXTRA = 4  # floats after a split's channels: its largest score, its weights' sum, and padding
PREFILL_THREADS = 128
PREFILL_KEYS = 64  # that the prefill kernel holds in shared memory at a time

CONSTANTS = {
    "HEADS_PER_BLOCK": HEADS_PER_BLOCK,
    "PARTIAL_EXTRA": PARTIAL_EXTRA,
    "PREFILL_THREADS": PREFILL_THREADS,
    "PREFILL_KEYS": PREFILL_KEYS,
}

_SPLIT_BLOCKS = 256  # the decode kernel cuts contexts into splits while it has no more blocks than this
_MAX_SPLITS = 32
_NARROW_HEAD = 128  # wider heads take twice the registers and shared memory
_PREFETCH_BYTES = 9 * MIB  # what an H100's memory delivers during a short context's attention

_PARTIALS = "attention partials"
_COUNTERS = "attention counters"


class Scoring(Struct):
    """How a query's product with a key becomes a score in base 2: outer * product, or outer * tanh(inner * product)."""

    inner: Float
    outer: Float
    whole_span: I32  # each row sees as far as its span's last
    sinks: Vector  # one more score for each query head, in base e, whose value is zero


class ClearSplitCountersParams(Params):
    function = "clear_split_counters"
    counters: WordPtr


class AttentionDecodeParams(Params):
    function = "attention_decode"
    step: StepView
    q: ConstFloatPtr
    heads: I32
    cache_view: KvCacheView
    scoring: Scoring
    out: HalfPtr
    partials: FloatPtr
    counters: WordPtr
    gate: L2Prefetch
    up: L2Prefetch


class AttentionPrefillParams(Params):
    function = "attention_prefill"
    step: StepView
    q: ConstFloatPtr
    heads: I32
    cache_view: KvCacheView
    scoring: Scoring
    out: HalfPtr


def _scratch(program: Program, op: ops.PagedAttention) -> Iterator[Scratch]:
    """Only a launch with splits uses these, and it has at most `_SPLIT_BLOCKS` blocks."""
    yield Scratch(_PARTIALS, F32.nbytes(_SPLIT_BLOCKS * HEADS_PER_BLOCK * (op.cache.head_size + PARTIAL_EXTRA)))
    yield Scratch(_COUNTERS, 4 * _SPLIT_BLOCKS)


@kernel(
    ops.PagedAttention,
    Fields(q=STEP_ROWS, cache=KV_CACHE, scale=ANY, out=STEP_OPERAND, soft_cap=ANY, sinks=Maybe(VECTOR), whole_span=ANY),
    _scratch,
)
def paged_attention(ctx: Context, op: ops.PagedAttention, bucket: int) -> Iterator[Call]:
    if bucket > DECODE_ATTENTION_ROWS:
        yield _prefill(ctx, op)
        return
    if _is_first_in_its_pass(ctx.program, op):  # every launch leaves the counters at zero for the next
        params = ClearSplitCountersParams(counters=ctx.address(_COUNTERS))
        yield Launch(params, grid=lambda _: (1,), threads=_SPLIT_BLOCKS)
    yield _decode(ctx, op, bucket)


def _is_first_in_its_pass(program: Program, op: ops.PagedAttention) -> bool:
    for each in program.trace.passes:
        attentions = (other for other in each.ops if isinstance(other, ops.PagedAttention))
        if next(attentions, None) is op:
            return True
    return False


def _queries_per_kv(op: ops.PagedAttention) -> int:
    return op.q.axis.parts // op.cache.heads.parts


def _scoring(ctx: Context, op: ops.PagedAttention) -> Scoring:
    return Scoring(
        inner=op.scale / (op.soft_cap or 1),
        outer=(op.soft_cap or op.scale) * math.log2(math.e),
        whole_span=op.whole_span,
        sinks=ctx.vector(op.sinks),
    )


def _types(ctx: Context, op: ops.PagedAttention) -> tuple[str | int, ...]:
    """The template arguments that both kernels begin with."""
    return ctx.operand_type(op.out), ctx.cache_type(op.cache), op.cache.head_size, bool(op.soft_cap), bool(op.sinks)


@hadamard.can_fuse.register
def _blocks_hold_whole_rotations(op: ops.PagedAttention, width: int, bucket: int) -> bool:
    full_block = min(_queries_per_kv(op), HEADS_PER_BLOCK)
    last_block = _queries_per_kv(op) % HEADS_PER_BLOCK
    whole = all(heads * op.cache.head_size % width == 0 for heads in (full_block, last_block))
    return whole and bucket <= DECODE_ATTENTION_ROWS


def _decode(ctx: Context, op: ops.PagedAttention, bucket: int) -> Launch:
    warps = 8 if op.cache.head_size <= _NARROW_HEAD else 4
    groups = op.cache.heads.parts * ceil_div(_queries_per_kv(op), HEADS_PER_BLOCK)
    splits = max(1, min(_MAX_SPLITS, _SPLIT_BLOCKS // (bucket * groups)))
    gate, up = _next_mlp(ctx, op)
    params = AttentionDecodeParams(
        step=ctx.step,
        q=ctx.address(op.q),
        heads=op.q.axis.parts,
        cache_view=ctx.kv_cache(op.cache),
        scoring=_scoring(ctx, op),
        out=ctx.address(op.out),
        partials=ctx.address(_PARTIALS),
        counters=ctx.address(_COUNTERS),
        gate=gate.rows,
        up=up.rows,
    )
    return Launch(
        params,
        template=(*_types(ctx, op), warps, hadamard.fused_width(ctx, op, bucket), gate.decoder, up.decoder),
        grid=lambda shape: (splits, groups, shape.rows),
        threads=WARP_SIZE * warps,
    )


def _next_mlp(ctx: Context, op: ops.PagedAttention) -> list[l2_prefetch.Prefetch]:
    """The first rows of the next gate and up. The output projection comes before, but its loads are in flight."""
    trace = ctx.program.trace
    later = trace.ops[trace.lifetimes[op.out].stop :]
    matmul = next((each for each in later if each.matrices), None)
    if not isinstance(matmul, ops.GatedLinear):
        return [l2_prefetch.NOTHING, l2_prefetch.NOTHING]
    return [l2_prefetch.first_rows(ctx, matrix, _PREFETCH_BYTES // 2) for matrix in matmul.matrices]


def _prefill(ctx: Context, op: ops.PagedAttention) -> Launch:
    head_size = op.cache.head_size
    kv_heads = op.cache.heads.parts
    queries_per_kv = _queries_per_kv(op)
    tiles = 2 if head_size <= _NARROW_HEAD else 1
    block_queries = 16 * tiles * PREFILL_THREADS // WARP_SIZE  # a tile is 16 queries for each warp
    # The queries, keys and values, in padded rows. The kernel asserts that it agrees.
    shared_bytes = F16.nbytes((block_queries + 2 * PREFILL_KEYS) * (16 * ceil_div(head_size, 16) + 8))
    params = AttentionPrefillParams(
        step=ctx.step,
        q=ctx.address(op.q),
        heads=op.q.axis.parts,
        cache_view=ctx.kv_cache(op.cache),
        scoring=_scoring(ctx, op),
        out=ctx.address(op.out),
    )
    return Launch(
        params,
        template=(*_types(ctx, op), tiles, shared_bytes),
        grid=lambda shape: (kv_heads, ceil_div(shape.longest_span * queries_per_kv, block_queries), shape.spans),
        threads=PREFILL_THREADS,
        shared_bytes=shared_bytes,
        ragged=True,
    )

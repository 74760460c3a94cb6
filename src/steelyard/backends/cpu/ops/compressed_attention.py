"""Attention over a sliding window and a compressed past, in which one entry is every head's key and value."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.attention import PARTIALS
from steelyard.backends.cpu.ops.rope import ROPE, Rope, lower_rope
from steelyard.backends.cpu.ops.sparse_attention import SparseAttention, sparse_partials_scratch
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import COMPRESSED_CACHE, TOKEN_ROWS, VECTOR, WINDOW_CACHE
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.program import Program


class RopeIndexQueriesArgs(OpArgs):
    function = "op_rope_index_queries"
    q: structs.Buffer
    rope: Rope
    head_size: I32


@kernel(ops.RopeIndexQueries, Fields(rope=ROPE, q=TOKEN_ROWS))
def rope_index_queries(ctx: LoweringContext, op: ops.RopeIndexQueries) -> RopeIndexQueriesArgs:
    return RopeIndexQueriesArgs(q=ctx.buffer(op.q), rope=lower_rope(ctx, op.rope), head_size=op.q.axis.width)


class PagedCompressedAttentionArgs(OpArgs):
    function = "op_paged_compressed_attention"
    attention: SparseAttention
    rope: Rope


def scratch(program: Program, op: ops.PagedCompressedAttention) -> Iterator[Scratch]:
    context = program.limits.context
    recent = min(op.window.window or context, context)
    past = context // op.compressed.ratio if op.compressed else 0
    if op.topk_indices:
        past = min(past, op.topk_indices.width)
    yield sparse_partials_scratch(program, op.out.axis, recent + past)


@kernel(
    ops.PagedCompressedAttention,
    Fields(
        q=TOKEN_ROWS,
        window=WINDOW_CACHE,
        compressed=Maybe(COMPRESSED_CACHE),
        topk_indices=Maybe(TOKEN_ROWS),
        sinks=VECTOR,
        rope=ROPE,
        scale=ANY,
        out=TOKEN_ROWS,
    ),
    scratch,
)
def paged_compressed_attention(ctx: LoweringContext, op: ops.PagedCompressedAttention) -> PagedCompressedAttentionArgs:
    attention = SparseAttention(
        q=ctx.buffer(op.q),
        out=ctx.buffer(op.out),
        window=ctx.cache(op.window),
        past=ctx.cache(op.compressed) if op.compressed else structs.Cache(),
        topk_indices=ctx.buffer(op.topk_indices),
        run=1,
        scale=op.scale,
        sinks=ctx.weight(op.sinks),
        partials=ctx.address(PARTIALS),
    )
    return PagedCompressedAttentionArgs(attention=attention, rope=lower_rope(ctx, op.rope))

"""Attention to a list of entries, which each row gathers for itself. Other ops fuse it too."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Bool, Float, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.attention import PARTIAL_HEADER, PARTIALS, SPLIT_ROWS
from steelyard.backends.cpu.structs import FloatPointer, OpArgs
from steelyard.backends.cpu.supports import TOKEN_ROWS, WHOLE_KV_CACHE
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE
from steelyard.spec.weights import Axis

LIST_SEGMENT = 4 * PAGE  # entries of a row's list under one softmax maximum

CONSTANTS = {"LIST_SEGMENT": LIST_SEGMENT}


class SparseAttention(Struct):
    """A row's list is its sliding window, and then its entries of the past. Either cache may be absent."""

    q: structs.Buffer  # a head is as wide as an entry
    out: structs.Buffer  # a head takes an entry's first channels
    window: structs.Cache
    past: structs.Cache
    topk_indices: structs.Buffer  # absent where a row takes all of the past that it sees
    by_kv_head: Bool  # a row has a list for each KV head
    run: I32  # entries of the past that each index stands for
    tail: Bool  # the list ends with the entries that make no whole run yet
    chooses_unfinished: Bool  # or else those may be one of the chosen runs
    scale: Float
    sinks: structs.Weight  # a score for each head; without bytes for none
    partials: FloatPointer  # [row of SPLIT_ROWS][segment][head]


def sparse_partials_scratch(program: Program, heads: Axis, entries: int) -> Scratch:
    """Room for the partial results of lists of up to `entries`. `heads` is the axis of the output."""
    queries = min(program.limits.rows, SPLIT_ROWS) * heads.parts
    segments = -(-entries // LIST_SEGMENT)
    return Scratch(PARTIALS, F32.nbytes(queries * segments * (PARTIAL_HEADER + heads.width)))


class PagedSparseAttentionArgs(OpArgs):
    function = "op_paged_sparse_attention"
    attention: SparseAttention


def _scratch(program: Program, op: ops.PagedSparseAttention) -> Iterator[Scratch]:
    yield sparse_partials_scratch(program, op.out.axis, min(op.most_seen, program.limits.context))


@kernel(
    ops.PagedSparseAttention,
    Fields(q=TOKEN_ROWS, cache=WHOLE_KV_CACHE, topk_indices=TOKEN_ROWS, run=ANY, tail=ANY, scale=ANY, out=TOKEN_ROWS),
    _scratch,
)
def paged_sparse_attention(ctx: LoweringContext, op: ops.PagedSparseAttention) -> PagedSparseAttentionArgs:
    attention = SparseAttention(
        q=ctx.buffer(op.q),
        out=ctx.buffer(op.out),
        past=ctx.cache(op.cache),
        topk_indices=ctx.buffer(op.topk_indices),
        by_kv_head=op.lists > 1,
        run=op.run,
        tail=op.tail,
        chooses_unfinished=not op.tail,
        scale=op.scale,
        partials=ctx.address(PARTIALS),
    )
    return PagedSparseAttentionArgs(attention=attention)

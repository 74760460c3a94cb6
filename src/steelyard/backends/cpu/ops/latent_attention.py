"""Multi-head latent attention, in absorbed form."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Bool
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.attention import PARTIALS, PagedAttentionArgs, partials_scratch
from steelyard.backends.cpu.ops.sparse_attention import SparseAttention, sparse_partials_scratch
from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, OpArgs
from steelyard.backends.cpu.supports import DECODABLE, LATENT_CACHE, TOKEN_ROWS
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

QUERIES = "absorbed queries"


class PagedLatentAttentionArgs(OpArgs):
    function = "op_paged_latent_attention"
    q: structs.Buffer
    out: structs.Buffer
    k_b: structs.Weight  # [head][latent][key]
    v_b: structs.Weight  # [head][value][latent]
    fused: Bool  # both are instead the one matrix [head and (key, value)][latent]
    heads: I32
    key_size: I32
    attention: PagedAttentionArgs  # of the absorbed queries to the cached entries, which gives a latent for each head
    sparse: SparseAttention  # which takes its place where an indexer has chosen the entries


def queries_width(op: ops.PagedLatentAttention) -> int:
    return op.q.axis.parts * op.cache.head_size


def scratch(program: Program, op: ops.PagedLatentAttention) -> Iterator[Scratch]:
    if op.most_entries:
        yield sparse_partials_scratch(program, op.absorbed.axis, min(op.most_entries, program.limits.context))
    else:
        yield partials_scratch(program, op.absorbed.axis)
    yield Scratch(QUERIES, F32.nbytes(program.limits.rows * queries_width(op)))


@kernel(
    ops.PagedLatentAttention,
    Fields(
        q=TOKEN_ROWS,
        cache=LATENT_CACHE,
        kv_b=Each(Fields(matrix=DECODABLE), count=OneOf(1, 2)),
        key_size=Range(most=MAX_HEAD_SIZE),
        scale=ANY,
        topk_indices=Maybe(TOKEN_ROWS),
        absorbed=TOKEN_ROWS,
        out=TOKEN_ROWS,
        run=ANY,
        tail=ANY,
    ),
    scratch,
)
def paged_latent_attention(ctx: LoweringContext, op: ops.PagedLatentAttention) -> PagedLatentAttentionArgs:
    attention = PagedAttentionArgs(
        q=structs.Buffer(values=ctx.address(QUERIES), width=queries_width(op)),
        out=ctx.buffer(op.absorbed),
        cache=ctx.cache(op.cache),
        value_size=op.absorbed.axis.width,
        scale=op.scale,
        partials=ctx.address(PARTIALS),
    )
    sparse = SparseAttention(
        q=attention.q,
        out=attention.out,
        past=attention.cache,
        topk_indices=ctx.buffer(op.topk_indices),
        run=op.run,
        tail=op.tail,
        scale=op.scale,
        partials=attention.partials,
    )
    return PagedLatentAttentionArgs(
        q=ctx.buffer(op.q),
        out=ctx.buffer(op.out),
        k_b=ctx.weight(op.kv_b[0].matrix),
        v_b=ctx.weight(op.kv_b[-1].matrix),
        fused=len(op.kv_b) == 1,
        heads=op.q.axis.parts,
        key_size=op.key_size,
        attention=attention,
        sparse=sparse,
    )

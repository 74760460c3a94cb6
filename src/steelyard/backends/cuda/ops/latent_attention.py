"""Multi-head latent attention in absorbed form: queries go back through `kv_b`, attend, and come forward through it."""

from collections.abc import Iterator

from steelyard.backends.cuda.common import entry_attention, entry_cache
from steelyard.backends.cuda.common.accepts import DECODABLE, STEP, STEP_OPERAND, STEP_ROWS
from steelyard.backends.cuda.common.entry_attention import Attend
from steelyard.backends.cuda.common.project_heads import PerHead, project_heads
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Rows
from steelyard.spec import ops
from steelyard.spec.program import Program


def _scratch(program: Program, op: ops.PagedLatentAttention) -> Iterator[Scratch]:
    return entry_attention.scratch(program, op.absorbed.axis.width)


@kernel(
    ops.PagedLatentAttention,
    Fields(
        q=STEP_ROWS,
        cache=entry_cache.PAST,
        kv_b=Each(Fields(matrix=DECODABLE), count=OneOf(1, 2)),
        key_size=Range(step=4),
        value_size=Range(step=4),
        scale=ANY,
        topk_indices=Maybe(STEP_ROWS),
        absorbed=Rows(operand=OneOf(True), rows=STEP),
        out=STEP_OPERAND,
        run=ANY,
        tail=ANY,
    ),
    _scratch,
)
def paged_latent_attention(ctx: Context, op: ops.PagedLatentAttention, bucket: int) -> Iterator[Call]:
    """`absorbed` holds the queries and then the attended latents, both in the type in which the cache is multiplied."""
    inner = entry_cache.factor_type(ctx, op.cache)
    k_b, v_b = _halves(op)
    attend = Attend(
        op.q,
        op.absorbed,
        inner,
        op.scale,
        past=op.cache,
        chosen=op.topk_indices,
        absorbed=True,
        run=op.run,
        tail=op.tail,
    )
    yield project_heads(ctx, k_b, op.q, op.absorbed, (inner, inner), bucket)
    yield from entry_attention.launches(ctx, attend, bucket)
    yield project_heads(ctx, v_b, op.absorbed, op.out, (inner, ctx.operand_type(op.out)), bucket)


def _halves(op: ops.PagedLatentAttention) -> tuple[PerHead, PerHead]:
    """The parts of `kv_b` that make keys and values."""
    heads = op.q.axis.parts
    if len(op.matrices) == 2:
        k_b, v_b = op.matrices
        return PerHead(k_b, heads, range(op.absorbed.axis.width)), PerHead(v_b, heads, range(op.value_size))
    (kv_b,) = op.matrices
    keys = PerHead(kv_b, heads, range(op.key_size), sums_rows=True)
    return keys, PerHead(kv_b, heads, range(op.key_size, op.key_size + op.value_size))

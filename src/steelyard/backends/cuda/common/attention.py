"""What the kernels of paged attention share: their arguments, their scratch and their leading template arguments."""

import math

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, FloatType, StagedOperand, Vector, WordPtr
from steelyard.backends.cuda.context import Context
from steelyard.spec import ops

PARTIALS = "attention partials"
COUNTERS = "attention counters"
# Hopper's prefill kernel has its own, since it runs beside the decode kernel.
PREFILL_PARTIALS = "attention prefill partials"
PREFILL_COUNTERS = "attention prefill counters"


class Attention(Struct):
    """A query's product with a key becomes a score in base 2 as outer * product, or outer * tanh(inner * product)."""

    q: ConstFloatPtr
    out: StagedOperand
    heads: I32
    queries_per_kv: I32
    window: I32  # or the whole context
    chunked: I32  # the window does not slide
    whole_span: I32  # each row sees as far as its span's last
    ahead: ConstFloatPtr  # how many later rows each row sees too; or null
    inner: Float
    outer: Float
    sinks: Vector  # one more score for each query head, in base e, whose value is zero
    distance_bias: ConstFloatPtr  # with this, `sinks` are for each row too
    extent: I32
    partials: FloatPtr  # the results of a context's splits
    counters: WordPtr  # zero whenever a kernel starts or ends


def queries_per_kv(op: ops.PagedAttention) -> int:
    return op.q.axis.parts // op.cache.heads.parts


def attention_of(ctx: Context, op: ops.PagedAttention) -> Attention:
    attention = Attention(
        q=ctx.address(op.q),
        out=staged_operand.in_own_buffer(ctx, op.out),
        heads=op.q.axis.parts,
        queries_per_kv=queries_per_kv(op),
        window=op.cache.window or ctx.program.limits.context,
        chunked=op.chunked,
        whole_span=op.whole_span,
        ahead=ctx.address(op.ahead) if op.ahead else 0,
        inner=op.scale / (op.soft_cap or 1),
        outer=(op.soft_cap or op.scale) * math.log2(math.e),
        sinks=ctx.vector(op.sinks),
        partials=ctx.address(PARTIALS),
        counters=ctx.address(COUNTERS),
    )
    if own := op.row_scores:
        attention.sinks = Vector(data=ctx.address(own.sinks), type=FloatType.TYPE_FP32)
        attention.distance_bias = ctx.address(own.distance_bias)
        attention.extent = own.extent
    return attention


def types_of(ctx: Context, op: ops.PagedAttention) -> tuple[str | int, ...]:
    """The template arguments that every kernel begins with."""
    sinks = bool(op.sinks or op.row_scores)
    return ctx.operand_type(op.out), ctx.cache_type(op.cache), op.cache.head_size, bool(op.soft_cap), sinks

"""Grouped-query attention over the paged KV cache."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Bool, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import FloatPointer, OpArgs
from steelyard.backends.cpu.supports import ANY_KV_CACHE, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE
from steelyard.spec.weights import Axis

SEGMENT = 8 * PAGE  # positions under one softmax maximum
SPLIT_ROWS = 8  # in a step of up to this many rows, threads share out the segments of each row
PARTIAL_HEADER = 2  # floats before a stored partial's values: its largest score, then its sum

CONSTANTS = {"SEGMENT": SEGMENT, "SPLIT_ROWS": SPLIT_ROWS, "PARTIAL_HEADER": PARTIAL_HEADER}

PARTIALS = "attention partials"


class PagedAttentionArgs(OpArgs):
    function = "op_paged_attention"
    q: structs.Buffer
    out: structs.Buffer
    cache: structs.Cache
    value_size: I32  # the channels of a cached value that a head of `out` takes
    scale: Float
    soft_cap: Float  # 0 for none
    sinks: structs.Weight  # a score for each query head; without bytes for none
    distance_bias: structs.Buffer  # these two are absent unless rows bring their own scores
    row_sinks: structs.Buffer
    ahead: structs.Buffer  # absent unless some rows see later ones
    whole_span: Bool
    chunked: Bool
    partials: FloatPointer  # [row][query head][segment]


def partials_scratch(program: Program, heads: Axis) -> Scratch:
    """Room for the partial results of split-K. `heads` is the axis of the output."""
    queries = min(program.limits.rows, SPLIT_ROWS) * heads.parts
    segments = -(-program.limits.context // SEGMENT)
    return Scratch(PARTIALS, F32.nbytes(queries * segments * (PARTIAL_HEADER + heads.width)))


def scratch(program: Program, op: ops.PagedAttention) -> Iterator[Scratch]:
    yield partials_scratch(program, op.out.axis)


@kernel(
    ops.PagedAttention,
    Fields(
        q=TOKEN_ROWS,
        cache=ANY_KV_CACHE,
        scale=ANY,
        row_scores=Maybe(Fields(distance_bias=TOKEN_ROWS, sinks=TOKEN_ROWS)),
        ahead=Maybe(TOKEN_ROWS),
        out=TOKEN_ROWS,
        soft_cap=ANY,
        sinks=Maybe(VECTOR),
        whole_span=ANY,
        chunked=ANY,
    ),
    scratch,
)
def paged_attention(ctx: LoweringContext, op: ops.PagedAttention) -> PagedAttentionArgs:
    return PagedAttentionArgs(
        q=ctx.buffer(op.q),
        out=ctx.buffer(op.out),
        cache=ctx.cache(op.cache),
        value_size=op.cache.value_size,
        scale=op.scale,
        soft_cap=op.soft_cap or 0,
        sinks=ctx.weight(op.sinks),
        distance_bias=ctx.buffer(op.row_scores.distance_bias if op.row_scores else None),
        row_sinks=ctx.buffer(op.row_scores.sinks if op.row_scores else None),
        ahead=ctx.buffer(op.ahead),
        whole_span=op.whole_span,
        chunked=op.chunked,
        partials=ctx.address(PARTIALS),
    )

"""Paged attention: which kernels a step takes. Each has a module of its own, whose name begins with this one's."""

from collections.abc import Iterator

from steelyard.backends.cuda.buckets import DECODE_ATTENTION_ROWS
from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.common.accepts import ANY_KV_CACHE, STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.attention import COUNTERS, PARTIALS, PREFILL_COUNTERS, PREFILL_PARTIALS
from steelyard.backends.cuda.common.structs import FP8_GROUP, OperandForm
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call
from steelyard.backends.cuda.ops import attention_decode, attention_prefill, attention_prefill_wgmma, attention_schedule
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops
from steelyard.spec.program import Program


def _scratch(program: Program, op: ops.PagedAttention) -> Iterator[Scratch]:
    yield Scratch(PARTIALS, attention_decode.partials_bytes(program, op))
    if program.limits.rows > DECODE_ATTENTION_ROWS:
        yield Scratch(PREFILL_PARTIALS, attention_prefill_wgmma.partials_bytes(op))
    for counters in (COUNTERS, PREFILL_COUNTERS):
        yield Scratch(counters, 4 * attention_schedule.most_blocks(program, op))
    yield attention_schedule.scratch(program, op)


@staged_operand.can_write.register
def _heads_hold_whole_groups(op: ops.PagedAttention, ctx: Context, form: OperandForm, bucket: int) -> bool:
    group = FP8_GROUP * attention_prefill_wgmma.parts(op) if form is OperandForm.FP8_GROUPS else 32
    whole = op.cache.head_size % group == 0
    return whole and attention_prefill_wgmma.takes(ctx, op) and not ctx.program.rotation(op.out)


@kernel(
    ops.PagedAttention,
    Fields(
        q=STEP_ROWS,
        cache=ANY_KV_CACHE,
        scale=ANY,
        row_scores=Maybe(Fields(distance_bias=STEP_ROWS, sinks=STEP_ROWS)),
        ahead=Maybe(STEP_ROWS),
        out=STEP_OPERAND,
        soft_cap=ANY,
        sinks=Maybe(VECTOR),
        whole_span=ANY,
        chunked=ANY,
    ),
    _scratch,
)
def paged_attention(ctx: Context, op: ops.PagedAttention, bucket: int) -> Iterator[Call]:
    prefills = bucket > DECODE_ATTENTION_ROWS
    on_wgmma = prefills and attention_prefill_wgmma.takes(ctx, op)
    shares_sms = on_wgmma and attention_prefill_wgmma.is_16_bit(ctx)  # an 8-bit cache needs every SM to widen it
    yield from attention_schedule.launches(ctx, op, bucket, shares_sms)
    if on_wgmma:
        yield attention_prefill_wgmma.launch(ctx, op, bucket)
    elif prefills:
        yield attention_prefill.launch(ctx, op)
    yield attention_decode.launch(ctx, op, bucket, after_prefill=on_wgmma)

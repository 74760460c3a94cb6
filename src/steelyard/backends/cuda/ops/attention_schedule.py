"""The small kernel that shares a step's decode attention out among blocks, once for all the layers that are alike."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer
from steelyard.backends.cuda.buckets import DECODE_ATTENTION_ROWS, bucket_of
from steelyard.backends.cuda.common.attention import PREFILL_COUNTERS, Attention, attention_of, queries_per_kv
from steelyard.backends.cuda.common.structs import BytePtr, KvCacheView, StepView, WordPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.program import Program

GROUP_QUERIES = 8  # that a block attends for at a time
WARPS_PER_SM = 16
SCHEDULE_BYTES = 128  # of one block's

_MOST_SMS = 144  # that are used; more would add nothing to what memory delivers
_FEW_CONTEXTS = 256  # of a row and a KV head: about one for each large block

CONSTANTS = {"GROUP_QUERIES": GROUP_QUERIES, "SCHEDULE_BYTES": SCHEDULE_BYTES}


class ScheduleAttentionParams(Params):
    function = "schedule_attention"
    step: StepView
    attention: Attention
    cache: KvCacheView
    every_span: I32  # the decode kernel takes the prefill spans too
    shared_sms: I32  # that prefill and decode may share out, or 0
    schedules: BytePtr
    prefill_blocks: Annotated[int, Pointer("int")]
    prefill_counters: WordPtr


def team_warps(op: ops.PagedAttention) -> int:
    """The warps that take one tile together. Each has registers for 128 channels."""
    head_size = op.cache.head_size
    return 1 if head_size <= 128 else 2 if head_size <= 256 else 4


def has_few_contexts(op: ops.PagedAttention, bucket: int) -> bool:
    return bucket * op.cache.heads.parts <= _FEW_CONTEXTS


def block_warps(op: ops.PagedAttention, bucket: int) -> int:
    """Large blocks split a few contexts least. Small ones are better for many, since a block idles between two."""
    return 8 if has_few_contexts(op, bucket) else min(8, 4 * team_warps(op))


def num_blocks(op: ops.PagedAttention, bucket: int, num_sms: int = _MOST_SMS) -> int:
    return min(num_sms, _MOST_SMS) * WARPS_PER_SM // block_warps(op, bucket)


def most_blocks(program: Program, op: ops.PagedAttention) -> int:
    return num_blocks(op, bucket_of(program.limits.rows))


def scratch(program: Program, op: ops.PagedAttention) -> Scratch:
    """The region of an op's schedules. It is named by all that decides them, so that like layers share it."""
    cache = op.cache
    heads = (cache.heads.parts, queries_per_kv(op), cache.head_size)
    mask = (cache.window, cache.rolls(program.limits), op.chunked, op.whole_span, bool(op.ahead))
    return Scratch(f"attention schedule {heads} {mask}", most_blocks(program, op) * SCHEDULE_BYTES + 4)


def prefill_blocks(ctx: Context, op: ops.PagedAttention) -> int:
    """The address of the word after the schedules: how many blocks the prefill kernel is to use, or 0 for all."""
    region = scratch(ctx.program, op)
    return ctx.address(region.name) + region.nbytes - 4


def launches(ctx: Context, op: ops.PagedAttention, bucket: int, shares_sms: bool) -> Iterator[Launch]:
    """The launch that makes an op's schedules, unless an earlier op of its pass has made them."""
    if not _is_first_of_its_kind(ctx.program, op):
        return
    params = ScheduleAttentionParams(
        step=ctx.step,
        attention=attention_of(ctx, op),
        cache=ctx.kv_cache(op.cache),
        every_span=bucket <= DECODE_ATTENTION_ROWS,
        shared_sms=min(ctx.num_sms, _MOST_SMS) if shares_sms else 0,
        prefill_blocks=prefill_blocks(ctx, op),
        prefill_counters=ctx.address(PREFILL_COUNTERS),
        schedules=ctx.address(scratch(ctx.program, op).name),
    )
    blocks = num_blocks(op, bucket, ctx.num_sms)
    least_chunk = 2 * block_warps(op, bucket) // team_warps(op)  # two tiles for each team
    yield Launch(params, template=(least_chunk,), grid=lambda _: (blocks,), threads=WARP_SIZE)


def _is_first_of_its_kind(program: Program, op: ops.PagedAttention) -> bool:
    kind = scratch(program, op)
    for each in program.trace.passes:
        alike = (
            other for other in each.ops if isinstance(other, ops.PagedAttention) and scratch(program, other) == kind
        )
        if next(alike, None) is op:
            return True
    return False

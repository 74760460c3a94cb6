"""The small kernel that shares a step's decode attention out among blocks, once for all the layers that are alike."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.buckets import DECODE_ATTENTION_ROWS
from steelyard.backends.cuda.common.attention import NUM_COUNTERS, Attention, attention_of, queries_per_kv
from steelyard.backends.cuda.common.structs import BytePtr, KvCacheView, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.program import Program

GROUP_QUERIES = 8  # that a block attends for at a time
DECODE_WARPS = 8
BLOCKS_PER_SM = 2
MOST_BLOCKS = NUM_COUNTERS  # each has a counter
SCHEDULE_BYTES = 128  # of one block's

CONSTANTS = {"GROUP_QUERIES": GROUP_QUERIES, "SCHEDULE_BYTES": SCHEDULE_BYTES}


class ScheduleAttentionParams(Params):
    function = "schedule_attention"
    step: StepView
    attention: Attention
    cache: KvCacheView
    every_span: I32  # the decode kernel takes the prefill spans too
    schedules: BytePtr


def num_blocks(ctx: Context) -> int:
    return min(BLOCKS_PER_SM * ctx.num_sms, MOST_BLOCKS)


def team_warps(op: ops.PagedAttention) -> int:
    """The warps that take one tile together. Each has registers for 128 channels."""
    head_size = op.cache.head_size
    return 1 if head_size <= 128 else 2 if head_size <= 256 else 4


def scratch(program: Program, op: ops.PagedAttention) -> Scratch:
    """The region of an op's schedules. It is named by all that decides them, so that like layers share it."""
    cache = op.cache
    heads = (cache.heads.parts, queries_per_kv(op), team_warps(op))
    mask = (cache.window, cache.rolls(program.limits), op.chunked, op.whole_span)
    return Scratch(f"attention schedule {heads} {mask}", MOST_BLOCKS * SCHEDULE_BYTES)


def launches(ctx: Context, op: ops.PagedAttention, bucket: int) -> Iterator[Launch]:
    """The launch that makes an op's schedules, unless an earlier op of its pass has made them."""
    if not _is_first_of_its_kind(ctx.program, op):
        return
    params = ScheduleAttentionParams(
        step=ctx.step,
        attention=attention_of(ctx, op),
        cache=ctx.kv_cache(op.cache),
        every_span=bucket <= DECODE_ATTENTION_ROWS,
        schedules=ctx.address(scratch(ctx.program, op).name),
    )
    blocks = num_blocks(ctx)
    least_chunk = 2 * DECODE_WARPS // team_warps(op)  # two tiles for each team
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

"""Decode attention: split-KV, on a fixed grid whose blocks share out the step's contexts among themselves."""

from steelyard.backends.abi import I32
from steelyard.backends.cuda.buckets import DECODE_ATTENTION_ROWS, HOPPER_SMALL_M_ROWS
from steelyard.backends.cuda.common import hadamard, l2_prefetch, staged_operand
from steelyard.backends.cuda.common.attention import Attention, attention_of, queries_per_kv, types_of
from steelyard.backends.cuda.common.structs import ConstBytePtr, KvCacheView, L2Prefetch, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params
from steelyard.backends.cuda.ops import attention_schedule, matvec
from steelyard.backends.cuda.ops.attention_schedule import GROUP_QUERIES, WARPS_PER_SM
from steelyard.backends.cuda.ops.matvec_stages import leading_matmuls
from steelyard.backends.kernel import MIB
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

PARTIAL_EXTRA = 4  # floats after a split's channels: its largest score, its weights' sum, and padding

CONSTANTS = attention_schedule.CONSTANTS | {"WARPS_PER_SM": WARPS_PER_SM, "PARTIAL_EXTRA": PARTIAL_EXTRA}

_PREFETCH_BYTES = 9 * MIB  # what an H100's memory delivers during a short context's attention


class AttentionDecodeParams(Params):
    function = "attention_decode"
    step: StepView
    attention: Attention
    cache_view: KvCacheView
    schedules: ConstBytePtr
    after_prefill: I32  # where a step has prefill spans, Hopper's kernel for them comes just before
    gate: L2Prefetch
    up: L2Prefetch


def partials_bytes(program: Program, op: ops.PagedAttention) -> int:
    """A block may share two contexts with its neighbours: its first and its last."""
    blocks = attention_schedule.most_blocks(program, op)
    return F32.nbytes(2 * blocks * GROUP_QUERIES * (op.cache.value_size + PARTIAL_EXTRA))


@hadamard.can_fuse.register
def _blocks_hold_whole_rotations(op: ops.PagedAttention, width: int, bucket: int) -> bool:
    full_group = min(queries_per_kv(op), GROUP_QUERIES)
    last_group = queries_per_kv(op) % GROUP_QUERIES
    whole = all(heads * op.cache.value_size % width == 0 for heads in (full_group, last_group))
    return whole and bucket <= DECODE_ATTENTION_ROWS


def launch(ctx: Context, op: ops.PagedAttention, bucket: int, after_prefill: bool) -> Launch:
    every_span = bucket <= DECODE_ATTENTION_ROWS
    blocks = attention_schedule.num_blocks(op, bucket, ctx.num_sms)
    warps = attention_schedule.block_warps(op, bucket)
    gate, up = _next_mlp(ctx, op, bucket)
    params = AttentionDecodeParams(
        step=ctx.step,
        attention=attention_of(ctx, op),
        cache_view=ctx.kv_cache(op.cache),
        schedules=ctx.address(attention_schedule.scratch(ctx.program, op).name),
        after_prefill=after_prefill,
        gate=gate.rows,
        up=up.rows,
    )
    rotation = hadamard.fused_width(ctx, op, bucket)
    form = staged_operand.held_form(ctx, op.out, bucket)
    return Launch(
        params,
        template=(
            *types_of(ctx, op),
            bool(op.row_scores),
            op.cache.value_size,
            warps,
            attention_schedule.team_warps(op),
            rotation,
            form,
            gate.decoder,
            up.decoder,
        ),
        grid=lambda shape: (blocks if every_span or shape.decode_rows else 0,),
        threads=WARP_SIZE * warps,
        # Loads in flight need room in L1, and Hopper's matmul leaves it almost none.
        blocks_per_sm=WARPS_PER_SM // warps if ctx.hopper and bucket > HOPPER_SMALL_M_ROWS else 0,
    )


def _next_mlp(ctx: Context, op: ops.PagedAttention, bucket: int) -> list[l2_prefetch.Prefetch]:
    """The first rows of the next gate and up. The output projection comes before, but its loads are in flight."""
    trace = ctx.program.trace
    later = trace.ops[trace.lifetimes[op.out].stop :]
    first = next((index for index, each in enumerate(later) if each.matrices), len(later))
    work = leading_matmuls(ctx, later[first:])
    if not attention_schedule.has_few_contexts(op, bucket) or not work or not work.gate:
        return [l2_prefetch.NOTHING, l2_prefetch.NOTHING]
    reader = max((index for index in trace.lifetimes[op.out] if trace.ops[index].matrices), default=-1)
    if bucket == 1 and matvec.chain_of(ctx, trace.ops[reader:]):  # which fetches them itself
        return [l2_prefetch.NOTHING, l2_prefetch.NOTHING]
    return [l2_prefetch.first_rows(ctx, matrix, _PREFETCH_BYTES // 2) for matrix in work.matmuls[0].matrices]

"""Prefill attention on Hopper."""

from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.common.attention import (
    PREFILL_COUNTERS,
    PREFILL_PARTIALS,
    Attention,
    attention_of,
    types_of,
)
from steelyard.backends.cuda.common.structs import ConstIntPtr, KvCacheView, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.cuda.ops import attention_schedule
from steelyard.backends.cuda.tensor_map import TensorMap, tensor_map
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, F32
from steelyard.spec.state import PAGE

SLAB = 64  # channels in a swizzled row of shared memory
WGMMA_THREADS = 3 * 128  # a warpgroup that loads, and two that multiply
WGMMA_SHARED_BYTES = 227 * 1024  # all that a block may have

CONSTANTS = {"SLAB": SLAB, "WGMMA_THREADS": WGMMA_THREADS, "WGMMA_SHARED_BYTES": WGMMA_SHARED_BYTES}

_MOST_BLOCKS = 132  # the SMs of the largest such card


class AttentionPrefillWgmmaParams(Params):
    function = "attention_prefill_wgmma"
    pages: TensorMap
    step: StepView
    attention: Attention
    cache_view: KvCacheView
    wanted_blocks: ConstIntPtr


def takes(ctx: Context, op: ops.PagedAttention) -> bool:
    return ctx.hopper and op.cache.head_size >= SLAB and not op.row_scores and not op.cache.narrow_values


def parts(op: ops.PagedAttention) -> int:
    """Into how many parts a head's channels are cut. A consumer has registers for 256."""
    return ceil_div(op.cache.head_size, 256)


def partials_bytes(op: ops.PagedAttention) -> int:
    """Each of a block's 128 rows of sums, with 8 floats of softmax beside it."""
    channels = SLAB * ceil_div(op.cache.head_size, SLAB * parts(op))
    return F32.nbytes(_MOST_BLOCKS * 128 * (channels + 8)) if op.cache.head_size >= SLAB else 0


def is_16_bit(ctx: Context) -> bool:
    return ctx.program.cache_format in (F16, BF16)


def _pages(ctx: Context, op: ops.PagedAttention) -> TensorMap:
    """A 16-bit cache as [page, plane and head][place][channel]. The kernel copies an 8-bit one's pages whole."""
    if not is_16_bit(ctx):
        return TensorMap()
    head_size = op.cache.head_size
    slices = op.cache.nbytes(F16, ctx.program.limits) // F16.nbytes(PAGE * head_size)
    return tensor_map(ctx.address(op.cache), 2, shape=(head_size, PAGE, slices), box=(SLAB, PAGE, 1), swizzle=2 * SLAB)


def launch(ctx: Context, op: ops.PagedAttention, bucket: int) -> Launch:
    """Each block has two counters, which is no more than the decode kernel has for each SM."""
    cluster = 2 if is_16_bit(ctx) else 1  # sharing reads of L2 saves power, and power sets the clock
    blocks = min(ctx.num_sms, _MOST_BLOCKS) // cluster * cluster
    attention = attention_of(ctx, op)
    attention.partials = ctx.address(PREFILL_PARTIALS)
    attention.counters = ctx.address(PREFILL_COUNTERS)
    params = AttentionPrefillWgmmaParams(
        pages=_pages(ctx, op),
        step=ctx.step,
        attention=attention,
        cache_view=ctx.kv_cache(op.cache),
        wanted_blocks=attention_schedule.prefill_blocks(ctx, op),
    )
    return Launch(
        params,
        template=(*types_of(ctx, op), parts(op), cluster, staged_operand.held_form(ctx, op.out, bucket)),
        grid=lambda shape: (blocks if shape.prefill_spans else 0,),
        threads=WGMMA_THREADS,
        shared_bytes=WGMMA_SHARED_BYTES,
        cluster=cluster,
    )

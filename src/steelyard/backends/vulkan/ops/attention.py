"""Paged attention: which kernels a step takes, and those that need no cooperative matrices."""

from collections.abc import Callable, Iterator
from enum import IntEnum

from steelyard.backends.abi import I32
from steelyard.backends.gpu.graph_shapes import SHORT_CONTEXT, SHORT_ROWS
from steelyard.backends.gpu.structs import FloatPtr
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.backends.vulkan.common import attention
from steelyard.backends.vulkan.common.accepts import STEP_ROWS, VECTOR
from steelyard.backends.vulkan.common.attention import Attention, Tile, query_heads
from steelyard.backends.vulkan.common.kv_cache import KV_CACHE, OCTET
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, Shape, ceil_div
from steelyard.backends.vulkan.ops import attention_matrices
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE

PARTIALS = "attention's splits"

MOST_SPLITS = 64  # of one row's context


class Way(IntEnum):
    """How `attend` shares out its work. See attention.slang."""

    PREFILL = 0
    SPLIT = 1
    WHOLE = 2


CONSTANTS = {"MOST_SPLITS": MOST_SPLITS} | {way.name: way.value for way in Way}

_TEAM = 8  # lanes, as in team.slang
_FEW_ROWS = 16  # up to which every row attends alone, as if it decoded
_PREFILL_QUERIES = 8  # whose sums a thread holds
_SPLIT_QUERIES = 4  # fewer, since more workgroups then hide one another's waits
_MOST_VALUES = 256  # channels of a workgroup, so that it has no more threads than that; several share a larger head
_WHOLE_THREADS = 512
_MOST_CREWS = 8
_WORKGROUPS_A_UNIT = 3  # that keep memory busy
_MOST_WORKGROUPS = 512  # that splits are planned for, on any device


class AttendParams(Params):
    function = "attend"
    op: Attention
    partials: FloatPtr  # [slot][head], each with its weighted values, their weights' sum, their peak score and padding
    slots: I32  # that the rows' splits share
    every_row: I32  # is taken, and not only those that decode


class MergeSplitsParams(Params):
    function = "merge_splits"
    op: Attention
    partials: FloatPtr
    slots: I32
    every_row: I32


def _slots(op: ops.PagedAttention, rows: int, workgroups: int) -> int:
    wanted = ceil_div(workgroups, Tile(op, _SPLIT_QUERIES).across)
    return max(rows, min(wanted, rows * MOST_SPLITS))


def _scratch(program: Program, op: ops.PagedAttention) -> Iterator[Scratch]:
    limits = program.limits
    slots = _slots(op, min(limits.rows, max(limits.outputs, _FEW_ROWS)), _MOST_WORKGROUPS)
    yield Scratch(PARTIALS, F32.nbytes(slots * query_heads(op) * (op.cache.value_size + 4)))


@kernel(
    ops.PagedAttention,
    Fields(q=STEP_ROWS, cache=KV_CACHE, scale=ANY, out=STEP_ROWS, soft_cap=ANY, sinks=Maybe(VECTOR), chunked=ANY),
    _scratch,
)
def paged_attention(ctx: Context, op: ops.PagedAttention, bucket: int) -> Iterator[Launch]:
    if bucket > _FEW_ROWS:
        yield attention_matrices.launch(ctx, op) or _plain_prefill(ctx, op)
        yield from _split(ctx, op, bucket, lambda shape: shape.decode_rows)
    elif bucket > SHORT_ROWS:
        yield from _split(ctx, op, bucket, lambda shape: shape.rows)
    elif ctx.kv_cache(op.cache).window <= SHORT_CONTEXT:
        yield _whole(ctx, op, lambda shape: shape.rows)
    else:
        yield _whole(ctx, op, lambda shape: shape.rows if shape.is_short else 0)
        yield from _split(ctx, op, bucket, lambda shape: 0 if shape.is_short else shape.rows)


def _threads(ctx: Context, op: ops.PagedAttention, tile: Tile) -> int:
    """A team for each octet of a value and for each query, in whole pages and subgroups."""
    teams = max(min(op.cache.value_size, _MOST_VALUES) // OCTET, tile.rows * tile.heads)
    step = max(PAGE, ctx.features.subgroup_size)
    return step * ceil_div(_TEAM * teams, step)


def _parts(op: ops.PagedAttention) -> int:
    return ceil_div(op.cache.value_size, _MOST_VALUES)


def _plain_prefill(ctx: Context, op: ops.PagedAttention) -> Launch:
    tile = Tile(op, _PREFILL_QUERIES)
    params = AttendParams(op=attention.view(ctx, op), partials=0, slots=0, every_row=False)
    return Launch(
        params,
        tile.prefill_grid(_parts(op)),
        _threads(ctx, op, tile),
        tile.defines(ctx) | {"WAY": Way.PREFILL, "CREWS": 1},
    )


def _whole(ctx: Context, op: ops.PagedAttention, rows: Callable[[Shape], int]) -> Launch:
    """For short contexts, where the cost is latency: one launch, in which each thread has little to do."""
    tile = Tile(op, 1)
    crew = _threads(ctx, op, tile)
    crews = min(min(_WHOLE_THREADS, ctx.features.max_threads) // crew, _MOST_CREWS)
    return Launch(
        AttendParams(op=attention.view(ctx, op), partials=0, slots=0, every_row=True),
        grid=lambda shape: (_parts(op), tile.across, rows(shape)),
        threads=crews * crew,
        defines=tile.defines(ctx) | {"WAY": Way.WHOLE, "CREWS": crews},
    )


def _split(ctx: Context, op: ops.PagedAttention, bucket: int, rows: Callable[[Shape], int]) -> Iterator[Launch]:
    every_row = bucket <= _FEW_ROWS
    limits = ctx.program.limits
    tile = Tile(op, _SPLIT_QUERIES, one_row=True)
    workgroups = min(_WORKGROUPS_A_UNIT * ctx.features.compute_units, _MOST_WORKGROUPS)
    slots = _slots(op, min(bucket, limits.rows if every_row else limits.outputs), workgroups)
    given = {"op": attention.view(ctx, op), "partials": ctx.address(PARTIALS), "slots": slots, "every_row": every_row}
    defines = tile.defines(ctx) | {"WAY": Way.SPLIT, "CREWS": 1}
    yield Launch(
        AttendParams(**given),
        grid=lambda shape: (_parts(op), tile.across, slots if rows(shape) else 0),
        threads=_threads(ctx, op, tile),
        defines=defines,
        overlaps=not every_row,
    )
    yield Launch(
        MergeSplitsParams(**given),
        grid=lambda shape: (_parts(op), query_heads(op), rows(shape)),
        threads=_threads(ctx, op, tile),
        defines=defines,
    )

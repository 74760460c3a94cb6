"""Attention to entries that every head shares: latent, sparse and compressed attention, in decode and in prefill."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from steelyard.backends.cuda.common import entry_attention_hopper as hopper
from steelyard.backends.cuda.common import entry_cache, entry_lists
from steelyard.backends.cuda.common.entry_lists import ENTRY_THREADS, ROW_SPLITS_BYTES, EntryAttention
from steelyard.backends.cuda.common.structs import StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch
from steelyard.spec.formats import F16, F32
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import MAX_COUNT, Weight

CONSTANTS = entry_lists.CONSTANTS

_FEW_ROWS = 64  # a step of up to this many is taken to be decoding, with few rows in a span
_FEW_QUERIES = 16  # of the smallest tile, of which two blocks fit on an SM
_SPLIT_QUERIES = 132 * 64  # the most partial results: those of a tile of 64 queries on each SM of an H100
_MERGE_ROWS = 64  # past this many, a merging block looks at several
_MERGE_BLOCKS = 1024

_PARTIALS = "entry attention partials"
_LOG_WEIGHTS = "entry attention weights"
_ROW_SPLITS = "entry attention splits"


class AttendToEntriesParams(Params):
    function = "attend_to_entries"
    step: StepView
    op: EntryAttention


class MergeEntrySplitsParams(Params):
    function = "merge_entry_splits"
    step: StepView
    op: EntryAttention


@dataclass(frozen=True)
class Attend:
    """One attention to a window and then a past, of which either may be absent."""

    q: Buffer
    out: Buffer
    out_type: str
    scale: float
    window: PagedCache | None = None
    past: PagedCache | None = None
    chosen: Buffer | None = None
    sinks: Weight | None = None
    absorbed: bool = False  # the first channels of each query are in `out`
    run: int = 1  # entries that each of `chosen` stands for
    tail: bool = False  # the entries that make no whole run yet follow them

    @property
    def cache(self) -> PagedCache:
        """The past, or else the window. Their entries are alike."""
        cache = self.past or self.window
        assert cache
        return cache


def scratch(program: Program, values: int) -> Iterator[Scratch]:
    yield Scratch(_PARTIALS, F16.nbytes(_SPLIT_QUERIES * values))
    yield Scratch(_LOG_WEIGHTS, F32.nbytes(_SPLIT_QUERIES))
    yield Scratch(_ROW_SPLITS, ROW_SPLITS_BYTES * program.limits.rows)


def launches(ctx: Context, attend: Attend, bucket: int) -> Iterator[Launch]:
    heads = attend.q.axis.parts
    values = attend.out.axis.width
    rows_share = not attend.window and not attend.chosen
    queries = _FEW_QUERIES
    if heads > _FEW_QUERIES or (rows_share and bucket > _FEW_ROWS):
        queries = hopper.QUERIES if ctx.hopper and values == hopper.VALUES else 2 * _FEW_QUERIES
    tile_heads = min(heads, queries) if rows_share else queries
    tile_rows = queries // tile_heads
    groups = ceil_div(heads, tile_heads)
    resident = ctx.num_sms * (2 if queries == _FEW_QUERIES else 1)
    wave = min(resident, _SPLIT_QUERIES // queries) // groups

    def grid(shape: Shape) -> tuple[int]:
        tiles = min(shape.rows, shape.rows // tile_rows + shape.spans)
        return ((tiles + wave) * groups,)

    op = _arguments(ctx, attend, wave)
    cache_type = entry_cache.cache_type(ctx, attend.cache)
    sizes = f"{values}, {attend.q.axis.width}, {int(attend.absorbed)}, {queries}, {tile_heads}, {attend.run}"
    tile = f"EntryTile<{attend.out_type}, {cache_type}, {sizes}>"
    if queries == hopper.QUERIES:
        params: Params = hopper.AttendToEntriesWgmmaParams(step=ctx.step, op=op)
        shared_bytes = hopper.shared_bytes(attend.cache.head_size)
    else:
        params = AttendToEntriesParams(step=ctx.step, op=op)
        shared_bytes = _shared_bytes(attend.cache.head_size, queries)
    yield Launch(params, template=(tile, shared_bytes), grid=grid, threads=ENTRY_THREADS, shared_bytes=shared_bytes)

    def merge_grid(shape: Shape) -> tuple[int, int]:
        row_blocks = max(min(shape.rows, _MERGE_ROWS), ceil_div(shape.rows, WARP_SIZE))
        return min(heads, ceil_div(_MERGE_BLOCKS, row_blocks)), row_blocks

    template = (attend.out_type, ctx.cache_type(attend.cache), values, queries, tile_heads)
    yield Launch(
        MergeEntrySplitsParams(step=ctx.step, op=op), template=template, grid=merge_grid, threads=ENTRY_THREADS
    )


def _arguments(ctx: Context, attend: Attend, wave: int) -> EntryAttention:
    op = EntryAttention(
        q=ctx.address(attend.q),
        out=ctx.address(attend.out),
        heads=attend.q.axis.parts,
        scale=attend.scale * math.log2(math.e),
        sinks=ctx.vector(attend.sinks),
        tail=attend.tail,
        wave=wave,
        partials=ctx.address(_PARTIALS),
        log_weights=ctx.address(_LOG_WEIGHTS),
        row_splits=ctx.address(_ROW_SPLITS),
    )
    if attend.window:
        op.window = ctx.kv_cache(attend.window)
    if attend.past:
        op.past = ctx.kv_cache(attend.past)
        op.most_past = MAX_COUNT
    if attend.chosen:
        op.chosen = ctx.address(attend.chosen)
        op.most_past = attend.chosen.width
    return op


def _shared_bytes(width: int, queries: int) -> int:
    """Two tiles of 32 entries, the scores in four parts, the weights and their factors. The kernel asserts it."""
    entries = F16.nbytes(2 * 32 * (64 * ceil_div(width, 64) + 8))
    return entries + queries * (F32.nbytes(4 * 40 + 1) + F16.nbytes(40))

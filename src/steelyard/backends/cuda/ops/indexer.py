"""The indexer of sparse attention: it scores a small key of every entry, and chooses the best."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer, Struct
from steelyard.backends.cuda.common import entry_cache
from steelyard.backends.cuda.common.accepts import STEP_ROWS
from steelyard.backends.cuda.common.structs import ConstFloatPtr, KvCacheView, StepView, WordPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import MIB, Scratch, kernel
from steelyard.backends.supports import Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32
from steelyard.spec.program import Program

SCORING_THREADS = 256
SELECTING_THREADS = 1024

CONSTANTS = {"SCORING_THREADS": SCORING_THREADS, "SELECTING_THREADS": SELECTING_THREADS}

_SCORES = "indexer's scores"
_SCORES_BYTES = 128 * MIB  # a step whose scores would take more is scored a batch of rows at a time
_MAX_HEADS = 128
_FEW_ROWS = 64  # a step of up to this many is taken to be decoding, so its rows share no keys
_TILE_ROWS = 4  # that share the keys which a warp has loaded
_PREFILL_SHARE = 4096  # entries, for which it pays to load a tile's queries
_QUERIES_BYTES = 96 * 1024  # of shared memory, which every card has
_BLOCKS_PER_SM = 8  # several waves, since rows differ in length


class Indexer(Struct):
    q: ConstFloatPtr
    head_weights: ConstFloatPtr
    cache: KvCacheView
    ranks: WordPtr  # [row of the batch][entry]: the scores, as integers that sort alike
    pitch: I32
    first_row: I32
    least_share: I32  # of a row's entries, that is worth a block
    chosen: Annotated[int, Pointer("int")]
    top_k: I32


class ScoreEntriesParams(Params):
    function = "score_entries"
    step: StepView
    op: Indexer


class SelectEntriesParams(Params):
    function = "select_entries"
    step: StepView
    op: Indexer
    ratio: I32


def _pitch(program: Program, op: ops.IndexerTopK) -> int:
    """Room for a row's scores, which a warp writes 32 at a time."""
    return WARP_SIZE * max(1, ceil_div(program.limits.context // op.cache.ratio, WARP_SIZE))


def _batch_rows(program: Program, op: ops.IndexerTopK) -> int:
    tiles = _SCORES_BYTES // F32.nbytes(_TILE_ROWS * _pitch(program, op))
    return min(program.limits.rows, _TILE_ROWS * max(tiles, 1))


def _scratch(program: Program, op: ops.IndexerTopK) -> Iterator[Scratch]:
    yield Scratch(_SCORES, F32.nbytes(_batch_rows(program, op) * _pitch(program, op)))


@kernel(
    ops.IndexerTopK,
    Fields(
        q=STEP_ROWS,
        heads=Range(most=_MAX_HEADS),
        head_weights=STEP_ROWS,
        cache=entry_cache.INDEX_KEYS,
        topk_indices=STEP_ROWS,
    ),
    _scratch,
)
def indexer_top_k(ctx: Context, op: ops.IndexerTopK, bucket: int) -> Iterator[Call]:
    for first_row in range(0, min(bucket, ctx.program.limits.rows), _batch_rows(ctx.program, op)):
        yield from _choose(ctx, op, first_row, bucket)


def _choose(ctx: Context, op: ops.IndexerTopK, first_row: int, bucket: int) -> Iterator[Launch]:
    """The launches for one batch of rows."""
    batch_rows = _batch_rows(ctx.program, op)
    indexer = Indexer(
        q=ctx.address(op.q),
        head_weights=ctx.address(op.head_weights),
        cache=ctx.kv_cache(op.cache),
        ranks=ctx.address(_SCORES),
        pitch=_pitch(ctx.program, op),
        first_row=first_row,
        least_share=_PREFILL_SHARE if bucket > _FEW_ROWS else SCORING_THREADS,
        chosen=ctx.address(op.topk_indices),
        top_k=op.topk_indices.width,
    )
    # A row's queries and their weights, padded to whole tiles.
    row_bytes = 8 * ceil_div(op.heads, 8) * (F16.nbytes(32 * ceil_div(op.cache.head_size, 32)) + F32.nbytes(1))
    tile_rows = _TILE_ROWS if bucket > _FEW_ROWS and _TILE_ROWS * row_bytes <= _QUERIES_BYTES else 1

    on_wgmma = ctx.hopper and op.heads in (32, 64) and op.cache.head_size in (64, 128)

    def rows_in(shape: Shape) -> int:
        return max(0, min(shape.rows - first_row, batch_rows))

    def scoring_grid(shape: Shape) -> tuple[int, int]:
        tiles = ceil_div(rows_in(shape), tile_rows)
        shares = ceil_div(_BLOCKS_PER_SM * ctx.num_sms, max(tiles, 1))
        return min(shares, ceil_div(indexer.pitch, indexer.least_share)), tiles

    yield Launch(
        ScoreEntriesParams(step=ctx.step, op=indexer),
        template=(entry_cache.cache_type(ctx, op.cache), "WgmmaHeads" if on_wgmma else "MmaHeads", op.heads, tile_rows),
        grid=scoring_grid,
        threads=SCORING_THREADS,
        shared_bytes=tile_rows * row_bytes,
    )
    params = SelectEntriesParams(step=ctx.step, op=indexer, ratio=op.cache.ratio)
    yield Launch(params, grid=lambda shape: (rows_in(shape),), threads=SELECTING_THREADS)

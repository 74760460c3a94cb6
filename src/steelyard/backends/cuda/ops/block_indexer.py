"""The indexer that chooses blocks of tokens for each KV head."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Pointer, Struct
from steelyard.backends.cuda.common import entry_cache
from steelyard.backends.cuda.common.accepts import STEP_ROWS
from steelyard.backends.cuda.common.structs import ConstFloatPtr, KvCacheView, StepView, WordPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import CACHE_TYPES
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Cache, Fields, OneOf, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

SCORING_THREADS = 128
SELECTING_THREADS = 256

CONSTANTS = {"SCORING_THREADS": SCORING_THREADS, "SELECTING_THREADS": SELECTING_THREADS}

_SCORES = "indexer's block scores"
_KEYS = Cache(CACHE_TYPES, planes=OneOf(1), head_size=Range(most=256, step=8))
_FEW_ROWS = 64  # a step of up to this many is taken to be decoding, so its rows share no keys
_TILE_QUERIES = 32  # that share the keys which a warp has loaded
_WARPS_PER_SM = 64  # several waves, since rows differ in length


class BlockIndexer(Struct):
    q: ConstFloatPtr
    cache: KvCacheView
    ranks: WordPtr  # [row][head][block]: the scores, as integers that sort alike
    pitch: I32
    heads: I32
    block: I32
    local_blocks: I32
    chosen: Annotated[int, Pointer("int")]
    top_k: I32


class ScoreBlocksParams(Params):
    function = "score_blocks"
    step: StepView
    op: BlockIndexer
    tile_rows: I32


class SelectBlocksParams(Params):
    function = "select_blocks"
    step: StepView
    op: BlockIndexer


def _pitch(program: Program, op: ops.IndexerTopBlocks) -> int:
    """Room for one head's scores, which are read 8 at a time."""
    return 8 * ceil_div(program.limits.context, 8 * op.block)


def _scratch(program: Program, op: ops.IndexerTopBlocks) -> Iterator[Scratch]:
    yield Scratch(_SCORES, F32.nbytes(program.limits.rows * op.heads * _pitch(program, op)))


@kernel(
    ops.IndexerTopBlocks,
    Fields(
        q=STEP_ROWS, heads=Range(most=_TILE_QUERIES), cache=_KEYS, block=ANY, local_blocks=ANY, topk_indices=STEP_ROWS
    ),
    _scratch,
)
def indexer_top_blocks(ctx: Context, op: ops.IndexerTopBlocks, bucket: int) -> Iterator[Call]:
    indexer = BlockIndexer(
        q=ctx.address(op.q),
        cache=ctx.kv_cache(op.cache),
        ranks=ctx.address(_SCORES),
        pitch=_pitch(ctx.program, op),
        heads=op.heads,
        block=op.block,
        local_blocks=op.local_blocks,
        chosen=ctx.address(op.topk_indices),
        top_k=op.top_k,
    )
    tile_rows = _TILE_QUERIES // op.heads if bucket > _FEW_ROWS else 1

    def scoring_grid(shape: Shape) -> tuple[int, int]:
        tiles = ceil_div(shape.rows, tile_rows)
        warps = min(ceil_div(_WARPS_PER_SM * ctx.num_sms, tiles), indexer.pitch)
        return ceil_div(warps, SCORING_THREADS // WARP_SIZE), tiles

    yield Launch(
        ScoreBlocksParams(step=ctx.step, op=indexer, tile_rows=tile_rows),
        template=(entry_cache.cache_type(ctx, op.cache), ceil_div(tile_rows * op.heads, 8)),
        grid=scoring_grid,
        threads=SCORING_THREADS,
    )
    params = SelectBlocksParams(step=ctx.step, op=indexer)
    yield Launch(params, grid=lambda shape: (shape.rows, op.heads), threads=SELECTING_THREADS)

"""What comes before and after the experts' matmuls: sorting pairs by expert, and adding up each row's results.

A pair is one row with one of its experts. Its place is its index once sorted, and is the row that it has in the
experts' activations and results. A tile is a run of places that meet one expert's weights together.
"""

import ctypes
from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Bool, Pointer, Struct
from steelyard.backends.cuda.common.structs import ConstHalfPtr, ConstIntPtr, ExpertTile, FloatPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, Shape, ceil_div
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.formats import BF16
from steelyard.spec.program import Program

RESULTS = "expert results"  # BF16, which no result can overflow
SMALLEST_TILE = 8

_TILES = "expert tiles"
_TILE_COUNT = "number of expert tiles"
_PAIRS = "sorted pairs"
_PLACES = "places of pairs"
_COUNTS = "pairs of each expert"

_SORT_THREADS = 1024
_SMALL_SORT_THREADS = 512
_MOST_SHARES = 8  # that each block counts for itself; more take a second kernel
_COMBINE_THREADS = 128

IntPtr = Annotated[int, Pointer("int")]


class Routing(Struct):
    live_rows: ConstIntPtr
    choices: Annotated[int, Pointer("const Choice")]
    tiles: Annotated[int, Pointer("ExpertTile")]
    tile_count: IntPtr
    pairs: IntPtr  # at each place
    places: IntPtr  # of each pair, or -1 if its expert is another rank's
    top_k: I32
    first_expert: I32  # of this rank's
    experts: I32


class MoeCountPairsParams(Params):
    function = "moe_count_pairs"
    routing: Routing
    counts: IntPtr


class MoeSortPairsParams(Params):
    function = "moe_sort_pairs"
    routing: Routing
    counts: ConstIntPtr
    tile_size: I32
    tile_step: I32


class MoeCombineParams(Params):
    function = "moe_combine"
    routing: Routing
    results: ConstHalfPtr
    width: I32
    weighted: Bool
    out: FloatPtr


def rows_per_expert(op: ops.FusedMoe, rows: int) -> float:
    """The mean, over every rank's experts."""
    return rows * op.top_k / (op.experts.size * op.experts.ranks)


def is_sorted(op: ops.FusedMoe, rows: int) -> bool:
    """One row's pairs are each a tile as they stand, unless `activated` has no room for all of them."""
    return rows > 1 or op.activated.axis.parts < op.top_k


def most_tiles(op: ops.FusedMoe, rows: int, tile_size: int) -> int:
    """The most tiles that any routing can need: each expert's last may be nearly empty."""
    pairs = rows * op.activated.axis.parts
    return min(pairs, op.experts.size + (pairs - 1) // tile_size)


def scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    rows = program.limits.rows
    pairs = rows * op.top_k
    yield Scratch(_TILES, ctypes.sizeof(ExpertTile) * most_tiles(op, rows, SMALLEST_TILE))
    yield Scratch(_TILE_COUNT, 4)
    yield Scratch(_PAIRS, 4 * pairs)
    yield Scratch(_PLACES, 4 * pairs)
    yield Scratch(_COUNTS, 4 * ceil_div(pairs, _SORT_THREADS) * op.experts.size)
    yield Scratch(RESULTS, BF16.nbytes(rows * op.activated.axis.parts * op.out.width))


def routing_of(ctx: Context, op: ops.FusedMoe) -> Routing:
    return Routing(
        live_rows=ctx.live_rows(op.x),
        choices=ctx.address(op.routes),
        tiles=ctx.address(_TILES),
        tile_count=ctx.address(_TILE_COUNT),
        pairs=ctx.address(_PAIRS),
        places=ctx.address(_PLACES),
        top_k=op.top_k,
        first_expert=ctx.program.shard.first(op.experts),
        experts=op.experts.size,
    )


def sort(ctx: Context, op: ops.FusedMoe, rows: int, tile_size: int, tile_step: int) -> Iterator[Launch]:
    """Sort up to `rows` rows' pairs. An expert's are cut into as few tiles as can be, evenly in whole steps."""
    routing = routing_of(ctx, op)
    counts = ctx.address(_COUNTS)
    experts = op.experts.size
    pairs = rows * op.top_k
    counted = pairs > _MOST_SHARES * _SMALL_SORT_THREADS
    threads = _SORT_THREADS if counted else min(_SMALL_SORT_THREADS, 128 * ceil_div(max(pairs, experts), 128))

    def grid(shape: Shape) -> tuple[int]:
        return (ceil_div(min(shape.rows, rows) * op.top_k, threads),)

    if counted:
        yield Launch(MoeCountPairsParams(routing=routing, counts=counts), grid, threads, template=(experts,))
    params = MoeSortPairsParams(routing=routing, counts=counts, tile_size=tile_size, tile_step=tile_step)
    yield Launch(params, grid, threads, template=(experts, 0 if counted else ceil_div(pairs, threads)))


def combine(ctx: Context, op: ops.FusedMoe) -> Launch:
    """Add each row's results to `out`."""
    params = MoeCombineParams(
        routing=routing_of(ctx, op),
        results=ctx.address(RESULTS),
        width=op.out.width,
        weighted=not op.weighs_input,
        out=ctx.address(op.out),
    )
    blocks = ceil_div(op.out.width, 8 * _COMBINE_THREADS)
    return Launch(params, lambda shape: (shape.rows, blocks), _COMBINE_THREADS, template=(op.top_k,))

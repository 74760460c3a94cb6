"""Mixture of experts. A pair is one row with one of its experts, and the host never sees the routing.

With few rows, each pair is a `matvec` of its own, and the second product also adds up a row's experts. With more, pairs
are sorted by expert and cut into tiles for `matmul`, and a last kernel adds each row's own in a fixed order.
"""

import ctypes
from collections.abc import Iterator, Sequence

from steelyard.backends.abi import U32
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.gpu.structs import GATED_ACTIVATIONS, ConstIntPtr, ExpertTile, FloatPtr, WordPtr
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.step_table import WORD
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Rows, Stored
from steelyard.backends.vulkan.common.accepts import GATED_ACTIVATION, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.backends.vulkan.ops import linear, route
from steelyard.backends.vulkan.products import matmul, matvec
from steelyard.backends.vulkan.products.accepts import MATRIX, OPERAND, VECTORIZED
from steelyard.backends.vulkan.products.matmul import PAIRS, TILES, ExpertTilePtr
from steelyard.backends.vulkan.products.product import (
    ChoicePtr,
    Experts,
    Product,
    Result,
    Routing,
)
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program

_PAIR_RESULTS = "pairs' results"
_LOGITS = "one row's logits"  # which must outlive their buffer, where the experts' first product reads them
_UNSORTED_PAIRS = 2  # for each expert, up to which reading its weights again for each pair is the faster way
_ADDING_THREADS = 128


class SortPairsParams(Params):
    function = "sort_pairs"
    live_rows: ConstIntPtr
    routes: ChoicePtr
    pairs: WordPtr
    tiles: ExpertTilePtr
    most_tiles: U32


class AddPairsParams(Params):
    function = "add_pairs"
    live_rows: ConstIntPtr
    routes: ChoicePtr
    pair_results: FloatPtr
    result: FloatPtr
    width: U32


def _is_sorted(op: ops.FusedMoe, rows: int) -> bool:
    return rows > 1 and rows * op.top_k > _UNSORTED_PAIRS * op.experts.size


def _scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    yield from linear.scratch(program, op)
    yield Scratch(_LOGITS, F32.nbytes(op.experts.size))
    if program.limits.rows > 1:
        pairs = program.limits.rows * op.top_k
        yield Scratch(PAIRS, WORD * pairs)
        yield Scratch(TILES, ctypes.sizeof(ExpertTile) * pairs)
        yield Scratch(_PAIR_RESULTS, F32.nbytes(pairs * op.out.width))


_STACK = Stored(MATRIX.formats, MATRIX.packed, width=VECTORIZED, transposed=ANY, transposed_in_fp8=ANY)
_EXPERTS = Fields(matrix=_STACK, bias=Maybe(VECTOR))


@kernel(
    ops.FusedMoe,
    Fields(
        x=OPERAND,
        routes=Rows(),
        inner=Each(_EXPERTS, count=Range(1, 2)),
        down=_EXPERTS,
        activation=GATED_ACTIVATION,
        limit=ANY,
        gated=ANY,
        interleaved=ANY,
        weighs_input=ANY,
        top_k=route.TOP_K,
        activated=OPERAND,
        out=Rows(rows=OneOf(ops.Rows.STEP), width=VECTORIZED),
    ),
    _scratch,
)
def fused_moe(ctx: Context, op: ops.FusedMoe, bucket: int) -> Iterator[Launch]:
    rows = min(bucket, ctx.program.limits.rows)
    return _sorted(ctx, op, rows) if _is_sorted(op, rows) else _unsorted(ctx, op, rows)


def _experts(op: ops.FusedMoe, routing: Routing) -> Experts:
    return Experts(routing, op.routes, op.experts.size, op.top_k)


def _inner(op: ops.FusedMoe, routing: Routing, router: ops.Router | None = None) -> Product:
    if not op.gated:
        result = Result.ACTIVATED
    elif len(op.inner) == 2:
        result = Result.GATE_OF_TWO
    else:
        result = Result.GATE_OF_NEIGHBOURS if op.interleaved else Result.GATE_OF_HALVES
    chooses_by = (router, _LOGITS) if router else None
    experts = _experts(op, routing)._replace(weighs_input=op.weighs_input, chooses_by=chooses_by)
    return Product(op.x, op.inner, (op.activated,), result, GATED_ACTIVATIONS[op.activation], op.limit, experts)


def _unsorted(ctx: Context, op: ops.FusedMoe, rows: int, router: ops.Router | None = None) -> Iterator[Launch]:
    """Given a router, the first product also writes the routes."""
    experts = _experts(op, Routing.SUMMED_PAIRS)._replace(weighs_result=not op.weighs_input)
    yield from matvec.lower(ctx, _inner(op, Routing.EACH_PAIR, router), rows)
    yield from matvec.lower(ctx, Product(op.activated, (op.down,), (op.out,), Result.ADDED, experts=experts), rows)


@Rule
def normalize_route_and_mix(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    """The norm goes with the router's product, and the choice with the experts' first product if that comes next."""
    match following:
        case [norm, ops.Route() as routing, ops.FusedMoe() as op, *_] if _can_choose(ctx, routing, op):
            logits = linear.with_norm(ctx, norm, routing, route.logits(routing, _LOGITS))
            return Fusion(3, [*logits, *_unsorted(ctx, op, 1, routing.router)]) if logits else None
        case [norm, ops.Route() as routing, *_]:
            logits = linear.with_norm(ctx, norm, routing, route.logits(routing, routing.scores))
            return Fusion(2, [*logits, route.top_k(ctx, routing)]) if logits else None
    return None


def _can_choose(ctx: Context, routing: ops.Route, op: ops.FusedMoe) -> bool:
    """Where some experts are in host memory, the host needs the routes before this op starts."""
    takes_routes = op.routes is routing.routes and not op.weighs_input
    return takes_routes and not ctx.layout.host_experts and ctx.ends_in(routing.scores, [routing])


def _sorted(ctx: Context, op: ops.FusedMoe, rows: int) -> Iterator[Launch]:
    experts = _experts(op, Routing.SORTED_PAIRS)._replace(input_per_pair=True)
    inner = _inner(op, Routing.SORTED_PAIRS)
    tiling = matmul.choose_tiling(ctx, inner, rows)
    params = SortPairsParams(
        live_rows=ctx.live_rows(op.x),
        routes=ctx.address(op.routes),
        pairs=ctx.address(PAIRS),
        tiles=ctx.address(TILES),
        most_tiles=experts.most_tiles(rows, tiling.tokens),
    )
    defines = {"EXPERTS": op.experts.size, "TOP_K": op.top_k, "TILE_TOKENS": tiling.tokens}
    yield Launch(params, grid=lambda _: (1,), threads=ctx.features.max_threads, defines=defines)
    yield from matmul.lower(ctx, inner, rows, tiling)
    yield from matmul.lower(ctx, Product(op.activated, (op.down,), (_PAIR_RESULTS,), experts=experts), rows, tiling)
    yield _add_pairs(ctx, op)


def _add_pairs(ctx: Context, op: ops.FusedMoe) -> Launch:
    params = AddPairsParams(
        live_rows=ctx.live_rows(op.x),
        routes=ctx.address(op.routes),
        pair_results=ctx.address(_PAIR_RESULTS),
        result=ctx.address(op.out),
        width=op.out.width,
    )
    parts = ceil_div(op.out.width, 4 * _ADDING_THREADS)
    defines = {"TOP_K": op.top_k, "WEIGHS_RESULT": int(not op.weighs_input)}
    return Launch(params, grid=lambda shape: (shape.rows, parts), threads=_ADDING_THREADS, defines=defines)

"""The router of a mixture of experts: a matmul, and then the choice of each row's experts and their weights."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated

from steelyard.backends.abi import I32, Bool, Float, Pointer, Struct
from steelyard.backends.cuda.common import small_m
from steelyard.backends.cuda.common.accepts import LINEAR, STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, Operand, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.cuda.ops.linear import Projection, ProjectSmallMParams, large_m_scratch, project
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import RESULTS
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Range, Stored
from steelyard.spec import ops

TOP_K = Range(1, WARP_SIZE)  # a lane for each
_ROWS_PER_BLOCK = 8  # a warp for each
_TILES = (1, 2, 4)  # of tokens, in a block of a small-M matmul
_MOST_THREADS = 1024
_THREADS_PER_SM = 2048  # `route_logits` pays while all its blocks run at once


class Scoring(IntEnum):
    """How a router turns logits into scores. Each is its name in a config, after a prefix."""

    BY_SOFTMAX = 0
    BY_SIGMOID = 1
    BY_SQRTSOFTPLUS = 2


CONSTANTS = {scoring.name: scoring.value for scoring in Scoring}


class RoutingRule(Struct):
    """The fields of a `Router` that are not template arguments."""

    top_k: I32
    renormalize: Bool
    scale: Float
    inverse_temperature: Float
    kept_groups: I32
    group_top_k: I32
    correction: Vector
    gains: Vector


class ExpertsByToken(Struct):
    """A table of [token][place] that replaces the choice. An absent one has no entries."""

    entries: Annotated[int, Pointer("const void")]
    wide: Bool  # they have 64 bits, and not 32
    last: Annotated[int, Pointer("const ResultEntry")]  # the last step's results, which hold carried tokens


class RouteLogitsParams(Params):
    function = "route_logits"
    live_rows: ConstIntPtr
    x: Operand
    matrix: Vector
    bias: Vector
    width: I32
    logits: FloatPtr


class RouteTopKParams(Params):
    function = "route_top_k"
    step: StepView
    all_logits: ConstFloatPtr
    rule: RoutingRule
    table: ExpertsByToken
    routes: Annotated[int, Pointer("Choice")]


_ROUTER = Fields(
    linear=LINEAR,
    top_k=TOP_K,
    scoring=OneOf("softmax", "sigmoid", "sqrtsoftplus"),
    renormalize=ANY,
    scale=ANY,
    temperature=ANY,
    correction=Maybe(VECTOR),
    gains=Maybe(VECTOR),
    by_token=Maybe(Stored(("I32", "I64"))),
    groups=Each(Range(most=WARP_SIZE)),  # a lane for each
    group_top_k=Range(1, 2),
)


def _logits(ctx: Context, op: ops.Route, bucket: int) -> Iterator[Call]:
    """A router's matrix is too small to fill the card in the usual way, so few rows are spread more thinly."""
    linear = op.router.linear
    threads = WARP_SIZE * ceil_div(op.x.width, 8 * WARP_SIZE)
    at_once = threads <= _MOST_THREADS and bucket * op.scores.width * threads <= ctx.num_sms * _THREADS_PER_SM
    if at_once and ctx.program.formats[linear.matrix].name in FLOAT_TYPES:
        yield _logits_by_expert(ctx, op, threads)
        return
    row_blocks = ceil_div(op.scores.width, small_m.BLOCK_OUTPUTS)
    for tiles in _TILES:
        if row_blocks * ceil_div(bucket, tiles * small_m.TILE_TOKENS) <= ctx.num_sms:
            yield _logits_by_tiles(ctx, op, bucket, row_blocks, tiles)
            return
    yield from project.lower(ctx, ops.Project(op.x, (linear,), (op.scores,)), bucket)


def _logits_by_tiles(ctx: Context, op: ops.Route, bucket: int, row_blocks: int, tiles: int) -> Launch:
    linear = op.router.linear
    token_blocks = ceil_div(bucket, tiles * small_m.TILE_TOKENS)
    params = ProjectSmallMParams(
        x=ctx.operand(op.x),
        live_rows=ctx.live_rows(op.x),
        token_blocks=token_blocks,
        p0=Projection(linear=ctx.linear(linear), out=ctx.address(op.scores)),
        p1=Projection(),
        p2=Projection(),
    )
    grid = (row_blocks * token_blocks,)
    warps = small_m.warps_per_block(grid[0], ctx.num_sms, tiles)
    template = (ctx.operand_type(op.x), tiles, warps, small_m.decoder_type(ctx, op.x, linear.matrix, bucket))
    return Launch(params, template=template, grid=lambda _: grid, threads=WARP_SIZE * warps)


def _logits_by_expert(ctx: Context, op: ops.Route, threads: int) -> Launch:
    linear = op.router.linear
    experts = op.scores.width
    params = RouteLogitsParams(
        live_rows=ctx.live_rows(op.x),
        x=ctx.operand(op.x),
        matrix=ctx.vector(linear.matrix),
        bias=ctx.vector(ctx.program.shard.bias(linear)),
        width=op.x.width,
        logits=ctx.address(op.scores),
    )
    return Launch(params, template=(ctx.operand_type(op.x),), grid=lambda shape: (experts, shape.rows), threads=threads)


def _table(ctx: Context, router: ops.Router) -> ExpertsByToken:
    if router.by_token is None:
        return ExpertsByToken()
    wide = ctx.program.formats[router.by_token].name == "I64"
    return ExpertsByToken(entries=ctx.address(router.by_token), wide=wide, last=ctx.address(RESULTS))


@kernel(ops.Route, Fields(x=STEP_OPERAND, router=_ROUTER, scores=STEP_ROWS, routes=STEP_ROWS), large_m_scratch)
def route(ctx: Context, op: ops.Route, bucket: int) -> Iterator[Call]:
    router = op.router
    yield from _logits(ctx, op, bucket)
    groups, kept_groups = router.groups
    rule = RoutingRule(
        top_k=router.top_k,
        renormalize=router.renormalize,
        scale=router.scale,
        inverse_temperature=1 / router.temperature,
        kept_groups=kept_groups,
        group_top_k=router.group_top_k,
        correction=ctx.vector(router.correction),
        gains=ctx.vector(router.gains),
    )
    params = RouteTopKParams(
        step=ctx.step,
        all_logits=ctx.address(op.scores),
        rule=rule,
        table=_table(ctx, router),
        routes=ctx.address(op.routes),
    )
    yield Launch(
        params,
        template=(op.scores.width, groups if kept_groups < groups else 1, Scoring[f"BY_{router.scoring.upper()}"]),
        grid=lambda shape: (ceil_div(shape.rows, _ROWS_PER_BLOCK),),
        threads=WARP_SIZE * _ROWS_PER_BLOCK,
    )

"""The router of a mixture of experts: a matmul, and then the choice of each row's experts and their weights."""

from collections.abc import Iterator, Sequence

from steelyard.backends.abi import U32, Float
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.gpu.structs import ConstIntPtr, FloatPtr, Vector
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Maybe, OneOf, Range, Rows
from steelyard.backends.vulkan.common.accepts import VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.backends.vulkan.ops import linear
from steelyard.backends.vulkan.products.accepts import LINEAR, OPERAND
from steelyard.backends.vulkan.products.product import ChoicePtr, Product
from steelyard.spec import ops

_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
CONSTANTS = {f"BY_{scoring.upper()}": number for number, scoring in enumerate(_SCORINGS)}

_FEWEST_THREADS = 64
_MOST_THREADS = 256
TOP_K = Range(1, _FEWEST_THREADS)  # a thread for each


class RouteTopKParams(Params):
    function = "route_top_k"
    live_rows: ConstIntPtr
    logits: FloatPtr
    routes: ChoicePtr
    correction: Vector
    gains: Vector
    scale: Float
    inverse_temperature: Float
    kept_groups: U32
    group_top_k: U32


_ROUTER = Fields(
    linear=LINEAR,
    top_k=TOP_K,
    scoring=OneOf(*_SCORINGS),
    renormalize=ANY,
    scale=ANY,
    temperature=ANY,
    correction=Maybe(VECTOR),
    gains=Maybe(VECTOR),
    groups=ANY,
    group_top_k=Range(1, 2),
)
_SCORES = Rows(width=Range(most=1024))  # which a workgroup holds in shared memory


@kernel(ops.Route, Fields(x=OPERAND, router=_ROUTER, scores=_SCORES, routes=Rows()), linear.scratch)
def route(ctx: Context, op: ops.Route, bucket: int) -> Iterator[Launch]:
    yield from linear.multiply(ctx, _logits(op), bucket)
    yield _top_k(ctx, op)


@Rule
def normalize_and_route(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    match following:
        case [norm, ops.Route() as op, *_] if launches := linear.with_norm(ctx, norm, op, _logits(op)):
            return Fusion(2, [*launches, _top_k(ctx, op)])
    return None


def _logits(op: ops.Route) -> Product:
    return Product(op.x, (op.router.linear,), (op.scores,))


def _top_k(ctx: Context, op: ops.Route) -> Launch:
    router = op.router
    groups, kept_groups = router.groups
    params = RouteTopKParams(
        live_rows=ctx.live_rows(op.x),
        logits=ctx.address(op.scores),
        routes=ctx.address(op.routes),
        correction=ctx.vector(router.correction),
        gains=ctx.vector(router.gains),
        scale=router.scale,
        inverse_temperature=1 / router.temperature,
        kept_groups=kept_groups,
        group_top_k=router.group_top_k,
    )
    defines: dict[str, str | int] = {
        "EXPERTS": op.scores.width,
        "EXPERT_GROUPS": groups if kept_groups < groups else 1,
        "TOP_K": router.top_k,
        "SCORING": f"BY_{router.scoring.upper()}",
        "RENORMALIZES": int(router.renormalize),
        "RANKS_SCORES": int(bool(router.correction) or groups > 1),
    }
    threads = min(_FEWEST_THREADS * ceil_div(op.scores.width, _FEWEST_THREADS), _MOST_THREADS)
    return Launch(params, grid=lambda shape: (shape.rows,), threads=threads, defines=defines)

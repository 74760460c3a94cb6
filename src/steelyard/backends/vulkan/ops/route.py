"""The router of a mixture of experts: a matmul, and then the choice of each row's experts and their weights."""

from collections.abc import Iterator

from steelyard.backends.gpu.structs import ConstIntPtr
from steelyard.backends.kernel import kernel
from steelyard.backends.layout import Key
from steelyard.backends.supports import ANY, Fields, Maybe, OneOf, Range, Rows
from steelyard.backends.vulkan.common.accepts import VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, block_per_row, ceil_div
from steelyard.backends.vulkan.ops import linear
from steelyard.backends.vulkan.products import choice
from steelyard.backends.vulkan.products.accepts import LINEAR, OPERAND
from steelyard.backends.vulkan.products.product import ChoicePtr, Product
from steelyard.spec import ops

CONSTANTS = choice.CONSTANTS

_FEWEST_THREADS = 64
TOP_K = Range(1, _FEWEST_THREADS)  # a thread for each


class RouteTopKParams(Params):
    function = "route_top_k"
    live_rows: ConstIntPtr
    rule: choice.RoutingRule
    routes: ChoicePtr


_ROUTER = Fields(
    linear=LINEAR,
    top_k=TOP_K,
    scoring=OneOf(*choice.SCORINGS),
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
    yield from linear.multiply(ctx, logits(op, op.scores), bucket)
    yield top_k(ctx, op)


def logits(op: ops.Route, out: Key) -> Product:
    return Product(op.x, (op.router.linear,), (out,))


def top_k(ctx: Context, op: ops.Route) -> Launch:
    rule = choice.rule(ctx, op.router, op.scores)
    params = RouteTopKParams(live_rows=ctx.live_rows(op.x), rule=rule, routes=ctx.address(op.routes))
    threads = _FEWEST_THREADS * ceil_div(choice.COUNTERS * op.scores.width, _FEWEST_THREADS)
    return Launch(params, block_per_row, min(threads, ctx.features.max_threads), choice.defines(op.router))

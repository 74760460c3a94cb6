"""Routing, and a mixture of experts."""

from collections.abc import Callable

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context, Indices
from steelyard.backends.reference.functions import ACTIVATIONS, Floats, gated, sigmoid, soft_cap, softmax, softplus
from steelyard.backends.reference.supports import FLOAT_WEIGHT, GATED_ACTIVATION, LINEAR, ROWS
from steelyard.backends.supports import ANY, Each, Fields, Maybe, OneOf, Stored
from steelyard.spec import ops

_SCORINGS: dict[str, Callable[[Floats], Floats]] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda logits: np.sqrt(softplus(logits)),
}
_INDEX_DTYPES = {"I32": np.int32, "I64": np.int64}

_ROUTER = Fields(
    linear=LINEAR,
    top_k=ANY,
    scoring=OneOf(*_SCORINGS),
    renormalize=ANY,
    scale=ANY,
    correction=Maybe(FLOAT_WEIGHT),
    groups=ANY,
    group_top_k=ANY,
    by_token=Maybe(Stored(tuple(_INDEX_DTYPES))),
    temperature=ANY,
    gains=Maybe(FLOAT_WEIGHT),
)


@kernel(ops.Route, Fields(x=ROWS, router=_ROUTER, scores=ROWS, routes=ROWS))
def route(ctx: Context, op: ops.Route) -> None:
    router = op.router
    ctx.rows(op.scores)[:] = ctx.linear(router.linear, ctx.rows(op.x))
    logits = ctx.rows(op.scores) / router.temperature
    scores = _SCORINGS[router.scoring](logits)
    if router.by_token:
        dtype = _INDEX_DTYPES[ctx.program.formats[router.by_token].name]
        table = ctx.backend.bytes_of(router.by_token).view(dtype).reshape(router.by_token.shape)
        chosen = table[ctx.tokens()].astype(np.intp)
    elif router.correction:
        chosen = _top_experts(router, scores + ctx.weight(router.correction))
    else:
        # Logits rank as their scores do, without the ties of scores that underflow. A group's sum needs the scores.
        chosen = _top_experts(router, logits if router.groups[0] == 1 else scores)

    weights = np.take_along_axis(scores, chosen, 1)
    if router.renormalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    weights *= router.scale
    if router.gains:
        weights *= ctx.weight(router.gains)[chosen]
    routes = ctx.heads(op.routes, 2)
    routes.view(np.int32)[..., 0] = chosen
    routes[..., 1] = weights


def _top_experts(router: ops.Router, merit: Floats) -> Indices:
    """Each row's best experts, from among its best groups of experts."""
    groups, kept = router.groups
    if kept < groups:
        grouped = merit.reshape(len(merit), groups, -1).copy()
        group_merit = np.sort(grouped)[..., -router.group_top_k :].sum(-1)
        dropped = np.argsort(-group_merit, kind="stable")[:, kept:]
        np.put_along_axis(grouped, dropped[..., None], -np.inf, 1)
        merit = grouped.reshape(merit.shape)
    return np.argsort(-merit, kind="stable")[:, : router.top_k]


@kernel(
    ops.FusedMoe,
    Fields(
        x=ROWS,
        routes=ROWS,
        inner=Each(LINEAR),
        down=LINEAR,
        activation=GATED_ACTIVATION,
        limit=ANY,
        gated=ANY,
        interleaved=ANY,
        weighs_input=ANY,
        soft_caps=ANY,
        top_k=ANY,
        activated=ROWS,
        out=ROWS,
    ),
)
def fused_moe(ctx: Context, op: ops.FusedMoe) -> None:
    x = ctx.rows(op.x)
    routes = ctx.heads(op.routes, 2)
    chosen = routes.view(np.int32)[..., 0] - ctx.program.shard.first(op.experts)
    for expert in np.intersect1d(chosen, np.arange(op.experts.size)):
        rows, choices = np.nonzero(chosen == expert)
        weights = routes[rows, choices, 1:]
        inputs = weights * x[rows] if op.weighs_input else x[rows]
        inner = np.hstack([ctx.linear(linear, inputs, expert) for linear in op.inner])
        result = ctx.linear(op.down, _activate(op, inner), expert)
        # A table of experts by token may name one twice in a row, which `+=` would count once.
        np.add.at(ctx.rows(op.out), rows, result if op.weighs_input else weights * result)


def _activate(op: ops.FusedMoe, inner: Floats) -> Floats:
    if not op.gated:
        return ACTIVATIONS[op.activation](inner)
    gate, up = (inner[:, 0::2], inner[:, 1::2]) if op.interleaved else np.split(inner, 2, 1)
    if op.soft_caps:
        return soft_cap(gate, op.soft_caps[0]) * sigmoid(gate) * soft_cap(up, op.soft_caps[1])
    return gated(gate, up, op.activation, op.limit)

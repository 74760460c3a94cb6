"""What comes before attention with a bias for each distance."""

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.convolution import CONVOLVED, convolved
from steelyard.backends.reference.functions import Floats, unit_rms
from steelyard.backends.reference.supports import FLOAT_WEIGHT, KV_CACHE, ROWS
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops

_CLIP = Fields(length=ANY, scale=Maybe(FLOAT_WEIGHT))
_HEADS = Fields(
    q_clip=_CLIP,
    k_clip=_CLIP,
    v_norm_eps=ANY,
    relative_clip=_CLIP,
    log_scale=Maybe(Fields(alpha=ANY, floor=ANY)),
    profiles=FLOAT_WEIGHT,
    by_distance=ANY,
)


def _clipped(ctx: Context, clip: ops.Clip, heads: Floats) -> Floats:
    if clip.scale:
        heads = heads * ctx.weight(clip.scale)
    clipped: Floats = heads * np.minimum(
        1, clip.length / (np.linalg.norm(heads, axis=-1, keepdims=True) + ops.CLIP_EPS)
    )
    return clipped


@kernel(
    ops.ClipAndCache,
    Fields(
        projected_from=Each(ROWS),
        k=CONVOLVED,
        v=CONVOLVED,
        relative=ROWS,
        heads=_HEADS,
        cache=KV_CACHE,
        distance_bias=ROWS,
        q=ROWS,
    ),
)
def clip_and_cache(ctx: Context, op: ops.ClipAndCache) -> None:
    rule = op.heads
    k, v = (convolved(ctx, each).reshape(-1, op.cache.heads.parts, op.cache.head_size) for each in (op.k, op.v))
    entries = np.stack([_clipped(ctx, rule.k_clip, k), unit_rms(v, rule.v_norm_eps)], 1)
    profiles = ctx.weight(rule.profiles).T if rule.by_distance else ctx.weight(rule.profiles)
    q = ctx.heads(op.q)
    bias = ctx.heads(op.distance_bias)
    q[:] = _clipped(ctx, rule.q_clip, q)
    bias[:] = _clipped(ctx, rule.relative_clip, ctx.heads(op.relative)) @ profiles
    for span, rows, positions in ctx.spans():
        ctx.write_cache(op.cache, span, positions, *entries[rows].swapaxes(0, 1))
        if log := rule.log_scale:
            factors = 1 + log.alpha * np.log(np.maximum((positions[:, None, None] + 1) / log.floor, 1))
            q[rows] *= factors
            bias[rows] *= factors

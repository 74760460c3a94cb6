"""What comes before attention with a bias for each distance."""

from steelyard.backends.abi import Bool, Float, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.skip_convolution import CONVOLVED, Convolved, lower_convolved
from steelyard.backends.cpu.structs import MAX_HEAD_SIZE, OpArgs
from steelyard.backends.cpu.supports import KV_CACHE, TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range
from steelyard.spec import ops


class Clip(Struct):
    length: Float
    eps: Float
    scale: structs.Weight


class ClipAndCacheArgs(OpArgs):
    function = "op_clip_and_cache"
    k: Convolved
    v: Convolved
    relative: structs.Buffer
    q_clip: Clip
    k_clip: Clip
    v_norm_eps: Float
    relative_clip: Clip
    log_alpha: Float  # 0 without a log scale
    log_floor: Float
    profiles: structs.Weight
    by_distance: Bool
    cache: structs.Cache
    distance_bias: structs.Buffer
    q: structs.Buffer


_CLIP = Fields(length=ANY, scale=Maybe(VECTOR))
_HEADS = Fields(
    q_clip=_CLIP,
    k_clip=_CLIP,
    v_norm_eps=ANY,
    relative_clip=_CLIP,
    log_scale=Maybe(Fields(alpha=ANY, floor=ANY)),
    profiles=VECTOR,
    by_distance=ANY,
)


def _clip(ctx: LoweringContext, clip: ops.Clip) -> Clip:
    return Clip(length=clip.length, eps=ops.CLIP_EPS, scale=ctx.weight(clip.scale))


@kernel(
    ops.ClipAndCache,
    Fields(
        projected_from=Each(TOKEN_ROWS),
        k=CONVOLVED,
        v=CONVOLVED,
        relative=TOKEN_ROWS,
        relative_size=Range(most=MAX_HEAD_SIZE),
        heads=_HEADS,
        cache=KV_CACHE,
        distance_bias=TOKEN_ROWS,
        q=TOKEN_ROWS,
    ),
)
def clip_and_cache(ctx: LoweringContext, op: ops.ClipAndCache) -> ClipAndCacheArgs:
    log_scale = op.heads.log_scale or ops.LogScale(0, 1)
    return ClipAndCacheArgs(
        k=lower_convolved(ctx, op.k),
        v=lower_convolved(ctx, op.v),
        relative=ctx.buffer(op.relative),
        q_clip=_clip(ctx, op.heads.q_clip),
        k_clip=_clip(ctx, op.heads.k_clip),
        v_norm_eps=op.heads.v_norm_eps,
        relative_clip=_clip(ctx, op.heads.relative_clip),
        log_alpha=log_scale.alpha,
        log_floor=log_scale.floor,
        profiles=ctx.weight(op.heads.profiles),
        by_distance=op.heads.by_distance,
        cache=ctx.cache(op.cache),
        distance_bias=ctx.buffer(op.distance_bias),
        q=ctx.buffer(op.q),
    )

"""What comes before attention with a bias for each distance."""

from collections.abc import Iterator

from steelyard.backends.abi import I32, Float, Struct
from steelyard.backends.cuda.common.accepts import KV_CACHE, STEP, STEP_OPERAND, STEP_ROWS, VECTOR
from steelyard.backends.cuda.common.skip_convolution import CONVOLVED, Convolved, convolved
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr, KvCacheView, StepView, Vector
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Each, Fields, Maybe, Range, Rows
from steelyard.spec import ops
from steelyard.spec.formats import F32

_LEAST_THREADS = 128
_CLIP = Fields(length=ANY, scale=Maybe(VECTOR))
_HEADS = Fields(
    q_clip=_CLIP,
    k_clip=Fields(length=ANY),
    v_norm_eps=ANY,
    relative_clip=_CLIP,
    log_scale=Maybe(Fields(alpha=ANY, floor=ANY)),
    profiles=VECTOR,
    by_distance=ANY,
)


class Clip(Struct):
    length: Float
    eps: Float
    scale: Vector


class RelativeHeads(Struct):
    heads: I32
    q_clip: Clip
    k_clip: Clip
    v_norm_eps: Float
    relative_clip: Clip
    log_alpha: Float  # 0 without a log scale
    log_floor: Float
    profiles: Vector
    by_distance: I32
    extent: I32


class ClipAndCacheParams(Params):
    function = "clip_and_cache"
    step: StepView
    k: Convolved
    v: Convolved
    relative: ConstFloatPtr
    rule: RelativeHeads
    cache_view: KvCacheView
    distance_bias: FloatPtr
    q: FloatPtr


def _clip(ctx: Context, clip: ops.Clip) -> Clip:
    return Clip(length=clip.length, eps=ops.CLIP_EPS, scale=ctx.vector(clip.scale))


@kernel(
    ops.ClipAndCache,
    Fields(
        projected_from=Each(STEP_OPERAND),
        k=CONVOLVED,
        v=CONVOLVED,
        relative=Rows(rows=STEP, width=Range(most=8192)),
        relative_size=Range(most=64),
        heads=_HEADS,
        cache=KV_CACHE,
        distance_bias=STEP_ROWS,
        q=STEP_ROWS,
    ),
)
def clip_and_cache(ctx: Context, op: ops.ClipAndCache, bucket: int) -> Iterator[Call]:
    log_scale = op.heads.log_scale or ops.LogScale(0, 1)
    rule = RelativeHeads(
        heads=op.q.axis.parts,
        q_clip=_clip(ctx, op.heads.q_clip),
        k_clip=_clip(ctx, op.heads.k_clip),
        v_norm_eps=op.heads.v_norm_eps,
        relative_clip=_clip(ctx, op.heads.relative_clip),
        log_alpha=log_scale.alpha,
        log_floor=log_scale.floor,
        profiles=ctx.vector(op.heads.profiles),
        by_distance=op.heads.by_distance,
        extent=op.distance_bias.axis.width,
    )
    params = ClipAndCacheParams(
        step=ctx.step,
        k=convolved(ctx, op.k),
        v=convolved(ctx, op.v),
        relative=ctx.address(op.relative),
        rule=rule,
        cache_view=ctx.kv_cache(op.cache),
        distance_bias=ctx.address(op.distance_bias),
        q=ctx.address(op.q),
    )
    size = op.cache.head_size
    threads = max(WARP_SIZE * ceil_div(size, WARP_SIZE), _LEAST_THREADS)
    tasks = 2 * op.cache.heads.parts + ceil_div(rule.extent, threads) + ceil_div(rule.heads, threads // WARP_SIZE)
    yield Launch(
        params,
        template=(ctx.cache_type(op.cache), size, op.k.convolution.kernel_size, op.relative_size),
        grid=lambda shape: (shape.rows, tasks),
        threads=threads,
        shared_bytes=F32.nbytes(op.relative.width),
    )

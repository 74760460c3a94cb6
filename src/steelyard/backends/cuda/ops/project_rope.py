"""One token's queries, keys and values, with RoPE and the store into a 16-bit cache."""

from collections.abc import Sequence

from steelyard.backends.abi import Struct
from steelyard.backends.cuda.common import hadamard, small_m
from steelyard.backends.cuda.common.structs import FloatPtr, KvCacheView, Linear, Operand, StepView
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.gpu.rope import Rope, lower_rope
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16


class Rotation(Struct):
    """What common/rope_turn.cuh needs of a `RopeAndCache`."""

    step: StepView
    rope: Rope
    queries: FloatPtr
    cache: KvCacheView


class ProjectAndRopeParams(Params):
    function = "project_and_rope"
    x: Operand
    q: Linear
    k: Linear
    v: Linear
    rotation: Rotation


@Rule
def project_and_rope(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    pair = projected_for_rope(ctx, following)
    return Fusion(2, [_launch(ctx, *pair)]) if pair else None


def projected_for_rope(ctx: Context, following: Sequence[ops.Op]) -> tuple[ops.Project, ops.RopeAndCache] | None:
    """The first two ops, if they are a projection and a RoPE that it could do as it writes."""
    match following:
        case [ops.Project() as project, ops.RopeAndCache() as rope, *_]:
            only_cached = all(ctx.ends_in(buffer, [rope]) for buffer in (rope.k, rope.v))
            feeds = project.outs == (rope.q, rope.k, rope.v)
            if feeds and only_cached and _is_plain_product(ctx, project) and _is_plain_rope(ctx, rope):
                return project, rope
    return None


def _is_plain_product(ctx: Context, op: ops.Project) -> bool:
    reordered = any(matrix in ctx.sorted_matrices for matrix in op.matrices)
    return not reordered and not hadamard.on_load(ctx, op.x, bucket=1)


def _is_plain_rope(ctx: Context, op: ops.RopeAndCache) -> bool:
    """Whether it turns whole heads, and needs nothing of a head but each pair. A norm or an 8-bit scale needs more."""
    size = op.cache.head_size
    norms = (op.q_norm, op.k_norm, op.v_norm_eps, op.late_norm_eps)
    whole_heads = size % small_m.BLOCK_OUTPUTS == 0 and 2 * len(op.rope.frequencies) == size
    in_16_bits = ctx.program.cache_format in (F16, BF16)
    usual = not op.rope.long and not op.shifts and not op.cache.narrow_values
    return whole_heads and in_16_bits and usual and all(norm is None for norm in norms)


def rotation(ctx: Context, op: ops.RopeAndCache) -> Rotation:
    return Rotation(
        step=ctx.step, rope=lower_rope(ctx, op.rope), queries=ctx.address(op.q), cache=ctx.kv_cache(op.cache)
    )


def turn_arguments(ctx: Context, op: ops.RopeAndCache) -> tuple[str | int, ...]:
    """The template arguments of its `Turn`."""
    return (ctx.cache_type(op.cache), op.cache.head_size, op.rope.interleaved)


def _launch(ctx: Context, project: ops.Project, op: ops.RopeAndCache) -> Launch:
    q, k, v = map(ctx.linear, project.linears)
    params = ProjectAndRopeParams(x=ctx.operand(project.x), q=q, k=k, v=v, rotation=rotation(ctx, op))
    blocks = sum(out.width for out in project.outs) // small_m.BLOCK_OUTPUTS
    warps = small_m.warps_per_block(blocks, ctx.num_sms, tiles=1)
    decoders = (small_m.decoder_type(ctx, project.x, matrix, bucket=1) for matrix in project.matrices)
    template = (ctx.operand_type(project.x), 1, warps, *turn_arguments(ctx, op), *decoders)
    return Launch(params, template=template, grid=lambda _: (blocks,), threads=WARP_SIZE * warps)

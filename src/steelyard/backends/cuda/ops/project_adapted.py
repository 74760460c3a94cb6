"""A small step's matmul with its adapters' updates, and a gate's activation, in one launch."""

from collections.abc import Sequence

from steelyard.backends.abi import I32, Float
from steelyard.backends.cuda.common import adapters, small_m
from steelyard.backends.cuda.common.adapters import FUSED_ROWS, MOST_OUTS, TILE_RANKS, TILE_ROWS, Updates
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    L2Prefetch,
    Linear,
    Operand,
    StepView,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div, instantiated
from steelyard.backends.cuda.ops.linear import Projection, prefetch_after_gate
from steelyard.backends.cuda.ops.linear_wgmma import gate_limit
from steelyard.backends.gpu.fusion import Fusion, Rule, WideRule
from steelyard.spec import ops

CONSTANTS = adapters.CONSTANTS


class ProjectAdaptedParams(Params):
    function = "project_adapted"
    step: StepView
    updates: Updates
    shrinkers: I32
    x: Operand
    p0: Projection
    p1: Projection
    p2: Projection


class GateAdaptedParams(Params):
    function = "gate_adapted"
    step: StepView
    updates: Updates
    shrinkers: I32
    x: Operand
    gate: Linear
    up: Linear
    out: Operand
    limit: Float
    next: L2Prefetch
    prefetchers: I32


@WideRule
def adapted_matmul(ctx: Context, following: Sequence[ops.Op], bucket: int) -> Fusion | None:
    match following:
        case [ops.Project() | ops.LinearAdd() as base, ops.AddLowRank() as op, *later] if bucket <= FUSED_ROWS:
            # Such a matmul reads x in another order than the factors do.
            if not ctx.sorted_matrices.isdisjoint(base.matrices):
                return None
            activate = adapters.gate_after(ctx, base, later)
            launch = _fused(ctx, base, op, activate, bucket)
            return Fusion(2 + bool(activate), [*adapters.mark_once(ctx, op, bucket), launch])
    return None


@Rule
def adapted_matmul_of_one_token(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    return adapted_matmul.fuse(ctx, following, 1)


def _fused(
    ctx: Context, base: ops.Project | ops.LinearAdd, op: ops.AddLowRank, activate: ops.Activate | None, bucket: int
) -> Launch:
    program = ctx.program
    adds = isinstance(base, ops.LinearAdd)
    linears = [ctx.linear(linear) for linear in ((base.linear,) if isinstance(base, ops.LinearAdd) else base.linears)]
    outs = adapters.results_of(base)
    if activate:
        blocks = ceil_div(activate.out.width, small_m.GATED_BLOCK_OUTPUTS)
    else:
        blocks = sum(ceil_div(out.width, small_m.BLOCK_OUTPUTS) for out in outs)
    tiles = ceil_div(bucket, small_m.TILE_TOKENS)
    warps = small_m.warps_per_block(blocks, ctx.num_sms, tiles)
    threads = WARP_SIZE * warps

    rows = 1 if bucket == 1 else TILE_ROWS
    distinct = {update.adapter for of_out in op.updates for update in of_out}
    updates = adapters.fused_updates(ctx, op, outs, turns=min(bucket, rows, len(distinct)))
    shrinkers = adapters.count_shrinkers(updates, TILE_RANKS) * ceil_div(bucket, rows)
    operand_type = ctx.operand_type(op.x)
    shrinker = instantiated(
        "Shrink", (operand_type, adapters.factor_type(ctx, op), program.rotation(op.x), rows, TILE_RANKS, threads)
    )

    shared = {"step": ctx.step, "updates": updates, "shrinkers": shrinkers, "x": ctx.operand(op.x)}
    template: tuple[str | int, ...] = (operand_type, tiles, warps, shrinker)
    decoders = [small_m.decoder_type(ctx, op.x, matrix, bucket) for matrix in base.matrices]
    if activate:
        down, prefetchers = prefetch_after_gate(ctx, activate.out, blocks)
        params: Params = GateAdaptedParams(
            **shared,
            gate=linears[0],
            up=linears[1],
            out=ctx.operand(activate.out),
            limit=gate_limit(activate),
            next=down.rows,
            prefetchers=prefetchers,
        )
        template += (ctx.operand_type(activate.out), ACTIVATIONS[activate.activation], *decoders, down.decoder)
    else:
        projections = [Projection(linear=each, out=ctx.address(out)) for each, out in zip(linears, outs, strict=True)]
        p0, p1, p2 = projections + [Projection()] * (MOST_OUTS - len(outs))
        params = ProjectAdaptedParams(**shared, p0=p0, p1=p1, p2=p2)
        template += (adds, *decoders)
    return Launch(params, template=template, grid=lambda _: (shrinkers + blocks,), threads=threads)

"""Projections that follow one another, whatever their inputs, in one launch for a step of one token."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated

from steelyard.backends.abi import I32, Length, Struct
from steelyard.backends.cuda.common import small_m
from steelyard.backends.cuda.common.structs import ConstIntPtr, FloatPtr, Linear, Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Launch, Params, ceil_div
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.spec import ops
from steelyard.spec.formats import FLOATS

MOST_PROJECTIONS = 8

CONSTANTS = {"MOST_PROJECTIONS": MOST_PROJECTIONS}

_MOST_DECODERS = 3


class OwnProjection(Struct):
    """A linear with its input and its result. An absent one starts after the last block."""

    x: Operand
    linear: Linear
    out: FloatPtr
    decoder: I32  # which of the kernel's
    first_block: I32


class OwnProjections(Struct):
    each: Annotated[tuple[OwnProjection, ...], Length(MOST_PROJECTIONS)]


class ProjectSeveralParams(Params):
    function = "project_several"
    live_rows: ConstIntPtr
    projections: OwnProjections


def _go_together(ctx: Context, projects: Sequence[ops.Project]) -> bool:
    """A block of floats beside quantized ones would take several times as long as they do."""
    inputs = {op.x for op in projects}
    matrices = [matrix for op in projects for matrix in op.matrices]
    return (
        len(matrices) <= MOST_PROJECTIONS
        and len({(ctx.operand_type(x), x.rows) for x in inputs}) == 1
        and len({ctx.program.formats[matrix] in FLOATS.values() for matrix in matrices}) == 1
        and ctx.sorted_matrices.isdisjoint(matrices)
        and not any(map(ctx.program.rotation, inputs))
        and ctx.are_apart([*inputs, *(out for op in projects for out in op.outs)])
    )


@Rule
def projections_of_one_token(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    projects = [op for op in takewhile(lambda op: type(op) is ops.Project, following) if isinstance(op, ops.Project)]
    if len(projects) < 2 or not _go_together(ctx, projects):
        return None
    decoders: dict[str, int] = {}
    each = []
    blocks = 0
    for op in projects:
        for linear, out in zip(op.linears, op.outs, strict=True):
            decoder = decoders.setdefault(small_m.decoder_type(ctx, op.x, linear.matrix, bucket=1), len(decoders))
            projection = OwnProjection(x=ctx.operand(op.x), linear=ctx.linear(linear), out=ctx.address(out))
            projection.decoder = decoder
            projection.first_block = blocks
            each.append(projection)
            blocks += ceil_div(out.width, small_m.BLOCK_OUTPUTS)
    if len(decoders) > _MOST_DECODERS:
        return None
    each += [OwnProjection(first_block=blocks)] * (MOST_PROJECTIONS - len(each))
    x = projects[0].x
    warps = small_m.warps_per_block(blocks, ctx.num_sms, tiles=1)
    launch = Launch(
        ProjectSeveralParams(live_rows=ctx.live_rows(x), projections=OwnProjections(each=tuple(each))),
        template=(ctx.operand_type(x), 1, warps, *decoders),
        grid=lambda _: (blocks,),
        threads=WARP_SIZE * warps,
    )
    return Fusion(len(projects), [launch])

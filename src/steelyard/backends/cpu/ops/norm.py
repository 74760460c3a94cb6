"""RMS norms and layer norms, with what is fused into them."""

from steelyard.backends.abi import I32, Float
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.structs import OpArgs
from steelyard.backends.cpu.supports import ACTIVATION, NORM, ROWS, VECTOR
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Maybe
from steelyard.spec import ops


class NormalizeArgs(OpArgs):
    function = "op_normalize"
    x: structs.Buffer
    out: structs.Buffer
    norm: structs.RmsNorm


@kernel(ops.Normalize, Fields(x=ROWS, norm=NORM, out=ROWS))
def normalize(ctx: LoweringContext, op: ops.Normalize) -> NormalizeArgs:
    return NormalizeArgs(x=ctx.buffer(op.x), out=ctx.buffer(op.out), norm=ctx.norm(op.norm))


class LayerNormalizeArgs(OpArgs):
    function = "op_layer_normalize"
    x: structs.Buffer
    out: structs.Buffer
    scale: structs.Weight  # either may be absent
    bias: structs.Weight
    eps: Float
    centered: I32


@kernel(
    ops.LayerNormalize,
    Fields(x=ROWS, norm=Fields(scale=Maybe(VECTOR), bias=Maybe(VECTOR), eps=ANY, centered=ANY), out=ROWS),
)
def layer_normalize(ctx: LoweringContext, op: ops.LayerNormalize) -> LayerNormalizeArgs:
    return LayerNormalizeArgs(
        x=ctx.buffer(op.x),
        out=ctx.buffer(op.out),
        scale=ctx.weight(op.norm.scale),
        bias=ctx.weight(op.norm.bias),
        eps=op.norm.eps,
        centered=op.norm.centered,
    )


class NormalizeAddArgs(OpArgs):
    function = "op_normalize_add"
    x: structs.Buffer
    residual: structs.Buffer
    norm: structs.RmsNorm


@kernel(ops.NormalizeAdd, Fields(x=ROWS, norm=NORM, residual=ROWS, groups=ANY))
def normalize_add(ctx: LoweringContext, op: ops.NormalizeAdd) -> NormalizeAddArgs:
    return NormalizeAddArgs(x=ctx.buffer(op.x), residual=ctx.buffer(op.residual), norm=ctx.norm(op.norm))


class NormalizeThenGateArgs(OpArgs):
    function = "op_normalize_then_gate"
    x: structs.Buffer
    out: structs.Buffer
    norm: structs.RmsNorm
    gate: structs.Buffer
    activation: structs.Activation


@kernel(ops.NormalizeThenGate, Fields(x=ROWS, gate=ROWS, norm=NORM, out=ROWS, activation=ACTIVATION))
def normalize_then_gate(ctx: LoweringContext, op: ops.NormalizeThenGate) -> NormalizeThenGateArgs:
    return NormalizeThenGateArgs(
        x=ctx.buffer(op.x),
        out=ctx.buffer(op.out),
        norm=ctx.norm(op.norm),
        gate=ctx.buffer(op.gate),
        activation=structs.Activation.named(op.activation),
    )


class NormalizeGroupsArgs(OpArgs):
    """out = norm(x * silu(gate)), where the gate may be absent, with a mean square for each group of channels."""

    function = "op_normalize_groups"
    x: structs.Buffer
    gate: structs.Buffer
    out: structs.Buffer
    norm: structs.RmsNorm  # its scale spans all the groups
    groups: I32
    squares: structs.Buffer  # of each group, summed over the ranks; absent where one rank has the whole group
    ranks: I32  # that share a group


@kernel(ops.NormalizeInPlace, Fields(norm=NORM, squares=Maybe(ROWS), x=ROWS))
def normalize_in_place(ctx: LoweringContext, op: ops.NormalizeInPlace) -> NormalizeGroupsArgs:
    return NormalizeGroupsArgs(
        x=ctx.buffer(op.x),
        out=ctx.buffer(op.x),
        norm=ctx.norm(op.norm),
        groups=1,
        squares=ctx.buffer(op.squares),
        ranks=op.x.axis.ranks if op.squares else 1,
    )


@kernel(
    ops.GateThenNormalize, Fields(x=ROWS, gate=ROWS, norm=NORM, groups=ANY, squares=Maybe(ROWS), ranks=ANY, out=ROWS)
)
def gate_then_normalize(ctx: LoweringContext, op: ops.GateThenNormalize) -> NormalizeGroupsArgs:
    return NormalizeGroupsArgs(
        x=ctx.buffer(op.x),
        gate=ctx.buffer(op.gate),
        out=ctx.buffer(op.out),
        norm=ctx.norm(op.norm),
        groups=op.groups,
        squares=ctx.buffer(op.squares),
        ranks=op.ranks,
    )


class SumSquaresArgs(OpArgs):
    function = "op_sum_squares"
    x: structs.Buffer
    gate: structs.Buffer  # may be absent
    out: structs.Buffer


@kernel(ops.SumSquares, Fields(x=ROWS, out=ROWS))
def sum_squares(ctx: LoweringContext, op: ops.SumSquares) -> SumSquaresArgs:
    return SumSquaresArgs(x=ctx.buffer(op.x), out=ctx.buffer(op.out))


@kernel(ops.SumGatedSquares, Fields(x=ROWS, gate=ROWS, ranks=ANY, out=ROWS))
def sum_gated_squares(ctx: LoweringContext, op: ops.SumGatedSquares) -> SumSquaresArgs:
    return SumSquaresArgs(x=ctx.buffer(op.x), gate=ctx.buffer(op.gate), out=ctx.buffer(op.out))

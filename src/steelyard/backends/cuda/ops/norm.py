"""RMS norms and layer norms."""

from collections.abc import Iterator, Sequence

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common import hadamard, staged_operand
from steelyard.backends.cuda.common.accepts import (
    ACTIVATION,
    NORM,
    OPERAND,
    ROWS_OR_OPERAND,
    STEP,
    STEP_OPERAND,
    STEP_ROWS,
    VECTOR,
    VECTORIZED,
)
from steelyard.backends.cuda.common.structs import (
    ACTIVATIONS,
    ConstFloatPtr,
    FloatPtr,
    HalfPtr,
    Norm,
    OperandForm,
    StagedOperand,
    StepView,
    Vector,
    VoidPtr,
)
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params, ceil_div
from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Maybe, Rows
from steelyard.spec import ops
from steelyard.spec.ops import Buffer

NORM_THREADS = 512  # the most in a block

_ROWS = {  # by those of x, and of the result
    (ops.Rows.STEP, ops.Rows.STEP): "STEP_ROWS",
    (ops.Rows.STEP, ops.Rows.OUTPUT): "GATHERED_ROWS",
    (ops.Rows.OUTPUT, ops.Rows.OUTPUT): "OUTPUT_ROWS",
}

CONSTANTS = {"NORM_THREADS": NORM_THREADS} | {name: number for number, name in enumerate(_ROWS.values())}

_RUN = 8  # values that a thread moves at once
_HEADS_PER_BLOCK = 8  # a warp for each
_ROW = Rows(rows=STEP, width=VECTORIZED)


def runs_per_thread(width: int) -> int:
    return ceil_div(width, _RUN * NORM_THREADS)


def launch(params: Params, width: int, *template: str | int, groups: int = 1) -> Launch:
    """A block for each group of `width` values, of as few whole warps as hold it."""
    warps = ceil_div(width, _RUN * runs_per_thread(width) * WARP_SIZE)
    return Launch(params, template=template, grid=lambda shape: (shape.rows, groups), threads=WARP_SIZE * warps)


class RmsNormParams(Params):
    function = "rms_norm"
    step: StepView
    x: ConstFloatPtr
    norm: Norm
    width: I32
    out: StagedOperand


@hadamard.can_fuse.register
def _holds_whole_rows(op: ops.Normalize, width: int, bucket: int) -> bool:
    return True


@staged_operand.can_write.register
def _writes_any_form(op: ops.Normalize, ctx: Context, form: OperandForm, bucket: int) -> bool:
    return True


@kernel(ops.Normalize, Fields(x=Rows(width=VECTORIZED), norm=NORM, out=OPERAND))
def normalize(ctx: Context, op: ops.Normalize, bucket: int) -> Iterator[Call]:
    width = op.x.width
    params = RmsNormParams(
        step=ctx.step,
        x=ctx.address(op.x),
        norm=ctx.norm(op.norm),
        width=width,
        out=staged_operand.in_own_buffer(ctx, op.out),
    )
    rows = _ROWS[op.x.rows, op.out.rows]
    form = staged_operand.held_form(ctx, op.out, bucket)
    rotation = hadamard.fused_width(ctx, op, bucket)
    yield launch(params, width, ctx.operand_type(op.out), runs_per_thread(width), rows, rotation, form)


class LayerNormParams(Params):
    function = "layer_norm"
    step: StepView
    x: ConstFloatPtr
    norm: Norm
    bias: Vector
    width: I32
    out: VoidPtr


@kernel(
    ops.LayerNormalize,
    Fields(
        x=Rows(width=VECTORIZED),
        norm=Fields(scale=Maybe(VECTOR), bias=Maybe(VECTOR), eps=ANY, centered=ANY),
        out=ROWS_OR_OPERAND,
    ),
)
def layer_normalize(ctx: Context, op: ops.LayerNormalize, bucket: int) -> Iterator[Call]:
    width = op.x.width
    params = LayerNormParams(
        step=ctx.step,
        x=ctx.address(op.x),
        norm=Norm(scale=ctx.vector(op.norm.scale), eps=op.norm.eps, offset=0 if op.norm.scale else 1),
        bias=ctx.vector(op.norm.bias),
        width=width,
        out=ctx.address(op.out),
    )
    rows = _ROWS[op.x.rows, op.out.rows]
    yield launch(params, width, ctx.element_type(op.out), runs_per_thread(width), rows, op.norm.centered)


class RmsNormAddParams(Params):
    function = "rms_norm_add"
    step: StepView
    x: ConstFloatPtr
    norm: Norm
    width: I32
    residual: FloatPtr


@kernel(ops.NormalizeAdd, Fields(x=_ROW, norm=NORM, residual=_ROW, groups=ANY, group_width=VECTORIZED))
def normalize_add(ctx: Context, op: ops.NormalizeAdd, bucket: int) -> Iterator[Call]:
    width = op.group_width
    params = RmsNormAddParams(
        step=ctx.step, x=ctx.address(op.x), norm=ctx.norm(op.norm), width=width, residual=ctx.address(op.residual)
    )
    yield launch(params, width, runs_per_thread(width), groups=op.groups)


class RmsNormAddNormParams(Params):
    function = "rms_norm_add_norm"
    x: ConstFloatPtr
    norm: Norm
    width: I32
    factor: Vector
    residual: FloatPtr
    next: Norm
    out: HalfPtr


@Rule
def norms_between_blocks(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    """The norm after one block, any learnt factor on the residual, and the norm before the next block."""
    match following:
        case [ops.NormalizeAdd(groups=1) as add, ops.Normalize() as normalize, *_]:
            rescale = None
        case [
            ops.NormalizeAdd(groups=1) as add,
            ops.Elementwise(scale=1, activation=None, other=None) as rescale,
            ops.Normalize() as normalize,
            *_,
        ] if rescale.x is rescale.out is add.residual:
            pass
        case _:
            return None
    if normalize.x is not add.residual or normalize.rows is not add.rows or ctx.program.rotation(normalize.out):
        return None
    width = add.x.width
    params = RmsNormAddNormParams(
        x=ctx.address(add.x),
        norm=ctx.norm(add.norm),
        width=width,
        factor=ctx.vector(rescale.factor if rescale else None),
        residual=ctx.address(add.residual),
        next=ctx.norm(normalize.norm),
        out=ctx.address(normalize.out),
    )
    fused = launch(params, width, ctx.operand_type(normalize.out), runs_per_thread(width))
    return Fusion(3 if rescale else 2, [fused])


class RmsNormGroupsParams(Params):
    function = "rms_norm_groups"
    step: StepView
    x: ConstFloatPtr
    gate: ConstFloatPtr
    norm: Norm
    width: I32
    squares: ConstFloatPtr
    ranks: I32
    out: VoidPtr


@kernel(ops.NormalizeInPlace, Fields(norm=NORM, squares=Maybe(STEP_ROWS), x=_ROW))
def normalize_in_place(ctx: Context, op: ops.NormalizeInPlace, bucket: int) -> Iterator[Call]:
    width = op.x.width
    params = RmsNormGroupsParams(
        step=ctx.step,
        x=ctx.address(op.x),
        gate=0,
        norm=ctx.norm(op.norm),
        width=width,
        squares=ctx.address(op.squares) if op.squares else 0,
        ranks=op.x.axis.ranks if op.squares else 1,
        out=ctx.address(op.x),
    )
    yield launch(params, width, ctx.element_type(op.x), runs_per_thread(width))


@kernel(
    ops.GateThenNormalize,
    Fields(
        x=_ROW,
        gate=_ROW,
        norm=NORM,
        groups=ANY,
        group_width=VECTORIZED,
        squares=Maybe(STEP_ROWS),
        out=STEP_OPERAND,
        ranks=ANY,
    ),
)
def gate_then_normalize(ctx: Context, op: ops.GateThenNormalize, bucket: int) -> Iterator[Call]:
    width = op.group_width
    params = RmsNormGroupsParams(
        step=ctx.step,
        x=ctx.address(op.x),
        gate=ctx.address(op.gate),
        norm=ctx.norm(op.norm),
        width=width,
        squares=ctx.address(op.squares) if op.squares else 0,
        ranks=op.ranks,
        out=ctx.address(op.out),
    )
    yield launch(params, width, ctx.operand_type(op.out), runs_per_thread(width), groups=op.groups)


class SumSquaresParams(Params):
    function = "sum_squares"
    step: StepView
    x: ConstFloatPtr
    gate: ConstFloatPtr
    width: I32
    out: FloatPtr


def _sum_squares(ctx: Context, x: Buffer, gate: Buffer | None, out: Buffer) -> Launch:
    params = SumSquaresParams(
        step=ctx.step, x=ctx.address(x), gate=ctx.address(gate) if gate else 0, width=x.width, out=ctx.address(out)
    )
    return launch(params, x.width, runs_per_thread(x.width))


@kernel(ops.SumSquares, Fields(x=_ROW, out=STEP_ROWS))
def sum_squares(ctx: Context, op: ops.SumSquares, bucket: int) -> Iterator[Call]:
    yield _sum_squares(ctx, op.x, None, op.out)


@kernel(ops.SumGatedSquares, Fields(x=_ROW, gate=_ROW, ranks=ANY, out=STEP_ROWS))
def sum_gated_squares(ctx: Context, op: ops.SumGatedSquares, bucket: int) -> Iterator[Call]:
    yield _sum_squares(ctx, op.x, op.gate, op.out)


class RmsNormGatedParams(Params):
    function = "rms_norm_gated"
    step: StepView
    x: ConstFloatPtr
    gate: ConstFloatPtr
    norm: Norm
    heads: I32
    out: HalfPtr


@kernel(ops.NormalizeThenGate, Fields(x=STEP_ROWS, gate=STEP_ROWS, norm=NORM, out=STEP_OPERAND, activation=ACTIVATION))
def normalize_then_gate(ctx: Context, op: ops.NormalizeThenGate, bucket: int) -> Iterator[Call]:
    head_size = op.norm.scale.elements
    heads = op.x.width // head_size
    blocks = ceil_div(heads, _HEADS_PER_BLOCK)
    params = RmsNormGatedParams(
        step=ctx.step,
        x=ctx.address(op.x),
        gate=ctx.address(op.gate),
        norm=ctx.norm(op.norm),
        heads=heads,
        out=ctx.address(op.out),
    )
    yield Launch(
        params,
        template=(ctx.operand_type(op.out), head_size, ACTIVATIONS[op.activation]),
        grid=lambda shape: (shape.rows, blocks),
        threads=WARP_SIZE * _HEADS_PER_BLOCK,
    )

"""RMS norms and layer norms, all by one shader. A workgroup has one group of one row."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.gpu.structs import ACTIVATIONS, ConstIntPtr, FloatPtr, Norm, StepView, Vector
from steelyard.backends.kernel import kernel
from steelyard.backends.supports import ANY, Fields, Maybe, OneOf
from steelyard.backends.vulkan.common.accepts import ACTIVATION, NORM, ROWS, STEP_ROWS, VECTOR
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec import ops
from steelyard.spec.ops import Buffer

_VALUES_A_THREAD = 4  # at least


class NormParams(Params):
    function = "norm"
    step: StepView
    live_rows: ConstIntPtr
    x: FloatPtr
    gate: FloatPtr
    norm: Norm
    bias: Vector
    groups: I32
    out: FloatPtr


def _launch(
    ctx: Context,
    x: Buffer,
    norm: Norm,
    out: Buffer,
    groups: int = 1,
    gate: Buffer | None = None,
    bias: Vector | None = None,
    **switches: int,
) -> Launch:
    """norm.slang describes the switches."""
    params = NormParams(
        step=ctx.step,
        live_rows=ctx.live_rows(out),
        x=ctx.address(x),
        gate=ctx.address(gate) if gate else 0,
        norm=norm,
        bias=bias or Vector(),
        groups=groups,
        out=ctx.address(out),
    )
    width = x.width // groups
    size = ctx.features.subgroup_size
    threads = min(size * ceil_div(width, _VALUES_A_THREAD * size), ctx.features.max_threads)
    defines = {"WIDTH": width, "GATHERS": x.rows is not out.rows, **switches}
    return Launch(params, grid=lambda shape: (shape.rows, groups), threads=threads, defines=defines)


@kernel(ops.Normalize, Fields(x=ROWS, norm=NORM, out=ROWS))
def normalize(ctx: Context, op: ops.Normalize, bucket: int) -> Iterator[Launch]:
    yield _launch(ctx, op.x, ctx.norm(op.norm), op.out)


@kernel(
    ops.LayerNormalize,
    Fields(x=ROWS, norm=Fields(scale=Maybe(VECTOR), bias=Maybe(VECTOR), eps=ANY, centered=ANY), out=ROWS),
)
def layer_normalize(ctx: Context, op: ops.LayerNormalize, bucket: int) -> Iterator[Launch]:
    norm = Norm(scale=ctx.vector(op.norm.scale), eps=op.norm.eps)
    yield _launch(ctx, op.x, norm, op.out, bias=ctx.vector(op.norm.bias), CENTERED=op.norm.centered)


@kernel(ops.NormalizeInPlace, Fields(norm=NORM, squares=OneOf(None), x=ROWS))
def normalize_in_place(ctx: Context, op: ops.NormalizeInPlace, bucket: int) -> Iterator[Launch]:
    yield _launch(ctx, op.x, ctx.norm(op.norm), op.x)


@kernel(ops.NormalizeAdd, Fields(x=STEP_ROWS, norm=NORM, residual=STEP_ROWS, groups=ANY))
def normalize_add(ctx: Context, op: ops.NormalizeAdd, bucket: int) -> Iterator[Launch]:
    yield _launch(ctx, op.x, ctx.norm(op.norm), op.residual, op.groups, ADDS=True)


@kernel(ops.NormalizeThenGate, Fields(x=STEP_ROWS, gate=STEP_ROWS, norm=NORM, out=STEP_ROWS, activation=ACTIVATION))
def normalize_then_gate(ctx: Context, op: ops.NormalizeThenGate, bucket: int) -> Iterator[Launch]:
    heads = op.x.width // op.norm.scale.elements
    yield _launch(ctx, op.x, ctx.norm(op.norm), op.out, heads, op.gate, GATE=ACTIVATIONS[op.activation])

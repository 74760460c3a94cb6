"""Matmuls, with what is fused into them."""

from collections.abc import Iterator, Sequence

from steelyard.backends.gpu.fusion import Fusion, Rule
from steelyard.backends.gpu.structs import GATED_ACTIVATIONS
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Range, Rows
from steelyard.backends.vulkan.common.accepts import GATED_ACTIVATION
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch
from steelyard.backends.vulkan.products import matmul, matvec, stage
from steelyard.backends.vulkan.products.accepts import LINEAR, OPERAND
from steelyard.backends.vulkan.products.product import MOST_TARGETS, Product, Result
from steelyard.spec import ops
from steelyard.spec.program import Program


def scratch(program: Program, op: ops.Op) -> Iterator[Scratch]:
    for x, matrices in op.products.items():
        yield from stage.scratch(program, x, matrices[0].width)


def multiply(ctx: Context, product: Product, bucket: int) -> Iterator[Launch]:
    rows = min(bucket, ctx.program.capacity(product.x.rows))
    return (matvec if rows <= matvec.MOST_ROWS else matmul).lower(ctx, product, rows)


def _projections(op: ops.Project) -> Product:
    return Product(op.x, op.linears, op.outs)


def _gate(op: ops.GatedLinear) -> Product:
    return Product(op.x, (op.gate, op.up), (op.out,), Result.GATE_OF_TWO, GATED_ACTIVATIONS[op.activation], op.limit)


@kernel(ops.Project, Fields(x=OPERAND, linears=Each(LINEAR, count=Range(1, MOST_TARGETS)), outs=Each(Rows())), scratch)
def project(ctx: Context, op: ops.Project, bucket: int) -> Iterator[Launch]:
    return multiply(ctx, _projections(op), bucket)


@kernel(ops.LinearAdd, Fields(x=OPERAND, linear=LINEAR, residual=Rows()), scratch)
def linear_add(ctx: Context, op: ops.LinearAdd, bucket: int) -> Iterator[Launch]:
    return multiply(ctx, Product(op.x, (op.linear,), (op.residual,), Result.ADDED), bucket)


@kernel(
    ops.GatedLinear,
    Fields(x=OPERAND, gate=LINEAR, up=LINEAR, out=OPERAND, activation=GATED_ACTIVATION, limit=ANY),
    scratch,
)
def gated_linear(ctx: Context, op: ops.GatedLinear, bucket: int) -> Iterator[Launch]:
    return multiply(ctx, _gate(op), bucket)


def with_norm(ctx: Context, norm: ops.Op, reader: ops.Op, product: Product) -> list[Launch] | None:
    """One token's product and the norm before it, in one launch, if that is possible."""
    if not isinstance(norm, ops.Normalize) or norm.out is not product.x or norm.x.rows is not norm.out.rows:
        return None
    fits = all(matvec.fits_in_shared(ctx, part) for part in product.by_format(ctx))
    if not fits or not ctx.are_apart([norm.x, *reader.buffers]):
        return None
    return list(matvec.lower(ctx, product, 1, matvec.FusedNorm(norm, is_kept=not ctx.ends_in(norm.out, [reader]))))


@Rule
def normalize_and_multiply(ctx: Context, following: Sequence[ops.Op]) -> Fusion | None:
    match following:
        case [norm, ops.Project() as reader, *_]:
            launches = with_norm(ctx, norm, reader, _projections(reader))
        case [norm, ops.GatedLinear() as reader, *_]:
            launches = with_norm(ctx, norm, reader, _gate(reader))
        case _:
            return None
    return Fusion(2, launches) if launches else None

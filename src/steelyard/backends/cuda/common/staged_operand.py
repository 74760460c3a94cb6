"""Which matmuls run on wgmma, in which form each reads its operand, and who brings the operand into that form.

Where a buffer has one reader, the op that writes it does so if it can (`can_write`). Otherwise a small kernel makes a
copy in scratch. So an op that knows nothing of forms is still right.
"""

from collections.abc import Iterator
from functools import singledispatch

from steelyard.backends.abi import I32
from steelyard.backends.cuda.buckets import HOPPER_SMALL_M_ROWS, SMALL_M_ROWS
from steelyard.backends.cuda.common.structs import FP8_GROUP, ConstHalfPtr, ConstIntPtr, OperandForm, StagedOperand
from steelyard.backends.cuda.common.workspace import CONVERTED
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.formats import F16, F32, FLOATS, FP8, Packing
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

Product = ops.Project | ops.LinearAdd | ops.GatedLinear

_CHUNK = 32  # columns, within which fragment order moves values
_WIDE_TILE_ROWS = 128  # of weights
_MOST_TOKENS = 128  # whose scales a matmul copies at once, live or not
_THREADS = 256
_SHORT_PRODUCT = 3e8  # multiplications, below which the small-M kernel wins on an H100, as it starts sooner


def takes_fp8(ctx: Context, matrix: Weight) -> bool:
    """Whether the checkpoint asks for a matrix's operand in FP8, and `multiply_fp8` can apply its scales."""
    format = ctx.program.formats[matrix]
    stack = ctx.stacks[matrix]
    if not isinstance(format, Packing) or format.activations != "fp8" or format.codes.format != FP8:
        return False
    tables = stack.tables
    assert tables
    in_blocks = 1 << tables.row_shift >= _WIDE_TILE_ROWS and 1 << tables.column_shift >= FP8_GROUP
    plain = tables.scale_format.name in FLOATS and not stack.transposed
    return plain and stack.width % FP8_GROUP == 0 and (tables.across == 1 or in_blocks)


def _is_low_rank_factor(ctx: Context, op: Product) -> bool:
    """Whether a matmul is one of the chain around latent or compressed attention, where FP8's errors add up."""
    trace = ctx.program.trace
    if isinstance(op, ops.Project):
        return any(cache.planes == 1 for cache in trace.caches)
    return isinstance(trace.writers.get(op.x), ops.ProjectGroups)


def form_of(ctx: Context, op: Product, bucket: int) -> OperandForm | None:
    """The form in which a matmul reads its operand, or None if it does not run on wgmma."""
    if not ctx.hopper or bucket <= HOPPER_SMALL_M_ROWS:
        return None
    if bucket <= SMALL_M_ROWS and bucket * sum(matrix.elements for matrix in op.matrices) < _SHORT_PRODUCT:
        return None
    formats = {ctx.program.formats[matrix] for matrix in op.matrices}
    if formats == {ctx.precision.operand(op.x).format}:
        return OperandForm.ROW_MAJOR
    # Queries, keys and a recurrence's inputs magnify an error, so rounding to FP8 costs most in a projection.
    may_round = not isinstance(op, ops.Project)
    if (
        may_round
        and len(formats) == 1
        and all(takes_fp8(ctx, matrix) for matrix in op.matrices)
        and not _is_low_rank_factor(ctx, op)
    ):
        return OperandForm.FP8_GROUPS
    # Decoding these would take more registers than the kernel has.
    too_wide = F32 in formats or any(map(ctx.is_unsorted, op.matrices))
    return None if too_wide or op.x.width % _CHUNK else OperandForm.FRAGMENT_ORDER


@singledispatch
def can_write(op: ops.Op, ctx: Context, form: OperandForm, bucket: int) -> bool:
    """Whether an op's kernel can leave its result in a form. Op modules register."""
    return False


def held_form(ctx: Context, x: Buffer, bucket: int) -> OperandForm:
    """The form in which x's own buffer holds it."""
    trace = ctx.program.trace
    users = [trace.ops[index] for index in trace.lifetimes[x] if x in trace.ops[index].buffers]
    read_outside = any(x in each.outputs.values() for each in trace.passes)
    if read_outside or len(users) != 2:
        return OperandForm.ROW_MAJOR
    writer, reader = users
    reordered = any(matrix in ctx.sorted_matrices for matrix in reader.matrices)  # see act_order.py
    form = form_of(ctx, reader, bucket) if isinstance(reader, Product) and not reordered else None
    return form if form and can_write(writer, ctx, form, bucket) else OperandForm.ROW_MAJOR


def _laid_out(ctx: Context, x: Buffer, address: int) -> StagedOperand:
    """FP8's scales follow its codes, which take half of the room."""
    rows = ctx.program.capacity(x.rows)
    pitch = ceil_div(rows, _MOST_TOKENS) * _MOST_TOKENS
    return StagedOperand(data=address, scales=address + rows * x.width, scales_pitch=pitch)


def in_own_buffer(ctx: Context, x: Buffer) -> StagedOperand:
    return _laid_out(ctx, x, ctx.address(x))


def place(ctx: Context, x: Buffer, form: OperandForm) -> StagedOperand:
    """Where x is in a form, once `stage` has run."""
    return in_own_buffer(ctx, x) if form is OperandForm.ROW_MAJOR else _laid_out(ctx, x, ctx.address(CONVERTED))


def scratch(program: Program, x: Buffer) -> Iterator[Scratch]:
    yield Scratch(CONVERTED, F16.nbytes(program.capacity(x.rows) * x.width))


class StageOperandParams(Params):
    function = "stage_operand"
    live_rows: ConstIntPtr
    width: I32
    x: ConstHalfPtr
    staged: StagedOperand


def stage(ctx: Context, x: Buffer, form: OperandForm) -> Iterator[Launch]:
    """The launch that copies a row-major x to its `place`, unless it is there."""
    if form is OperandForm.ROW_MAJOR:
        return
    blocks = ceil_div(x.width, 8 * _THREADS)
    yield Launch(
        StageOperandParams(live_rows=ctx.live_rows(x), width=x.width, x=ctx.address(x), staged=place(ctx, x, form)),
        template=(ctx.operand_type(x), form),
        grid=lambda shape: (shape.rows, blocks),
        threads=_THREADS,
    )

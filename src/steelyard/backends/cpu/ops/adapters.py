"""LoRA adapters. Their factors are small, so they stay row-major, and each row takes its own adapter's."""

from collections.abc import Iterator
from typing import Annotated

from steelyard.backends.abi import I32, Float, Length, Pointer, Struct
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.matmul import MAX_LINEARS
from steelyard.backends.cpu.structs import Element, FloatPointer, OpArgs
from steelyard.backends.cpu.supports import TOKEN_ROWS, VECTOR
from steelyard.backends.kernel import Scratch, kernel
from steelyard.backends.supports import ANY, Each, Fields, Range
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.program import Program
from steelyard.spec.weights import MAX_ADAPTERS, LowRank

SHRUNK = "rows times adapters' first factors"

_BytePointer = Annotated[int, Pointer("const uint8_t")]


class Update(Struct):
    """A `LowRank`. An absent one has a rank of 0."""

    a: _BytePointer
    b: _BytePointer
    a_element: Element
    b_element: Element
    rank: I32
    scale: Float


class AdaptedOutput(Struct):
    out: structs.Buffer
    by_adapter: Annotated[tuple[Update, ...], Length(1 + MAX_ADAPTERS)]


class AddLowRankArgs(OpArgs):
    function = "op_add_low_rank"
    x: structs.Buffer
    count: I32  # of outputs
    outputs: Annotated[tuple[AdaptedOutput, ...], Length(MAX_LINEARS)]
    largest_rank: I32
    shrunk: FloatPointer  # scratch, [row][output][largest_rank]


def scratch(program: Program, op: ops.AddLowRank) -> Iterator[Scratch]:
    yield Scratch(SHRUNK, F32.nbytes(program.limits.rows * len(op.outs) * op.largest_rank))


_UPDATES = Each(Fields(adapter=ANY, a=VECTOR, b=VECTOR, scale=ANY))


@kernel(
    ops.AddLowRank,
    Fields(x=TOKEN_ROWS, updates=Each(_UPDATES, count=Range(most=MAX_LINEARS)), outs=Each(TOKEN_ROWS)),
    scratch,
)
def add_low_rank(ctx: LoweringContext, op: ops.AddLowRank) -> AddLowRankArgs:
    args = AddLowRankArgs(
        x=ctx.buffer(op.x), count=len(op.outs), largest_rank=op.largest_rank, shrunk=ctx.address(SHRUNK)
    )
    for output, updates, out in zip(args.outputs, op.updates, op.outs, strict=False):
        output.out = ctx.buffer(out)
        for update in updates:
            output.by_adapter[update.adapter] = _lowered(ctx, update)  # type: ignore[index]
    return args


def _lowered(ctx: LoweringContext, update: LowRank) -> Update:
    formats = ctx.program.formats
    return Update(
        a=ctx.address(update.a),
        b=ctx.address(update.b),
        a_element=Element[formats[update.a].name],
        b_element=Element[formats[update.b].name],
        rank=update.rank,
        scale=update.scale,
    )

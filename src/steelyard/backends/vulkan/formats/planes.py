"""A loaded matrix as kernels are given it."""

from steelyard.backends.abi import U32, Struct
from steelyard.backends.gpu.structs import BytePtr
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.formats import groups_in_row
from steelyard.spec.weights import Weight


class Planes(Struct):
    """A matrix, or a stack of them, in the layout of `matrix.slang`."""

    data: BytePtr
    groups: U32  # in all, from which the place of each plane follows


def planes_of(ctx: Context, matrix: Weight) -> Planes:
    stack = ctx.stacks[matrix]
    return Planes(data=ctx.address(matrix), groups=stack.count * stack.rows * groups_in_row(stack))

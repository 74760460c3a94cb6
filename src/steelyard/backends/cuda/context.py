"""What a lowering is given: the program, where its regions are, and its parts as the structs that kernels take."""

from collections.abc import Mapping
from copy import copy

from steelyard.backends import matrices
from steelyard.backends.cuda import formats
from steelyard.backends.cuda.common import structs
from steelyard.backends.cuda.precision import Precision
from steelyard.backends.gpu.context import GpuContext
from steelyard.backends.layout import Key, Layout
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program, Space
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Weight


class Context(GpuContext):
    def __init__(
        self, program: Program, layout: Layout, base: int, num_sms: int, hopper: bool = False, pinned_base: int = 0
    ) -> None:
        self.num_sms = num_sms
        self.hopper = hopper  # kernels may use common/hopper.cuh; a plan's scratch must serve either way
        self.sorted_matrices: set[Weight] = set()  # by common/act_order.py, once they are loaded
        self.precision = Precision(program)  # replaced once the weights are there to be measured
        self.bases = {Space.DEVICE: base, Space.HOST: pinned_base}
        super().__init__(program, layout, matrices.stacks(program) | formats.joined_tables(program))

    def address(self, key: Key) -> int:
        region = self.layout.regions[key]
        return self.bases[region.space] + region.offset

    def within(self, layout: Layout, stacks: Mapping[Weight, matrices.Stack]) -> "Context":
        """The same program, with some of its regions and matrices changed."""
        changed = copy(self)
        changed.layout = layout
        changed.stacks = {**self.stacks, **stacks}
        return changed

    def is_unsorted(self, matrix: Weight) -> bool:
        """Whether each of a matrix's columns must look up its group."""
        return self.stacks[matrix].coding.endswith(matrices.REORDERED) and matrix not in self.sorted_matrices

    # C++ types, for template arguments.

    def operand_type(self, buffer: Buffer) -> str:
        return formats.FLOAT_TYPES[self.precision.operand(buffer).format.name]

    def element_type(self, buffer: Buffer) -> str:
        """For a kernel that takes either float32 rows or an operand."""
        return self.operand_type(buffer) if buffer.operand else "Fp32"

    def cache_type(self, cache: PagedCache) -> str:
        return formats.CACHE_TYPES[self.precision.cache(cache)]

    def decoder_type(self, matrix: Weight) -> str:
        decoder = formats.decoder_type(matrix, self.program.formats[matrix])
        return f"Unsorted<{decoder}>" if self.is_unsorted(matrix) else decoder

    # Structs, for parameters.

    def operand(self, buffer: Buffer) -> structs.Operand:
        scale = self.precision.operand(buffer).scale
        return structs.Operand(data=self.address(buffer), scale=scale, inverse_scale=1 / scale)

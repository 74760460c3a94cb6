"""What a lowering is given: the program, the device's features, and the address of each region."""

from collections.abc import Callable

from steelyard.backends import matrices
from steelyard.backends.gpu.context import GpuContext
from steelyard.backends.layout import Key, Layout, Region
from steelyard.backends.vulkan.features import Features
from steelyard.spec.program import Program


class Context(GpuContext):
    """An arena may be in several allocations, so no kernel may reach one region from the address of another."""

    def __init__(self, program: Program, layout: Layout, features: Features, locate: Callable[[Region], int]) -> None:
        self.features = features
        self._locate = locate
        super().__init__(program, layout, matrices.stacks(program))

    def address(self, key: Key) -> int:
        return self._locate(self.layout.regions[key])

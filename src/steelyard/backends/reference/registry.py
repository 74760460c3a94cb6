"""The reference back end, as a plan sees it."""

from steelyard.backends.kernel import KernelRegistry, host_runtime_bytes
from steelyard.spec.formats import Format
from steelyard.spec.program import Program


class ReferenceRegistry(KernelRegistry):
    """The reference's kernels need no scratch, since they allocate as they like."""

    name = "reference"
    package = "steelyard.backends.reference.ops"
    chunk = 512
    offloads = frozenset({"tables"})
    operand_bytes = 4

    def runtime_bytes(self, program: Program) -> int:
        return host_runtime_bytes(program)

    def arithmetic(self, format: Format) -> str:
        return "f32"

"""The CPU back end as a plan sees it. Importing it loads neither NumPy nor native code."""

from collections.abc import Iterator

from steelyard.backends.cpu.structs import PANEL
from steelyard.backends.kernel import KernelRegistry, Scratch, host_runtime_bytes
from steelyard.backends.matrices import distinct_stacks
from steelyard.backends.offload import experts
from steelyard.spec.formats import BF16, F32, FP8, Format, Packing, PartRole
from steelyard.spec.program import Program

STAGING = "staging"  # the region that the loader reads matrices into, before it repacks them
LOADERS = 8  # threads that read and repack at once, each in its own part of that region
PIECE_BYTES = 512 << 10  # of one read: small enough to be repacked from the L2 cache


class CpuRegistry(KernelRegistry):
    name = "cpu"
    package = "steelyard.backends.cpu.ops"
    chunk = 512
    offloads = frozenset({"layers", "expert_slots", "tables"})
    operand_bytes = F32.block_bytes

    def common_scratch(self, program: Program) -> Iterator[Scratch]:
        largest = max((stack.staging_bytes(PIECE_BYTES, PANEL) for stack in distinct_stacks(program)), default=0)
        yield Scratch(STAGING, LOADERS * largest)
        for op in experts.layers_of(program.trace).values() if experts.are_offloaded(program) else ():
            yield from experts.scratch(program, op)

    def runtime_bytes(self, program: Program) -> int:
        return host_runtime_bytes(program)

    def arithmetic(self, format: Format) -> str:
        codes = format.part(PartRole.CODES) if isinstance(format, Packing) else None
        if codes and codes.formats[0] == FP8:  # they are dequantized to floats
            return "f32"
        if format.quantized:
            return "int8"
        return "bf16" if format == BF16 else "f32"

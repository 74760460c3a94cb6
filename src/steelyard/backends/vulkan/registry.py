"""The Vulkan back end as a plan sees it, and the lowering of an op through its kernel."""

from collections.abc import Iterable

from steelyard.backends.gpu.buckets import buckets_up_to
from steelyard.backends.gpu.fusion import fused_calls
from steelyard.backends.kernel import MIB, KernelRegistry, Scratch
from steelyard.backends.offload import experts
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.formats.repack import staging_scratch
from steelyard.backends.vulkan.kept_experts import KeptExperts
from steelyard.backends.vulkan.launch import Launch
from steelyard.backends.vulkan.ops.offload import host_scratch
from steelyard.spec.formats import Format
from steelyard.spec.ops import Op
from steelyard.spec.program import Program, Space


class VulkanRegistry(KernelRegistry):
    name = "vulkan"
    package = "steelyard.backends.vulkan.ops"
    space = Space.DEVICE
    chunk = 1024
    sparse_chunk = 2048
    shared_chunk = 128
    shared_seconds = 0.032
    offloads = frozenset({"layers", "expert_slots", "tables"})
    moves_experts = False
    runtime_basis = "estimated"
    runs_ranks = False
    operand_bytes = 4

    def lower(self, ctx: Context, op: Op) -> dict[int, list[Launch]]:
        """An op's launches, for each bucket that the program's limits allow."""
        return {bucket: list(self._lower(ctx, op, bucket)) for bucket in buckets_up_to(ctx.program.capacity(op.rows))}

    def _lower(self, ctx: Context, op: Op, bucket: int) -> Iterable[Launch]:
        if op in (fused := fused_calls(ctx, self.modules, bucket)):
            return fused[op]
        return self.kernels[type(op)].lower(ctx, op, bucket)

    def common_scratch(self, program: Program) -> Iterable[Scratch]:
        yield staging_scratch(program)

    def scratch(self, program: Program) -> list[Scratch]:
        if not experts.are_offloaded(program):
            return super().scratch(program)
        return [*super().scratch(KeptExperts(program).program), *host_scratch(program)]

    def runtime_bytes(self, program: Program) -> int:
        """Room for any driver's context, pipelines and command buffers. With an H100 they take 20 MiB."""
        return 256 * MIB

    def host_runtime_bytes(self, program: Program) -> int:
        """The interpreter, the driver and a load's pieces. With an H100 they take 320 MiB."""
        return 512 * MIB

    def arithmetic(self, format: Format) -> str:
        return "bf16"

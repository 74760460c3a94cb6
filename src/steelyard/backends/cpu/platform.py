"""The `cpu` back end, as the planner sees it."""

from typing import TYPE_CHECKING

from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.platform import HostPlatform

if TYPE_CHECKING:
    from steelyard.backends.backend import Backend
    from steelyard.backends.layout import Layout
    from steelyard.spec.program import Program


class CpuPlatform(HostPlatform):
    kernels = CpuRegistry()

    def backend_class(self) -> "type[Backend]":
        from steelyard.backends.cpu.backend import CpuBackend

        return CpuBackend

    def new_backend(self, program: "Program", layout: "Layout", threads: int) -> "Backend":
        if not layout.host_experts:
            return super().new_backend(program, layout, threads)
        from steelyard.backends.cpu.expert_cache import CachingCpuBackend

        return CachingCpuBackend(program, layout, threads)

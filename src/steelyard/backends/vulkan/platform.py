"""The `vulkan` back end, as the planner sees it."""

from typing import TYPE_CHECKING

from steelyard.backends.platform import CardSpec, DeviceQuery, LocalDevice, Platform
from steelyard.backends.vulkan.registry import VulkanRegistry

if TYPE_CHECKING:
    from steelyard.backends.backend import Backend


class VulkanPlatform(Platform):
    kernels = VulkanRegistry()
    label = "Vulkan"
    needs_self_test = True

    def discover(self, query: DeviceQuery) -> LocalDevice | None:
        from steelyard.backends.vulkan.discovery import choose_device

        return choose_device(query)

    def backend_class(self) -> "type[Backend]":
        from steelyard.backends.vulkan.backend import VulkanBackend

        return VulkanBackend

    def runs_on(self, card: CardSpec) -> bool:
        return card.vulkan

"""The back ends, by name. To add one, add its folder, and its platform to this list."""

from steelyard.backends.cpu.platform import CpuPlatform
from steelyard.backends.cuda.platform import CudaPlatform
from steelyard.backends.kernel import KernelRegistry
from steelyard.backends.platform import Platform
from steelyard.backends.reference.platform import ReferencePlatform
from steelyard.backends.vulkan.platform import VulkanPlatform

# Slowest first: `--device auto` takes the last that can be used.
_ALL = (
    ReferencePlatform(),
    CpuPlatform(),
    VulkanPlatform(),
    CudaPlatform(),
)

PLATFORMS: dict[str, Platform] = {platform.kernels.name: platform for platform in _ALL}
REGISTRIES: dict[str, KernelRegistry] = {name: platform.kernels for name, platform in PLATFORMS.items()}

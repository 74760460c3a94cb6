"""One open Vulkan device, and the memory that is allocated on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from steelyard.backends.vulkan.physical import physical_device
from steelyard.errors import DeviceLost, Refused

_USAGE = (
    vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = _LOCAL | _MAPPED | _CACHED  # a type with any other flag is for a special purpose


@contextmanager
def explained() -> Iterator[None]:
    """Turn the driver's errors, which have no text, into messages."""
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory) as error:
        raise Refused("the GPU has less free memory than the plan's budget; lower --memory, or free some") from error
    except vk.VkErrorDeviceLost as error:
        raise DeviceLost(
            "the Vulkan device was lost: its driver reset it after a fault or a step that took too long, "
            "and `dmesg` may say which. Load the model again, or use --device cpu"
        ) from error
    except vk.VkError as error:
        raise RuntimeError(f"the Vulkan driver failed: {type(error).__name__}") from error


@dataclass(frozen=True)
class Allocation:
    buffer: Any  # over all of it
    address: int  # for shaders
    nbytes: int
    mapped: NDArray[np.uint8] | None  # of one in host memory; it dangles once that is freed

    def at(self, offset: int = 0) -> "Place":
        return Place(self, offset)

    @property
    def array(self) -> NDArray[np.uint8]:
        assert self.mapped is not None
        return self.mapped


@dataclass(frozen=True)
class Place:
    """Where a copy starts or arrives."""

    allocation: Allocation
    offset: int

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset


class Device:
    """`cleanup` frees whatever is made on it, in reverse order."""

    def __init__(self, cleanup: ExitStack, uuid: str | None) -> None:
        assert uuid, "a Vulkan back end is made by `Device.new_backend`, which names its GPU"
        self.cleanup = cleanup
        self.physical = physical_device(uuid)
        self.features = self.physical.features
        self.handle = self.physical.create_device()
        cleanup.callback(vk.vkDestroyDevice, self.handle, None)

    def own(self, handle: Any, destroy: Callable[..., None], cleanup: ExitStack | None = None) -> Any:
        (cleanup or self.cleanup).callback(self._when_idle, destroy, handle)
        return handle

    def _when_idle(self, destroy: Callable[..., None], handle: Any) -> None:
        vk.lib.vkDeviceWaitIdle(self.handle)  # its status is ignored, since a lost device must be freed too
        destroy(self.handle, handle, None)

    def allocate(self, nbytes: int, on_host: bool = False, cleanup: ExitStack | None = None) -> Allocation:
        """Memory that is not initialised. Shaders and copies reach either kind; the host reaches only its own."""
        handle = self.handle
        buffer = vk.vkCreateBuffer(handle, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE), None)
        self.own(buffer, vk.vkDestroyBuffer, cleanup)
        needs = vk.vkGetBufferMemoryRequirements(handle, buffer)
        info = vk.VkMemoryAllocateInfo(
            pNext=vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
            allocationSize=needs.size,
            memoryTypeIndex=self._memory_type(needs.memoryTypeBits, needs.size, on_host),
        )
        memory = self.own(vk.vkAllocateMemory(handle, info, None), vk.vkFreeMemory, cleanup)
        vk.vkBindBufferMemory(handle, buffer, memory, 0)
        address = vk.lib.vkGetBufferDeviceAddress(handle, vk.ffi.addressof(vk.VkBufferDeviceAddressInfo(buffer=buffer)))
        mapped = np.frombuffer(vk.vkMapMemory(handle, memory, 0, nbytes, 0), np.uint8) if on_host else None
        return Allocation(buffer, address, nbytes, mapped)

    def _memory_type(self, allowed: int, nbytes: int, on_host: bool) -> int:
        types = {
            index: (flags, heap)
            for index, (flags, heap) in enumerate(self.physical.memory_types())
            if allowed >> index & 1 and not flags & ~_ORDINARY
        }
        if on_host:
            mapped = {index: flags for index, (flags, _) in types.items() if flags & _MAPPED == _MAPPED}
            return min(mapped, key=lambda index: (not mapped[index] & _CACHED, mapped[index] & _LOCAL))
        heaps = self.physical.heaps()
        choices = self.physical.arena_heaps()
        best = next((heap for heap in choices if heaps[heap][0] >= nbytes), choices[0])
        return next(index for index, (_, heap) in types.items() if heap == best)  # drivers list the plainest first

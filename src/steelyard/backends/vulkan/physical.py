"""The devices that the Vulkan loader lists, and what each says of itself. Nothing is allocated on them here."""

import os
import re
import weakref
from dataclasses import replace
from functools import cache, cached_property
from typing import Any
from uuid import UUID

import vulkan as vk

from steelyard.backends.vulkan.features import MAX_THREADS, PARAMETER_BYTES, Features, MatrixShape
from steelyard.errors import Refused

PLAIN_VARIABLE = "STEELYARD_VULKAN_PLAIN"  # if set, neither cooperative matrices nor integer dot products are used
SUBGROUP_VARIABLE = "STEELYARD_VULKAN_SUBGROUP"  # a size to use, of those that the device has

_API = vk.VK_MAKE_VERSION(1, 3, 0)
_USUAL_SUBGROUP = 32
_SUBGROUP_BY_VENDOR = {0x8086: 16}  # Intel's lanes share a fixed number of registers, so at 32 kernels would spill
_MATRICES = "VK_KHR_cooperative_matrix"
_BUDGET = "VK_EXT_memory_budget"

# By the struct that has them.
_REQUIRED = {
    "Features": ("shaderInt16", "shaderInt64"),
    "Vulkan11Features": ("storageBuffer16BitAccess",),
    "Vulkan12Features": (
        *("bufferDeviceAddress", "scalarBlockLayout", "timelineSemaphore", "vulkanMemoryModel"),
        *("vulkanMemoryModelDeviceScope", "shaderFloat16", "shaderInt8", "storageBuffer8BitAccess"),
        "shaderSubgroupExtendedTypes",
    ),
    "Vulkan13Features": ("subgroupSizeControl", "computeFullSubgroups", "shaderIntegerDotProduct", "maintenance4"),
}


def _struct(name: str, **fields: Any) -> Any:
    return getattr(vk, f"VkPhysicalDevice{name}")(**fields)


def _text(characters: Any) -> str:
    return vk.ffi.string(characters).decode(errors="replace")


class _Instance:
    """The drivers are loaded while this lives. Some count memory by instance, so a process has one at a time."""

    def __init__(self) -> None:
        application = vk.VkApplicationInfo(pApplicationName="steelyard", apiVersion=_API)
        try:
            self.handle = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        except vk.VkError as error:
            raise Refused(
                f"the Vulkan loader finds no driver that works ({type(error).__name__}); "
                "install your GPU's, such as the package mesa-vulkan-drivers"
            ) from error
        weakref.finalize(self, vk.vkDestroyInstance, self.handle, None).atexit = False  # a device may still be open


_first_instance: "weakref.ref[_Instance] | None" = None
_lasting_instance = cache(_Instance)


def _instance() -> _Instance:
    """The first goes with its last user, so that a process which only looks holds no driver's memory.

    The second stays, because NVIDIA's driver fails once it has been loaded some fifteen times.
    """
    global _first_instance
    if _first_instance:
        return _first_instance() or _lasting_instance()
    instance = _Instance()
    _first_instance = weakref.ref(instance)
    return instance


def physical_devices() -> "list[PhysicalDevice]":
    instance = _instance()
    try:
        return [PhysicalDevice(instance, handle) for handle in vk.vkEnumeratePhysicalDevices(instance.handle)]
    except vk.VkErrorInitializationFailed:  # how drivers answer when none has a device
        return []


def physical_device(uuid: str) -> "PhysicalDevice":
    for device in physical_devices():
        if not device.obstacle and device.uuid == uuid:
            return device
    raise Refused(f"the Vulkan device that was planned for, {uuid}, is no longer listed")


class PhysicalDevice:
    """Only its name, kind and obstacle may be asked of one that has an obstacle."""

    def __init__(self, instance: _Instance, handle: Any) -> None:
        self._instance = instance
        self.handle = handle
        self._whole = vk.VkPhysicalDeviceProperties2()  # which owns the memory of its parts
        vk.vkGetPhysicalDeviceProperties(handle, vk.ffi.addressof(self._whole, "properties"))
        self._core = self._whole.properties
        self.name = _text(self._core.deviceName)
        self.is_discrete = self._core.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        self.is_software = self._core.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.extensions = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
        self.counts_memory = _BUDGET in self.extensions

    def _properties(self, name: str) -> Any:
        found = _struct(name)
        vk.vkGetPhysicalDeviceProperties2(self.handle, vk.VkPhysicalDeviceProperties2(pNext=found))
        return found

    def _has(self, struct: str, feature: str) -> bool:
        found = None if struct == "Features" else _struct(struct)
        whole = vk.VkPhysicalDeviceFeatures2(pNext=found)
        vk.vkGetPhysicalDeviceFeatures2(self.handle, whole)
        return bool(getattr(found or whole.features, feature))

    @cached_property
    def obstacle(self) -> str | None:
        """Why no kernel could run on it."""
        version = self._core.apiVersion
        if version < _API:
            has = f"{vk.VK_VERSION_MAJOR(version)}.{vk.VK_VERSION_MINOR(version)}"
            return f"its driver has Vulkan {has}, and the kernels need 1.3; update the driver"
        lacks = [name for struct, names in _REQUIRED.items() for name in names if not self._has(struct, name)]
        if self._core.limits.maxPushConstantsSize < PARAMETER_BYTES:
            lacks.append(f"{PARAMETER_BYTES} bytes of push constants")
        if self._core.limits.maxComputeWorkGroupInvocations < MAX_THREADS:
            lacks.append(f"workgroups of {MAX_THREADS} threads")
        if not self._properties("Vulkan13Properties").requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            lacks.append("a fixed size of subgroup")
        return f"its driver ({self.driver}) lacks {', '.join(lacks)}; update the driver" if lacks else None

    @property
    def product(self) -> str:
        """Its name as the maker gives it: "Intel(R) Arc(tm) B580 Graphics (BMG G21)" is an Intel Arc B580."""
        return re.sub(r" ?\(.*?\)|(?<=\d) Graphics|(?<=\dS) Graphics", "", self.name)

    @cached_property
    def uuid(self) -> str:
        properties = self._properties("Vulkan11Properties")
        return str(UUID(bytes=bytes(properties.deviceUUID)))

    @cached_property
    def driver(self) -> str:
        """Its name and version."""
        properties = self._properties("Vulkan12Properties")
        return f"{_text(properties.driverName)} {_text(properties.driverInfo)}".strip()

    @property
    def pci_address(self) -> str | None:
        if "VK_EXT_pci_bus_info" not in self.extensions:
            return None
        at = self._properties("PCIBusInfoPropertiesEXT")
        return f"{at.pciDomain:04x}:{at.pciBus:02x}:{at.pciDevice:02x}.{at.pciFunction:x}"

    @cached_property
    def largest_allocation(self) -> int:
        memory = self._properties("Vulkan11Properties").maxMemoryAllocationSize
        return min(memory, self._properties("Vulkan13Properties").maxBufferSize)

    def memory_types(self) -> list[tuple[int, int]]:
        """Each type's flags and heap."""
        whole = vk.VkPhysicalDeviceMemoryProperties2()
        vk.vkGetPhysicalDeviceMemoryProperties2(self.handle, whole)
        memory = whole.memoryProperties
        return [(each.propertyFlags, each.heapIndex) for each in memory.memoryTypes[0 : memory.memoryTypeCount]]

    def heaps(self) -> list[tuple[int, int]]:
        """The bytes that this process may still take of each heap, and those that it has taken."""
        budget = _struct("MemoryBudgetPropertiesEXT") if self.counts_memory else None
        whole = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget)
        vk.vkGetPhysicalDeviceMemoryProperties2(self.handle, whole)
        memory = whole.memoryProperties
        heaps = range(memory.memoryHeapCount)
        if budget is None:
            return [(memory.memoryHeaps[heap].size, 0) for heap in heaps]
        return [(max(0, budget.heapBudget[heap] - budget.heapUsage[heap]), budget.heapUsage[heap]) for heap in heaps]

    def arena_heaps(self) -> list[int]:
        """The heaps that an arena may be in, best first: a card's own, or all those of a GPU that shares the host's."""
        types = self.memory_types()
        local = dict.fromkeys(heap for flags, heap in types if flags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        if self.is_discrete:  # a second local heap is only the window through which the host sees the first
            heaps = self.heaps()
            return [max(local, key=lambda heap: sum(heaps[heap]))]
        return list(local | dict.fromkeys(heap for _, heap in types))

    def free_bytes(self) -> int:
        heaps = self.heaps()
        return sum(heaps[heap][0] for heap in self.arena_heaps())

    def used_bytes(self) -> int:
        heaps = self.heaps()
        return sum(heaps[heap][1] for heap in self.arena_heaps())

    def queue_family(self) -> int:
        """One for compute alone if there is one, since work there does not hold up the desktop."""
        flags = [each.queueFlags for each in vk.vkGetPhysicalDeviceQueueFamilyProperties(self.handle)]
        families = [index for index, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
        return min(families, key=lambda index: flags[index] & vk.VK_QUEUE_GRAPHICS_BIT)

    @cached_property
    def features(self) -> Features:
        sizes = self._properties("Vulkan13Properties")
        usual = _SUBGROUP_BY_VENDOR.get(self._core.vendorID, _USUAL_SUBGROUP)
        size = min(max(usual, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        if wanted := os.environ.get(SUBGROUP_VARIABLE):
            offered = [str(each) for each in self.subgroup_sizes]
            if wanted not in offered:
                raise Refused(f"{SUBGROUP_VARIABLE} is {wanted!r}; {self.name} has {', '.join(offered)}")
            size = int(wanted)
        plain = Features(
            subgroup_size=size,
            max_subgroups=sizes.maxComputeWorkgroupSubgroups,
            shared_bytes=self._core.limits.maxComputeSharedMemorySize,
            compute_units=self._compute_units(),
        )
        if os.environ.get(PLAIN_VARIABLE):
            return plain
        return replace(
            plain,
            integer_dot=bool(sizes.integerDotProduct4x8BitPackedSignedAccelerated or self.is_software),
            cooperative_matrices=self._matrix_shapes(
                vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            ),
            half_matrices=self._matrix_shapes(vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT16_KHR),
            int8_matrices=self._matrix_shapes(vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR),
        )

    @property
    def subgroup_sizes(self) -> list[int]:
        sizes = self._properties("Vulkan13Properties")
        return [1 << bit for bit in range(8) if sizes.minSubgroupSize <= 1 << bit <= sizes.maxSubgroupSize]

    def _compute_units(self) -> int:
        if "VK_NV_shader_sm_builtins" in self.extensions:
            return self._properties("ShaderSMBuiltinsPropertiesNV").shaderSMCount
        if "VK_AMD_shader_core_properties2" in self.extensions:
            return self._properties("ShaderCoreProperties2AMD").activeComputeUnitCount
        return Features.compute_units

    @property
    def _has_matrices(self) -> bool:
        return _MATRICES in self.extensions and self._has("CooperativeMatrixFeaturesKHR", "cooperativeMatrix")

    def _matrix_shapes(self, factors: int, sums: int) -> frozenset[MatrixShape]:
        if not self._has_matrices:
            return frozenset()
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self._instance.handle, name.encode()))
        count = vk.ffi.new("uint32_t*")
        query(self.handle, count, vk.ffi.NULL)
        empty = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        shapes = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [empty] * count[0])
        query(self.handle, count, shapes)
        wanted = (factors, factors, sums, sums, vk.VK_SCOPE_SUBGROUP_KHR, 0)
        return frozenset(
            (each.MSize, each.NSize, each.KSize)
            for each in shapes
            if (each.AType, each.BType, each.CType, each.ResultType, each.scope, each.saturatingAccumulation) == wanted
        )

    def describe(self) -> dict[str, str]:
        """All that decides which shaders run on it, and how its driver builds them."""
        features = self.features

        def listed(shapes: frozenset[MatrixShape]) -> str:
            return ", ".join(f"{m}x{n}x{k}" for m, n, k in sorted(shapes)) or "none"

        return {
            "device": self.name,
            "driver": self.driver,
            "subgroup size": f"{features.subgroup_size}, of {', '.join(map(str, self.subgroup_sizes))}",
            "shared memory": f"{features.shared_bytes:,} bytes",
            "integer dot products": "yes" if features.integer_dot else "no",
            "16-bit matrices": listed(features.cooperative_matrices),
            "8-bit matrices": listed(features.int8_matrices),
        }

    def create_device(self) -> Any:
        """A logical device with one queue, and every feature that shaders use."""
        chain = _struct("CooperativeMatrixFeaturesKHR", cooperativeMatrix=1) if self._has_matrices else None
        enabled = {struct: dict.fromkeys(names, 1) for struct, names in _REQUIRED.items()}
        core = _struct("Features", **enabled.pop("Features"))
        for struct, names in enabled.items():
            chain = _struct(struct, pNext=chain, **names)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_family(), pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(self.extensions & {_MATRICES, _BUDGET}),
            pEnabledFeatures=[core],
        )
        return vk.vkCreateDevice(self.handle, info, None)

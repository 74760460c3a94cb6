"""This machine's Vulkan devices: the one to use, or the reasons why none can be used."""

import hashlib
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from steelyard.backends import host_resources
from steelyard.backends.platform import DeviceQuery, LocalDevice
from steelyard.errors import Refused

if TYPE_CHECKING:
    from steelyard.backends.vulkan.physical import PhysicalDevice

DEVICE_VARIABLE = "STEELYARD_VULKAN_DEVICE"  # a device's index, or a part of its name

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_RENDER_NODES = Path("/sys/class/drm")
_AMD = "0x1002"
_INTEL = "0x8086"
_NVIDIA = "0x10de"
_HOST_ALLOWANCE = 1 << 30  # of shared memory, for the process's own side: an estimate


def choose_device(query: DeviceQuery) -> LocalDevice | None:
    """Unless the user has named the back end, that is None for software, and on a machine without a GPU."""
    if query.automatic and (query.local_ranks > 1 or not _has_a_gpu()):
        return None
    try:
        _check_installed()
        from steelyard.backends.vulkan.physical import physical_devices

        devices = _selected(physical_devices())
        gpus = [device for device in devices if not device.is_software]
        if query.automatic and not gpus:
            raise Refused("Vulkan lists only software, and no GPU; install your GPU's Vulkan driver")
        return _best(gpus or devices)
    except Refused as refusal:
        return LocalDevice("no GPU", 0, obstacles=tuple(str(refusal).splitlines()))


def _has_a_gpu() -> bool:
    """Whether it is worth loading the drivers. A user who hides NVIDIA's cards from CUDA wants them left alone."""
    vendors = set()
    for vendor in _RENDER_NODES.glob("renderD*/device/vendor"):
        with suppress(OSError):
            vendors.add(vendor.read_text().strip())
    return bool(vendors & {_AMD, _INTEL}) or (_NVIDIA in vendors and "CUDA_VISIBLE_DEVICES" not in os.environ)


def _check_installed() -> None:
    if not (find_spec("vulkan") and find_spec("slangpy")):
        raise Refused("the vulkan extra is missing; install Steelyard with it, as `pip install '.[vulkan]'`")
    try:
        import vulkan  # noqa: F401 (it opens the loader)
    except OSError as error:
        raise Refused(
            "the Vulkan loader, libvulkan.so.1, is missing; install the package libvulkan1 or vulkan-loader"
        ) from error


def _selected(devices: "list[PhysicalDevice]") -> "list[PhysicalDevice]":
    if not devices:
        raise Refused("Vulkan lists no device; install your GPU's driver, and check your access to /dev/dri/renderD*")
    wanted = os.environ.get(DEVICE_VARIABLE)
    if not wanted:
        return devices
    if wanted.isdecimal() and int(wanted) < len(devices):
        return [devices[int(wanted)]]
    if named := [device for device in devices if wanted.lower() in device.name.lower()]:
        return named
    listed = ", ".join(f"{index} ({device.name})" for index, device in enumerate(devices))
    raise Refused(f"{DEVICE_VARIABLE} is {wanted!r}; the devices are {listed}")


def _best(devices: "list[PhysicalDevice]") -> LocalDevice:
    """A card before an integrated GPU, and then the most free memory."""
    obstacles = [f"{device.name} cannot be used: {device.obstacle}" for device in devices if device.obstacle]
    usable = [device for device in devices if not device.obstacle]
    if not usable:
        raise Refused("\n".join(obstacles))
    device = max(usable, key=lambda device: (device.is_discrete, device.free_bytes()))

    notes = [f"passing over a GPU: {obstacle}" for obstacle in obstacles]
    memory = device.free_bytes()
    host_memory = host_resources.available_memory()
    if not device.is_discrete:
        memory = min(memory, _set_aside(device) + max(0, host_memory - _HOST_ALLOWANCE))
        host_memory = 0
    if device.is_software:
        notes.append(f"{device.name} is no GPU but software, far slower than --device cpu")
    elif not device.is_discrete:
        notes.append(f"{device.name} shares the host's memory, so the budget is a part of what the host has available")
    return LocalDevice(
        product=device.product,
        memory=memory,
        host_memory=host_memory,
        uuid=device.uuid,
        is_integrated=not device.is_discrete,
        largest_allocation=device.largest_allocation,
        software_versions=f"{device.describe()} {_digest_of_sources()}",
        notes=tuple(notes),
    )


def _digest_of_sources() -> str:
    folder = Path(__file__).parent
    sources = sorted([*folder.rglob("*.py"), *folder.rglob("*.slang")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _set_aside(device: "PhysicalDevice") -> int:
    """The free part of what the firmware keeps for an integrated Radeon, which the host does not count as its own."""
    with suppress(OSError, ValueError):
        folder = _PCI_DEVICES / (device.pci_address or "none")
        return int((folder / "mem_info_vram_total").read_text()) - int((folder / "mem_info_vram_used").read_text())
    return 0

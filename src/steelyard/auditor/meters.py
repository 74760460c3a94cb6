"""Meters of this process's memory, as the operating system or the GPU's driver reports it."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from steelyard.errors import Refused
from steelyard.planner.devices import Device

if TYPE_CHECKING:
    from steelyard.backends.vulkan.physical import PhysicalDevice

_SAMPLE_S = 0.002


class Meter(ABC):
    what = "memory"  # as a finding calls it
    noise: int  # a change that means nothing
    granule: int  # allocations are rounded up to this

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def peak(self) -> int: ...


class HostMeter(Meter):
    """Resident memory. `getrusage` would not do: its peak includes that of the process that started this one."""

    noise = 8 << 20
    granule = 2 << 20

    def __init__(self, what: str = Meter.what) -> None:
        self.what = what

    def _status(self, key: str) -> int:
        try:
            return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])
        except (OSError, IndexError) as error:
            raise Refused("measuring memory needs Linux's /proc/self/status") from error

    def forget_peak(self) -> None:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def now(self) -> int:
        return self._status("VmRSS")

    def peak(self) -> int:
        return self._status("VmHWM")


class SampledMeter(Meter):
    """A device's. It keeps no peak, so that is the most that it has been seen to hold."""

    noise = 0
    granule = 2 << 20
    _peak = 0

    @abstractmethod
    def _used(self) -> int: ...

    def now(self) -> int:
        used = self._used()
        self._peak = max(self._peak, used)
        return used

    def peak(self) -> int:
        self.now()
        return self._peak


class GpuMeter(SampledMeter):
    """NVML's figure for this process; in a container that hides it, how much the whole card's has grown."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        self._nvml = pynvml
        try:
            self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._others = pynvml.nvmlDeviceGetMemoryInfo(self._card).used - (self._process_bytes() or 0)
        except pynvml.NVMLError as error:  # as where the GPU shares the host's memory
            raise Refused(f"this GPU's memory cannot be measured: NVML says {error}") from error

    def _process_bytes(self) -> int | None:
        processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._card)
        return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)

    def _used(self) -> int:
        return self._process_bytes() or self._nvml.nvmlDeviceGetMemoryInfo(self._card).used - self._others


class VulkanMeter(SampledMeter):
    """What a Vulkan driver says that this process has taken of the heaps that arenas are in."""

    def __init__(self, device: "PhysicalDevice") -> None:
        if not device.counts_memory:
            raise Refused("this GPU's memory cannot be measured: its driver lacks VK_EXT_memory_budget")
        self._device = device

    def _used(self) -> int:
        return self._device.used_bytes()


class SoftwareMeter(SampledMeter):
    """The mappings that are lavapipe's allocations. Its own count is of the whole machine's memory."""

    def _used(self) -> int:
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = (line.partition(" ")[0].split("-") for line in lines if "allocation fd" in line)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)


def meter_for(device: Device) -> Meter:
    if not device.uuid:
        return HostMeter()
    if device.backend != "vulkan":
        return GpuMeter(device.uuid)
    from steelyard.backends.vulkan.physical import physical_device

    found = physical_device(device.uuid)
    return SoftwareMeter() if found.is_software else VulkanMeter(found)


def _held_context(device: Device) -> AbstractContextManager[object]:
    """CUDA's, or closing an engine would sweep a leak away."""
    if device.backend != "cuda":
        return nullcontext()
    from steelyard.backends.cuda.driver import primary_context

    assert device.uuid
    return primary_context(device.uuid)


@contextmanager
def watching(device: Device) -> Iterator[Meter]:
    """Yield a meter for the length of an audit. A device's is sampled meanwhile."""
    meter = meter_for(device)
    if isinstance(meter, HostMeter):
        yield meter
        return
    stop = threading.Event()

    def sample() -> None:
        while not stop.wait(_SAMPLE_S):
            meter.now()

    sampler = threading.Thread(target=sample, name="steelyard meter")
    sampler.start()
    try:
        with _held_context(device):
            yield meter
    finally:
        stop.set()
        sampler.join()

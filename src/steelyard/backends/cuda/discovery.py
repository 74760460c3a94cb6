"""This machine's NVIDIA GPUs: those that can be used, and the reason for each that cannot.

NVML describes them. It is quick and takes no GPU memory, so a plan asks nothing else. Before a load, CUDA itself is
started too: it has the last word on which GPUs are visible, and on whether the driver and the packages work.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pynvml

from steelyard.backends import host_resources
from steelyard.backends.cuda.capability import OLDEST_CAPABILITY
from steelyard.backends.platform import DeviceQuery, LocalDevice
from steelyard.errors import Refused

_OLDEST_CUDA = 13
_INSTALL = "install Steelyard with its extra, as `pip install '.[cuda]'`"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_HOST_ALLOWANCE = 1 << 30  # of unified memory, for the process's own side: an estimate


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG instance of a card."""

    uuid: str
    product: str
    free: int
    bandwidth: float | None
    unified: bool  # its memory is the host's


@dataclass(frozen=True)
class Survey:
    """The visible GPUs, in CUDA's order. Both lists are empty only on a machine without an NVIDIA GPU."""

    usable: list[Gpu] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)


def choose_gpu(query: DeviceQuery) -> LocalDevice | None:
    """Choose one rank's GPU. A machine's ranks take the usable ones in turn, and plan for the least free memory."""
    survey = survey_gpus(query.local_ranks, query.only_planning)
    obstacles = tuple(dict.fromkeys(survey.obstacles))
    used = survey.usable[: query.local_ranks]
    if not used:
        return LocalDevice("no GPU", 0, obstacles=obstacles) if obstacles else None

    gpu = used[query.local_rank % len(used)]
    ranks_per_gpu = -(-query.local_ranks // len(used))
    notes = [f"passing over a GPU: {obstacle}" for obstacle in obstacles]
    if gpu.unified:
        notes.append(f"{gpu.product} has no memory of its own, so the budget is a part of what the host has available")
    if ranks_per_gpu > 1:
        notes.append(f"{ranks_per_gpu} ranks share each GPU, so any exchanges go through the host, over gloo")
    return LocalDevice(
        product=gpu.product,
        memory=min(each.free for each in used) // ranks_per_gpu,
        ranks_per_device=ranks_per_gpu,
        host_memory=0 if gpu.unified else host_resources.available_memory(),
        uuid=gpu.uuid,
        local_gpus=tuple(each.uuid for each in used),
        bandwidth=gpu.bandwidth,
        notes=tuple(notes),
    )


def survey_gpus(wanted: int, only_planning: bool) -> Survey:
    """List the visible GPUs. CUDA tries them only until `wanted` of them are usable."""
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return Survey()
        _check_driver()
        survey = _examine(_listed_in_environment())
    except pynvml.NVMLError_LibraryNotFound:
        no_driver = "there is an NVIDIA GPU but no driver; install one, or start the container with `--gpus all`"
        return Survey(obstacles=[no_driver] if _on_the_bus() else [])
    except pynvml.NVMLError as error:
        return Survey(obstacles=[f"the NVIDIA driver does not work: NVML says {str(error)!r}; see `nvidia-smi`"])
    except Refused as refusal:
        return Survey(obstacles=[str(refusal)])

    try:
        _check_installed()
        if only_planning and os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") == "PCI_BUS_ID":
            return survey
        return _tried_with_cuda(wanted)
    except Refused as refusal:
        return Survey(obstacles=[*survey.obstacles, *(_cannot_use(gpu.product, refusal) for gpu in survey.usable)])


def _cannot_use(gpu: str, cause: object) -> str:
    return f"{gpu} cannot be used: {cause}"


def _label(name: int | str) -> str:
    return f"GPU {name}" if isinstance(name, int) else name


def _on_the_bus() -> bool:
    """Whether a PCI device is NVIDIA's and a display controller, the class of every GPU."""
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """NVML's answer, or None, for a fact that a GPU can be used without."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _check_driver() -> None:
    version = _optional(pynvml.nvmlSystemGetCudaDriverVersion)  # 12040 is 12.4
    if version and version // 1000 < _OLDEST_CUDA:
        raise Refused(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}; "
            f"the GPU needs one for CUDA {_OLDEST_CUDA}, which is version 580 or later"
        )


def _check_installed() -> None:
    if not (find_spec("cuda") and find_spec("cuda.core") and find_spec("cuda.bindings")):
        raise Refused(f"the cuda extra is missing; {_INSTALL}")


def _listed_in_environment() -> list[int | str]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves, each as NVML's index of a card or as a MIG instance's UUID."""
    count = pynvml.nvmlDeviceGetCount()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(range(count))
    listed: list[int | str] = []
    for name in setting.split(","):
        gpu = _named(name.strip(), count)
        if gpu is None:  # as in CUDA, the list ends at a name that is no GPU's
            break
        if gpu in listed:
            raise Refused(f"CUDA_VISIBLE_DEVICES is {setting!r}; CUDA uses no GPU when one is named twice")
        listed.append(gpu)
    if not listed:
        raise Refused(f"CUDA_VISIBLE_DEVICES is {setting!r}, which hides every GPU")
    return listed


def _named(name: str, count: int) -> int | str | None:
    """One entry of `CUDA_VISIBLE_DEVICES`: an index, or enough of a UUID to tell it from the others."""
    if index := re.match(r"\+?[0-9]+", name):
        return int(index[0]) if int(index[0]) < count else None
    if name.startswith("MIG-") and _optional(pynvml.nvmlDeviceGetHandleByUUID, name):
        return name
    gpus: dict[str, int | str] = {}
    for number in range(count):
        with suppress(pynvml.NVMLError):  # a broken card must not hide the others
            card = pynvml.nvmlDeviceGetHandleByIndex(number)
            gpus[pynvml.nvmlDeviceGetUUID(card)] = number
            gpus |= {uuid: uuid for uuid in map(pynvml.nvmlDeviceGetUUID, _instances(card) or [])}
    matches = [gpu for uuid, gpu in gpus.items() if name[:4] == uuid[:4] and uuid[4:].startswith(name[4:].lower())]
    return matches[0] if len(matches) == 1 else None


def _instances(card: Any) -> list[Any] | None:
    """A card's MIG instances, or None if it is not in MIG mode."""
    current_and_pending = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if not (current_and_pending and current_and_pending[0]):
        return None
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    return [each for place in places if (each := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place))]


def _examine(listed: list[int | str]) -> Survey:
    survey = Survey()
    for name in listed:
        try:
            survey.usable.append(_describe(name))
        except pynvml.NVMLError as error:
            survey.obstacles.append(_cannot_use(_label(name), f"NVML says {str(error)!r}; see `nvidia-smi`"))
        except Refused as refusal:
            survey.obstacles.append(str(refusal))
    instances = [gpu for gpu in survey.usable if gpu.uuid.startswith("MIG-")]
    return Survey(instances[:1] or survey.usable, survey.obstacles)  # CUDA prefers an instance, and takes only one


def _describe(name: int | str) -> Gpu:
    if isinstance(name, int):
        card = handle = pynvml.nvmlDeviceGetHandleByIndex(name)
    else:
        card = handle = pynvml.nvmlDeviceGetHandleByUUID(name)
    if str(name).startswith("MIG-"):
        card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    elif (instances := _instances(card)) is not None:
        if not instances:
            raise Refused(_cannot_use(_label(name), "it is in MIG mode and has no instance; see `nvidia-smi mig`"))
        handle = instances[0]

    product = _optional(pynvml.nvmlDeviceGetName, handle) or _label(name)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    if (major, minor) < OLDEST_CAPABILITY:
        raise Refused(f"{product} has compute capability {major}.{minor}; the kernels need 8.0")

    unified = False
    try:
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    except pynvml.NVMLError_NotSupported:  # how a GPU with no memory of its own answers, such as DGX Spark's
        unified = True
        free = max(0, host_resources.available_memory() - _HOST_ALLOWANCE)
    bandwidth = _bandwidth(card) if handle is card else None
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), product, free, bandwidth, unified)


def _bandwidth(card: Any) -> float | None:
    megahertz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, card, pynvml.NVML_CLOCK_MEM)
    bits = _optional(pynvml.nvmlDeviceGetMemoryBusWidth, card)
    return 2 * megahertz * 1e6 * bits / 8 if megahertz and bits else None


def _tried_with_cuda(wanted: int) -> Survey:
    """The GPUs as CUDA lists them, less those that it could not open."""
    try:
        from steelyard.backends.cuda import trial

        trial.load_libraries()
    except Exception as error:  # a broken installation fails in any way: a missing symbol, a clash of versions
        cause = str(error).strip().partition("\n")[0]
        raise Refused(f"the CUDA packages do not load ({type(error).__name__}: {cause}); {_INSTALL}") from error

    listed: list[int | str] = []
    for uuid in trial.start_driver():  # CUDA's UUIDs lack the prefix that tells a card from an instance
        listed.append(f"MIG-{uuid}" if _is_instance(uuid) else f"GPU-{uuid}")
    described = _examine(listed)
    survey = Survey([], described.obstacles)
    for gpu in described.usable:
        if len(survey.usable) == wanted:
            break
        try:
            trial.check_device(gpu.uuid)
        except Refused as refusal:
            survey.obstacles.append(_cannot_use(gpu.product, refusal))
        else:
            survey.usable.append(gpu)
    return survey


def _is_instance(uuid: str) -> bool:
    handle = _optional(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")
    return bool(handle and _optional(pynvml.nvmlDeviceIsMigDeviceHandle, handle))

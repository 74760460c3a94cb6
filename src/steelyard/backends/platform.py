"""What each back end tells the planner: its kernels, its devices on this machine, and the class that runs on them.

A platform must be quick to import. NumPy, CUDA and the like are imported inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from steelyard.backends import host_resources
from steelyard.backends.kernel import KernelRegistry

if TYPE_CHECKING:
    from steelyard.backends.backend import Backend
    from steelyard.backends.layout import Layout
    from steelyard.spec.program import Program


@dataclass(frozen=True)
class DeviceQuery:
    """Who is looking for a device."""

    local_ranks: int  # the ranks on this machine, which share out its devices
    local_rank: int
    threads: int
    only_planning: bool  # nothing will be loaded, so the driver need not be started
    automatic: bool = False  # the user named no device


@dataclass(frozen=True)
class LocalDevice:
    """The device of this machine that one rank would use, or the reasons why none can be used."""

    product: str
    memory: int  # one rank's share of what is available now
    ranks_per_device: int = 1
    host_memory: int = 0  # available now, for what is offloaded
    uuid: str | None = None  # of a GPU
    local_gpus: tuple[str, ...] = ()  # the UUIDs of all the GPUs that this machine's ranks use
    bandwidth: float | None = None  # bytes a second, as the driver reports it
    is_integrated: bool = False  # a Vulkan GPU whose memory is the host's
    largest_allocation: int | None = None  # where the driver has a limit
    software_versions: str = ""  # of a Vulkan driver and of the shaders, for which a self-test holds
    obstacles: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class CardSpec(Protocol):
    """What a platform may ask of a card that is planned for by name."""

    @property
    def cuda_capability(self) -> tuple[int, int] | None: ...

    @property
    def vulkan(self) -> bool: ...


class Platform(ABC):
    kernels: KernelRegistry
    label: str  # its device in a sentence, as in "using the CPU"
    absent = ""  # what to tell a user who names it where `discover` finds nothing
    needs_self_test = False  # `auto` takes its device only for a model whose kernels have matched their twins there

    @abstractmethod
    def discover(self, query: DeviceQuery) -> LocalDevice | None:
        """Find this rank's device. None means that the machine has no such hardware at all."""

    @abstractmethod
    def backend_class(self) -> "type[Backend]":
        """Import the back end, with its libraries."""

    def new_backend(self, program: "Program", layout: "Layout", threads: int) -> "Backend":
        return self.backend_class()(program, layout, threads)

    def runs_on(self, card: CardSpec) -> bool:
        """Whether the back end would run on a card that is not in this machine."""
        return False

    def visible_devices(self) -> str | None:
        """The setting that hides devices from this process, such as the value of `CUDA_VISIBLE_DEVICES`."""
        return None

    def restrict_to(self, uuids: Sequence[str]) -> None:  # noqa: B027 (a host has no devices to choose among)
        """Make `discover` see only these devices, in this order."""


class HostPlatform(Platform):
    """A back end that runs on the CPU, in host memory."""

    label = "the CPU"

    def discover(self, query: DeviceQuery) -> LocalDevice:
        plural = "s" if query.threads > 1 else ""
        memory = host_resources.available_memory() // query.local_ranks
        return LocalDevice(f"this CPU, {query.threads} thread{plural}", memory, query.local_ranks, memory)

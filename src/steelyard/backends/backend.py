"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.collective import DeviceCommunicator, HostCommunicator
from steelyard.backends.layout import Holds, Layout, Region
from steelyard.backends.step import SampledToken, Step
from steelyard.spec.ops import Buffer, Handover, Op
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

# read(offset, into) fills `into` with a weight's stored bytes from `offset` on. Threads may call it at once.
Read = Callable[[int, NDArray[np.uint8]], None]
# gather(offsets, nbytes) returns a copy of so many of a weight's stored bytes from each offset on, as [offset, byte].
Gather = Callable[[NDArray[np.int64], int], NDArray[np.uint8]]


class ExpertCache(Protocol):
    """The device's copies of some of the experts that are in host memory."""

    @property
    def hits(self) -> int:
        """Number of times that a row has found an expert of its on the device."""

    @property
    def misses(self) -> int: ...

    def reset(self) -> None:
        """Go back to the state at load, whatever the cache's bytes hold now. The same steps then do the same."""


class Executor(ABC):
    """Runs steps: one back end, or several ranks as one."""

    program: Program
    overlaps = False  # a step may be launched, and carry tokens, before the last one's results are read
    holds_tokens = False  # it takes `Step.held_from`, so that drafts need not pass through the host
    stages = 1  # of its pipeline: so many steps can run at once, if none needs another's tokens
    widens_f16_cache = False  # it keeps an f16 KV cache in BF16 wherever keys or values could overflow

    @abstractmethod
    def run(self, step: Step) -> list[SampledToken]:
        """Run a step of one pass. Returns each output's stamped token, or none if the pass does not sample."""

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        """Start a step, and return what waits for its results.

        A back end's last until two more are launched; or, where it holds tokens, two more than `Limits.draft`.
        Where steps overlap, one without outputs need not be waited for: if it fails, so does the head over its rows.
        """
        results = self.run(step)
        return lambda: results

    @property
    def num_running_steps(self) -> int:
        """Number of launched steps that have not ended. They end in order. Only a replica's executor is asked."""
        return 0

    def when_step_ends(self, tell: Callable[[], object]) -> None:  # noqa: B027 (only a replica's is asked)
        """Have `tell` called, from any thread, whenever `num_running_steps` falls."""

    @abstractmethod
    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows of a buffer that a pass declares as an output."""

    @abstractmethod
    def make_resident(self) -> None:
        """Touch every page of memory, before any request. A host lends a page only when it is first written."""

    def when_lost(self, tell: Callable[[Exception], object]) -> None:  # noqa: B027 (most cannot be lost)
        """Have `tell` called, from any thread, if it can never run a step again."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. Safe twice, and after a load that failed."""


class Backend(Executor):
    """Runs one program in one zeroed arena. Construction allocates nothing, so `close` is always the way out."""

    skips_text_inputs = False  # for a span without images, its kernels read none of the buffers that images add
    gpu: str | None = None  # the UUID of the planned GPU; set before `open`, for a back end that runs on one
    host_parts: "Sequence[Backend]" = ()  # once open, what holds the arena of each of `layout.parts`, in that order
    expert_cache: ExpertCache | None = None  # once open, where the experts are in host memory
    hand_over: Callable[[Handover], None]  # set before `open`, for a program that has handovers
    cpu_layers: "Backend | None" = None  # likewise, where those lead to layers on the CPU; it is open already
    # Set before `open`: what keeps a table's files open. Without it, a table on disk is read through `open`'s reader.
    open_table: Callable[[Weight], AbstractContextManager[Gather]] | None = None
    # For a program that has exchanges, the one that suits the back end is set before `open`.
    communicator: HostCommunicator
    device_communicator: DeviceCommunicator | None = None

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        self.program = program
        self.layout = layout
        self.threads = threads

    @abstractmethod
    def open(self, reader: Callable[[Weight], Read]) -> None:
        """Allocate the arena, load each weight into its region, and get ready for any step."""

    def make_resident(self) -> None:
        for holds in (Holds.CACHE, Holds.STATE, Holds.SCRATCH):
            for region in self.layout.spans(holds):
                self.fill(region, 0)

    @property
    def arenas(self) -> "list[Backend]":
        """What holds each arena: this back end, and those of its parts in host memory."""
        return [self, *self.host_parts]

    def streams(self, rows: int) -> bool:
        """Whether it runs the CPU's layers itself in a step of so many rows."""
        return False

    @abstractmethod
    def copy_out(self, buffer: Buffer, into: NDArray[np.float32]) -> None:
        """Copy the first rows of a float32 buffer to the host, during a handover."""

    @abstractmethod
    def copy_in(self, buffer: Buffer, rows: NDArray[np.float32]) -> None:
        """Copy rows from the host to the start of a float32 buffer. They may be overwritten once this returns."""

    @abstractmethod
    def raw(self, region: Region) -> NDArray[np.uint8]:
        """A copy of a region's bytes."""

    @abstractmethod
    def fill(self, region: Region, word: int) -> None:
        """Repeat a 32-bit word over a region: how an audit proves that nothing stale is read."""

    @property
    @abstractmethod
    def addresses(self) -> range:
        """The addresses of the arena."""

    @abstractmethod
    def backed_bytes(self, region: Region) -> int:
        """How much of a region has real memory behind it, by the system's account."""

    def defers(self, op: Op, step: Step) -> bool:
        """Whether an op's work in a step is done in the launch of a later op."""
        return False

    @abstractmethod
    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        """The seconds that a step spends in each group of its ops. Afterwards the cache holds garbage."""

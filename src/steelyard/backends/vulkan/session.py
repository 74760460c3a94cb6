"""One queue of a device: recording command buffers, replaying them, and waiting for them.

`fill`, `copy` and bound launches only record, so they are called under `capture` or `run`. What is replayed is
queued until `submit`. Calls on a step's path go straight to the library, since the bindings' wrappers are slow.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from steelyard.backends.vulkan.device import Device, Place, explained
from steelyard.backends.vulkan.features import MAX_GRID
from steelyard.backends.vulkan.launch import Launch, Shape
from steelyard.backends.vulkan.pipelines import Pipelines
from steelyard.errors import DeviceLost

# Drivers reset a GPU whose submission runs for seconds, as a long prompt would on a small one. So a recording is cut
# into submissions, each time that its launches have covered so many rows.
_ROWS_A_SUBMISSION = 1 << 13
_WAIT_NS = 100_000_000  # after which a wait returns to Python, so that a signal is handled

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ALL = vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT


def _barrier(after: int, before: int) -> Any:
    fields = {"sType": vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, "srcAccessMask": after, "dstAccessMask": before}
    return ffi.new("VkMemoryBarrier*", fields)


_BETWEEN_SHADERS = _barrier(vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT)
_TO_HOST = _barrier(vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_HOST_READ_BIT)
_BETWEEN_ALL = _barrier(vk.VK_ACCESS_MEMORY_WRITE_BIT, vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT)


class Session:
    launches_eagerly = False
    has_short_graphs = True

    def __init__(self, cleanup: ExitStack, uuid: str | None) -> None:
        self.device = device = Device(cleanup, uuid)
        self.features = device.features
        self.tell_when_lost: Callable[[Exception], object] = lambda lost: None
        self._pipelines = Pipelines(device)
        family = device.physical.queue_family()
        self._queue = vk.vkGetDeviceQueue(device.handle, family, 0)
        info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
        self._pool = device.own(vk.vkCreateCommandPool(device.handle, info, None), vk.vkDestroyCommandPool)

        self._recorded: list[Any] = []  # the command buffers of the recording under way; the last is open
        self._recorded_rows = 0  # that its launches cover
        self._barrier_is_due = False
        self._queued: list[list[Any]] = [[]]  # command buffers, by submission

        # A timeline semaphore counts the submissions that have ended.
        kind = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        timeline = vk.vkCreateSemaphore(device.handle, vk.VkSemaphoreCreateInfo(pNext=kind), None)
        self._timeline = ffi.new("VkSemaphore*", device.own(timeline, vk.vkDestroySemaphore))
        self._ticket = ffi.new("uint64_t*")
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(
            signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._ticket
        )
        self._submission = vk.VkSubmitInfo(pNext=self._signal, signalSemaphoreCount=1, pSignalSemaphores=self._timeline)

    def _check(self, status: int) -> None:
        if status >= 0:
            return
        try:
            with explained():
                raise vk.exception_codes.get(status, vk.VkError)
        except DeviceLost as lost:
            self.tell_when_lost(lost)
            raise

    # Recording.

    def load(self, launches: Iterable[Launch]) -> None:
        self._pipelines.load(launch.shader for launch in launches)

    def bind(self, launch: Launch) -> Callable[[Shape], None]:
        """A function that records a launch, whose shader is loaded."""
        assert launch.threads <= self.features.max_threads, f"{launch.params.function} has too many threads"
        pipeline = self._pipelines[launch.shader]
        layout = self._pipelines.layout
        params = bytes(launch.params)

        def record(shape: Shape) -> None:
            grid = (*launch.grid(shape), 1, 1)[:3]
            assert max(grid) <= MAX_GRID, f"{launch.params.function} has a grid of {grid}"
            self._barrier_is_due |= not launch.overlaps  # and stays due, if this launch is left out
            if 0 in grid:
                return
            if self._recorded_rows >= _ROWS_A_SUBMISSION:
                self._end()
                self._begin()
            self._recorded_rows += shape.rows
            commands = self._recorded[-1]
            if self._barrier_is_due:
                self._separate(_COMPUTE, _COMPUTE, _BETWEEN_SHADERS)
            lib.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            lib.vkCmdPushConstants(commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(params), params)
            lib.vkCmdDispatch(commands, *grid)

        return record

    def fill(self, to: Place, nbytes: int, word: int) -> None:
        self._separate(_ALL, _ALL, _BETWEEN_ALL)
        lib.vkCmdFillBuffer(self._recorded[-1], to.allocation.buffer, to.offset, nbytes, word)
        self._separate(_ALL, _ALL, _BETWEEN_ALL)

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        """The host sees what arrives in its memory once it has waited."""
        run = ffi.new("VkBufferCopy*", (source.offset, to.offset, nbytes))
        self._separate(_ALL, _ALL, _BETWEEN_ALL)
        lib.vkCmdCopyBuffer(self._recorded[-1], source.allocation.buffer, to.allocation.buffer, 1, run)
        self._separate(_ALL, _ALL | vk.VK_PIPELINE_STAGE_HOST_BIT, _BETWEEN_ALL)

    def show_to_host(self) -> None:
        """Likewise for what shaders have written there."""
        self._separate(_COMPUTE, vk.VK_PIPELINE_STAGE_HOST_BIT, _TO_HOST)
        self._barrier_is_due = True

    def _separate(self, earlier: int, later: int, barrier: Any) -> None:
        lib.vkCmdPipelineBarrier(self._recorded[-1], earlier, later, 0, 1, barrier, 0, ffi.NULL, 0, ffi.NULL)
        self._barrier_is_due = False

    def _begin(self) -> None:
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        (commands,) = vk.vkAllocateCommandBuffers(self.device.handle, info)
        self._recorded.append(commands)
        self._recorded_rows = 0
        # The next step is submitted while this one may still be running.
        usage = vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo(flags=usage))

    def _end(self) -> None:
        self._check(lib.vkEndCommandBuffer(self._recorded[-1]))

    def _record(self, enqueue: Callable[[], object]) -> list[Any]:
        self._recorded = []
        self._barrier_is_due = True
        self._begin()
        enqueue()
        self._end()
        recorded, self._recorded = self._recorded, []
        return recorded

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        """Record what `enqueue` launches and copies, and return a function that queues it."""
        recorded = self._record(enqueue)
        return lambda: self._replay(recorded)

    # Running.

    def _replay(self, recorded: list[Any]) -> None:
        self._queued[-1].append(recorded[0])
        self._queued += ([commands] for commands in recorded[1:])

    def submit(self) -> int:
        """Start what is queued. Returns a ticket for `wait`."""
        submissions, self._queued = self._queued, [[]]
        info = self._submission
        for submission in submissions:
            buffers = ffi.new("VkCommandBuffer[]", submission)
            info.commandBufferCount = len(submission)
            info.pCommandBuffers = buffers
            self._ticket[0] += 1
            self._check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(info), ffi.NULL))
        return self._ticket[0]

    def wait(self, ticket: int) -> None:
        value = ffi.new("uint64_t*", ticket)
        fields = (vk.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, ffi.NULL, 0, 1, self._timeline, value)
        info = ffi.new("VkSemaphoreWaitInfo*", fields)
        while (status := lib.vkWaitSemaphores(self.device.handle, info, _WAIT_NS)) == vk.VK_TIMEOUT:
            pass
        self._check(status)

    def run(self, enqueue: Callable[[], object]) -> None:
        """Record something, run it once after whatever is queued, and wait for it."""
        recorded = self._record(enqueue)
        self._replay(recorded)
        self.wait(self.submit())
        lib.vkFreeCommandBuffers(self.device.handle, self._pool, len(recorded), recorded)

    def time(self, enqueue: Callable[[], object], least_s: float = 0.02) -> float:
        """Seconds for one replay of `enqueue`, among enough of them back to back to hide the submission."""
        recorded = self._record(enqueue)

        def seconds_for(count: int) -> float:
            for _ in range(count):
                self._replay(recorded)
            start = time.perf_counter()
            self.wait(self.submit())
            return time.perf_counter() - start

        seconds_for(count := 1)
        while (seconds := seconds_for(count)) < least_s:
            count *= 4
        lib.vkFreeCommandBuffers(self.device.handle, self._pool, len(recorded), recorded)
        return seconds / count

"""The Vulkan back end: loading, and steps that are replayed from command buffers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Read
from steelyard.backends.gpu.graphs import BoundOp, Segment, enqueue, shapes_of
from steelyard.backends.layout import RESULTS, STEP, Layout, Region
from steelyard.backends.step import SampledToken, Step
from steelyard.backends.step_table import WORD, StepTable, read_results
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.device import explained
from steelyard.backends.vulkan.memory import Memory
from steelyard.backends.vulkan.registry import VulkanRegistry
from steelyard.backends.vulkan.session import Session
from steelyard.backends.vulkan.upload import upload_weights
from steelyard.spec.ops import Buffer, Handover
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight


class _Lane:
    """The host memory of one step, with its copies. There are two, so that one is written while the other's runs."""

    def __init__(self, session: Session, layout: Layout, memory: Memory) -> None:
        table = session.device.allocate(layout.regions[STEP].nbytes, on_host=True)
        results = session.device.allocate(max(WORD, layout.regions[RESULTS].nbytes), on_host=True)
        table.array[:] = 0
        results.array[:] = 0
        self.table = table.array.view(np.int32)
        self.results = results.array
        self.ticket = 0  # of its last step

        # A recorded copy has a fixed size, so there is one for each of several.
        self._sizes = sorted({min(1 << bit, table.nbytes) for bit in range(12, 34, 2)})
        copy_table = partial(session.copy, memory.place(STEP), table.at())
        self._uploads = [session.capture(partial(copy_table, nbytes)) for nbytes in self._sizes]
        self.download = session.capture(partial(session.copy, results.at(), memory.place(RESULTS), results.nbytes))

    def upload(self, nbytes: int) -> None:
        self._uploads[bisect_left(self._sizes, nbytes)]()


class VulkanBackend(Backend):
    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self.overlaps = program.trace.pooled is None  # pooled rows are read from a buffer that the next step reuses
        self._cleanup = ExitStack()
        self._sections = StepTable(program)
        self._cuts = program.trace.cut_at(Handover)

    @explained()
    def open(self, reader: Callable[[Weight], Read]) -> None:
        program = self.program
        self._session = session = Session(self._cleanup, self.gpu)
        self._memory = memory = Memory(session, self.layout)
        self._lanes = cycle([_Lane(session, self.layout, memory) for _ in range(2)])

        ctx = Context(program, self.layout, session.features, memory.address)
        upload_weights(session, ctx, memory, reader)
        for rope in program.trace.ropes:
            memory.write(self.layout.regions[rope], np.array(rope.all_frequencies, np.float32).view(np.uint8))

        # Every pipeline is built and every command buffer recorded now, so that no step makes anything.
        self._ops = self._bind_ops(ctx)
        self._segments = {
            ops: Segment(session, self._ops[ops.start : ops.stop], program.limits)
            for ops in dict(chain(*self._cuts.values()))
        }

    def _bind_ops(self, ctx: Context) -> list[BoundOp]:
        registry = VulkanRegistry()
        ops = self.program.trace.ops
        lowered = [registry.lower(ctx, op) for op in ops]
        self._session.load(launch for buckets in lowered for launch in chain(*buckets.values()))
        return [
            BoundOp(op.rows, {bucket: list(map(self._session.bind, launches)) for bucket, launches in buckets.items()})
            for op, buckets in zip(ops, lowered, strict=True)
        ]

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        session = self._session
        lane = next(self._lanes)
        shapes = shapes_of(step, self._sections)
        samples = step.pass_name in self.program.trace.samplers
        session.wait(lane.ticket)
        try:
            lane.upload(WORD * self._sections.write(step, lane.table))
            for ops, handover in self._cuts[step.pass_name]:
                self._segments[ops].launch(*shapes)
                if handover:
                    self.hand_over(handover)
            if step.outputs and samples:
                lane.download()
        finally:
            lane.ticket = ticket = session.submit()

        def results() -> list[SampledToken]:
            session.wait(ticket)
            return read_results(step, lane.results) if samples else []

        return results

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        values = np.empty((rows, buffer.width), np.float32)
        self.copy_out(buffer, values)
        return values

    def copy_out(self, buffer: Buffer, into: NDArray[np.float32]) -> None:
        self._memory.read(self.layout.regions[buffer], into.reshape(-1).view(np.uint8))

    def copy_in(self, buffer: Buffer, rows: NDArray[np.float32]) -> None:
        self._memory.write(self.layout.regions[buffer], rows.reshape(-1).view(np.uint8))

    def raw(self, region: Region) -> NDArray[np.uint8]:
        data = np.empty(region.nbytes, np.uint8)
        self._memory.read(region, data)
        return data

    def fill(self, region: Region, word: int) -> None:
        self._memory.fill(region, word)

    @property
    def addresses(self) -> range:
        """Those of the first allocation, continued: the host's own addresses are another space."""
        start = self._memory.arenas[self.layout.space].allocations[0].address
        return range(start, start + self.layout.nbytes)

    def backed_bytes(self, region: Region) -> int:
        allocated = sum(each.nbytes for each in self._memory.arenas[region.space].allocations)
        return max(0, min(region.nbytes, allocated - region.offset))

    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        self.run(step)
        shapes = shapes_of(step, self._sections)
        return [
            self._session.time(partial(enqueue, [self._ops[index] for index in group], *shapes)) for group in groups
        ]

    def close(self) -> None:
        self._cleanup.close()

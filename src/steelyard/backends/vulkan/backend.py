"""The Vulkan back end: loading, and steps that are replayed from command buffers."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, cycle, pairwise

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Read
from steelyard.backends.gpu.buckets import bucket_of, buckets_up_to
from steelyard.backends.gpu.graphs import BoundOp, Segment, enqueue, shapes_of
from steelyard.backends.layout import RESULTS, STEP, Layout, Region
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.step import SampledToken, Step
from steelyard.backends.step_table import WORD, ResultEntry, StepTable, read_results
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.device import explained
from steelyard.backends.vulkan.host_experts import MissedExperts
from steelyard.backends.vulkan.kept_experts import KeptExperts
from steelyard.backends.vulkan.lanes import Lane
from steelyard.backends.vulkan.launch import Shader, Shape
from steelyard.backends.vulkan.memory import Memory
from steelyard.backends.vulkan.registry import VulkanRegistry
from steelyard.backends.vulkan.session import Session
from steelyard.backends.vulkan.upload import upload_weights
from steelyard.spec.ops import Buffer, FusedMoe, Handover, Rows
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

_RESULT_BYTES = ctypes.sizeof(ResultEntry)


class VulkanBackend(Backend):
    holds_tokens = True

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self.overlaps = program.trace.pooled is None  # pooled rows are read from a buffer that the next step reuses
        self._cleanup = ExitStack()
        self._sections = StepTable(program)
        self._cuts = program.trace.cut_at(Handover | FusedMoe if layout.host_experts else Handover)

    @explained()
    def open(self, reader: Callable[[Weight], Read]) -> None:
        layout = self.layout
        self._session = session = Session(self._cleanup, self.gpu)
        if layout.host_experts:
            kept = KeptExperts(self.program)
            layout = kept.layout(layout)
            reader = kept.reader(reader)
        self._memory = memory = Memory(session, layout)
        self._table_address = memory.place(STEP).address
        self._results_address = memory.place(RESULTS).address
        self._tables = cycle([Lane(session, layout.regions[STEP].nbytes) for _ in range(2)])
        unread_steps = 2 + self.program.limits.draft
        self._results = cycle(
            [Lane(session, layout.regions[RESULTS].nbytes, is_read=True) for _ in range(unread_steps)]
        )
        if part := layout.host_experts:
            host = self._cleanup.enter_context(closing(HostExperts(part.program, part.layout, self.threads)))
            host.open(reader)
            self.host_parts = [host]
            self._missed = MissedExperts(session, memory, layout, host)

        ctx = Context(layout.device_program, layout, session.features, memory.address)
        upload_weights(session, ctx, memory, reader)
        for rope in self.program.trace.ropes:
            memory.write(layout.regions[rope], np.array(rope.all_frequencies, np.float32).view(np.uint8))

        # Every pipeline is built and every command buffer recorded now, so that no step makes anything.
        self._ops = self._bind_ops(ctx)
        self._record_segments(ctx)

    def _bind_ops(self, ctx: Context) -> list[BoundOp]:
        registry = VulkanRegistry()
        ops = ctx.program.trace.ops
        is_all_on_host = self.program.offload.expert_slots == 0
        lowered = [{} if is_all_on_host and isinstance(op, FusedMoe) else registry.lower(ctx, op) for op in ops]
        self._shaders = [
            {bucket: [launch.shader for launch in launches] for bucket, launches in buckets.items()}
            for buckets in lowered
        ]
        self._session.load(launch for buckets in lowered for launch in chain(*buckets.values()))
        return [
            BoundOp(op.rows, {bucket: list(map(self._session.bind, launches)) for bucket, launches in buckets.items()})
            for op, buckets in zip(ops, lowered, strict=True)
        ]

    def _record_segments(self, ctx: Context) -> None:
        """The stretches between cuts, and the device's share of each `FusedMoe` that is a cut."""
        self._segments: dict[range | FusedMoe, Segment] = {}
        record = partial(Segment, self._session, limits=self.program.limits)
        for cuts in self._cuts.values():
            for (_, before), (indices, after) in pairwise([(range(0), None), *cuts]):
                if indices in self._segments:
                    continue
                ops = self._ops[indices.start : indices.stop]
                if isinstance(before, FusedMoe):
                    ops.insert(0, self._missed.adding(ctx, before))
                if isinstance(after, FusedMoe):
                    ops.append(self._missed.sending(ctx, after))
                    self._segments[after] = record([self._ops[indices.stop]] if self._missed.slots(after) else [])
                self._segments[indices] = record(ops)

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        session = self._session
        table = next(self._tables)
        results = next(self._results)
        shapes = shapes_of(step, self._sections)
        samples = step.pass_name in self.program.trace.samplers
        session.wait(table.ticket)  # by then, the last step to use `results` has ended too
        try:
            self._upload(step, table)
            for indices, cut in self._cuts[step.pass_name]:
                self._segments[indices].launch(*shapes)
                if isinstance(cut, Handover):
                    self.hand_over(cut)
                elif cut and step.rows:
                    self._share_with_host(cut, shapes)
            if step.outputs and samples:
                self._download(step, results)
        finally:
            table.ticket = ticket = session.submit()

        def wait() -> list[SampledToken]:
            session.wait(ticket)
            return read_results(step, results.bytes) if samples else []

        return wait

    def _upload(self, step: Step, table: Lane) -> None:
        words = self._sections.write(step, table.bytes.view(np.int32))
        table.transfer(table.address, WORD * words, self._table_address)

    def _download(self, step: Step, results: Lane) -> None:
        first = self._results_address
        held = None if step.held_from is None else first + _RESULT_BYTES * step.held_from
        results.transfer(first, _RESULT_BYTES * len(step.outputs), results.address, also_to=held)

    def _share_with_host(self, op: FusedMoe, shapes: tuple[Shape, Shape]) -> None:
        sent = self._session.submit()
        self._segments[op].launch(*shapes)
        self._session.submit()
        self._session.wait(sent)
        self._missed.compute(op, shapes[0].rows)

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def when_lost(self, tell: Callable[[Exception], object]) -> None:
        self._session.tell_when_lost = tell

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
        """Experts in host memory count as the CPU's share of the last layer's routes, which is the longer."""
        self.run(step)
        shapes = shapes_of(step, self._sections)
        ops = self.program.trace.ops

        def seconds(group: Sequence[int]) -> float:
            shared = [op for index in group if isinstance(op := ops[index], FusedMoe) and self.host_parts]
            start = time.perf_counter()
            for op in shared:
                self._missed.compute(op, step.rows)
            on_host = time.perf_counter() - start
            own = [self._ops[index] for index in group if ops[index] not in shared]
            return on_host + (self._session.time(partial(enqueue, own, *shapes)) if own else 0)

        return list(map(seconds, groups))

    # For the self-test, which runs a step piece by piece.

    def telling_row_counts(self) -> list[int]:
        """A small and uneven number of rows in each bucket that needs a shader which no smaller one does."""
        seen: set[Shader] = set()
        counts = []
        for bucket in buckets_up_to(self.program.limits.rows):
            shaders = {shader for buckets in self._shaders for shader in buckets.get(bucket, ())}
            if not shaders <= seen:
                seen |= shaders
                counts.append(bucket // 2 + 1)
        return counts

    def launches(self, step: Step) -> Iterator[tuple[range, tuple[str, ...]]]:
        """The ops of a step with the names of their shaders. Those that are fused come together."""
        start = 0
        for index, op in enumerate(self.program.trace.ops):
            rows = step.rows if op.rows is Rows.STEP else len(step.outputs)
            if shaders := self._shaders[index][bucket_of(rows)]:
                yield range(start, index + 1), tuple(shader.params.function for shader in shaders)
                start = index + 1

    def run_ops(self, indices: range, step: Step) -> None:
        self._upload(step, next(self._tables))
        self._session.run(partial(enqueue, self._ops[indices.start : indices.stop], *shapes_of(step, self._sections)))

    def close(self) -> None:
        self._cleanup.close()

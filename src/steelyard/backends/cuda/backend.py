"""The CUDA back end: loading, and steps that are replayed from CUDA graphs."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, cycle

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Read
from steelyard.backends.bounds import ActivationBounds
from steelyard.backends.collective import Collective
from steelyard.backends.cpu.backend import CpuBackend
from steelyard.backends.cuda.buckets import SMALL_M_ROWS, UNBOUNDED, bucket_of
from steelyard.backends.cuda.common.workspace import WORKSPACE
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.cublas import ROW_STEP, Cublas
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.expert_cache import CudaExpertCache, OffloadedWeights
from steelyard.backends.cuda.launch import Call, EachBatch, ForExpertCache, Gemm, Launch, Shape
from steelyard.backends.cuda.layer_stream import LayerStream
from steelyard.backends.cuda.magnitudes import DeviceWeights
from steelyard.backends.cuda.precision import choose_precision
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.backends.cuda.upload import sort_matrices, upload_weights
from steelyard.backends.cuda.whole_gpu import WholeGpu
from steelyard.backends.gpu.graph_shapes import joins_head
from steelyard.backends.gpu.graphs import BoundCall, BoundOp, Segment, enqueue, shapes_of
from steelyard.backends.layout import RESULTS, STEP, Layout, Region
from steelyard.backends.offload.streaming import STREAMED, streamed_ops
from steelyard.backends.reference.decode import decode
from steelyard.backends.step import SampledToken, Step
from steelyard.backends.step_table import WORD, ResultEntry, StepTable, read_results
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, FusedMoe, Handover, Op, Rows
from steelyard.spec.program import Program, Space
from steelyard.spec.weights import Weight


class _Lane:
    """Pinned memory that steps take turns at, so that one's is written or read while another runs."""

    def __init__(self, session: Session, region: Region, cleanup: ExitStack) -> None:
        self.bytes = cleanup.enter_context(session.pinned(region.nbytes))
        self.address = self.bytes.ctypes.data
        self.copied = session.event()


class CudaBackend(Backend):
    widens_f16_cache = True
    skips_text_inputs = True
    holds_tokens = True
    expert_cache: CudaExpertCache | None = None
    _layer_stream: LayerStream | None = None

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self.overlaps = program.trace.pooled is None  # pooled rows are read from a buffer that the next step reuses
        self._cleanup = ExitStack()
        self._sections = StepTable(program)
        self._cuts = program.trace.cut_at(Handover)
        self._turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self._follows = {each.name: each.follows for each in program.trace.passes}

    def open(self, reader: Callable[[Weight], Read]) -> None:
        program = self.program
        session = Session(self._cleanup, self.gpu, sleeps=bool(self.layout.host_experts))
        self._session = session
        self._base = session.allocate_zeroed(self.layout.nbytes)
        regions = self.layout.regions
        self._tables = cycle([_Lane(session, regions[STEP], self._cleanup) for _ in range(2)])
        unread_steps = 2 + program.limits.draft
        self._results = cycle([_Lane(session, regions[RESULTS], self._cleanup) for _ in range(unread_steps)])
        pinned_base = 0
        if nbytes := self.layout.arenas.get(Space.HOST):
            pinned_base = self._cleanup.enter_context(session.pinned(nbytes)).ctypes.data

        ctx = Context(program, self.layout, self._base, session.num_sms, session.hopper, pinned_base)
        upload_weights(session, ctx, reader)
        for rope in program.trace.ropes:
            frequencies = np.array(rope.all_frequencies, np.float32)
            session.upload(ctx.address(rope), frequencies.ctypes.data, frequencies.nbytes)
            session.wait()
        if self.layout.host_experts:
            self.expert_cache = CudaExpertCache(session, ctx, reader, self.threads, self._cleanup)
            self.host_parts = [self.expert_cache.host]
        cache = self.expert_cache
        weights = OffloadedWeights(session, ctx, cache) if cache else DeviceWeights(session, ctx)
        if streamed_ops(program):
            assert isinstance(self.cpu_layers, CpuBackend)
            self._layer_stream = LayerStream(session, ctx, self.cpu_layers)
            weights.fetch = self._layer_stream.fetch
        self.precision = choose_precision(program, ActivationBounds(program, weights))
        ctx.precision = self.precision
        sort_matrices(session, ctx)  # only now, since a norm's scales weigh the columns as they were stored

        # Every kernel is loaded and every graph captured now, so that no step loads or allocates anything.
        self._ops = self._bind_ops(ctx)
        if self._layer_stream:
            for index in program.trace.op_ranges[STREAMED]:
                self._ops[index] = self._layer_stream.surround(program.trace.ops[index], self._ops[index])
        self._segments = self._capture_graphs()
        if cache:
            cache.start()
        session.wait()
        self._cleanup.callback(session.enter)  # the first thing done on closing, from whichever thread

    def _bind_ops(self, ctx: Context) -> list[BoundOp]:
        """Lower every op, and make each of its calls ready to run."""
        registry = CudaRegistry()
        ops = self.program.trace.ops
        lowered = [registry.lower(ctx, op) for op in ops]
        calls = [call for buckets in lowered for call in chain(*buckets.values())]
        calls += [launch for call in calls if isinstance(call, EachBatch) for launch in call.launches]
        self._session.load(call.kernel for call in calls if isinstance(call, Launch))
        if any(isinstance(call, Launch) and call.blocks_meet for call in calls):
            self._turn = WholeGpu(self._session, self._cleanup).turn
        if gemms := [call for call in calls if isinstance(call, Gemm)]:
            cublas = self._warm_cublas(ctx, gemms)

        cache = self.expert_cache

        def bind(call: Call) -> BoundCall:
            if isinstance(call, ForExpertCache):
                assert cache
                return cache.bind(call)
            if isinstance(call, Collective):
                return self._bind_collective(call)
            return self._session.bind(call) if isinstance(call, Launch) else cublas.bind(call)

        return [
            BoundOp(
                op.rows,
                {bucket: list(map(bind, calls)) for bucket, calls in buckets.items()},
                cache.cpu_rows if cache and isinstance(op, FusedMoe) else UNBOUNDED,
            )
            for op, buckets in zip(ops, lowered, strict=True)
        ]

    def _bind_collective(self, collective: Collective) -> BoundCall:
        communicator = self.device_communicator
        assert communicator
        stream = int(self._session.stream)
        return lambda shape: communicator.enqueue(collective, shape.rows, stream)

    def _warm_cublas(self, ctx: Context, gemms: Sequence[Gemm]) -> Cublas:
        """Start cuBLAS and run each shape once, since it loads a kernel at the first shape that needs it."""
        workspace = ctx.address(WORKSPACE.name)
        cublas = Cublas(self._cleanup, int(self._session.stream), workspace, WORKSPACE.nbytes)
        one_of_each_shape = {replace(gemm, x=0, weights=0, out=0, scale=1): gemm for gemm in gemms}
        for gemm in one_of_each_shape.values():
            warm = cublas.bind(gemm)
            for rows in range(SMALL_M_ROWS + 1, gemm.capacity + ROW_STEP, ROW_STEP):
                warm(Shape(rows))
        return cublas

    def _capture_graphs(self) -> dict[range, Segment]:
        communicator = self.device_communicator
        captured = not communicator or communicator.capturable
        joined = joins_head(self.program)
        return {
            ops: Segment(self._session, self._ops[ops.start : ops.stop], self.program.limits, captured, joined)
            for ops in dict(chain(*(cuts for name, cuts in self._cuts.items() if name != STREAMED)))
        }

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        session = self._session
        regions = self.layout.regions
        table = next(self._tables)
        results = next(self._results)
        shapes = shapes_of(step, self._sections)
        samples = step.pass_name in self.program.trace.samplers
        session.enter()
        session.wait_for(table.copied)
        try:
            words = self._sections.write(step, table.bytes.view(np.int32))
            session.upload(self._base + regions[STEP].offset, table.address, WORD * words)
            session.record(table.copied)
            if self.expert_cache:
                self.expert_cache.begin(step)
            cuts = self._cuts[self._follows[step.pass_name] or step.pass_name]
            self._launch_cuts(cuts, step, shapes)
            if self.expert_cache:
                self.expert_cache.end(step)
            if step.outputs and samples:
                self._copy_results(step, results)
        finally:
            session.record(results.copied)
        # A pass that follows another only fills a draft's cache, which it does while the host reads the tokens.
        self._launch_cuts(self._cuts[step.pass_name][len(cuts) :], step, shapes)

        def wait() -> list[SampledToken]:
            session.enter()
            session.wait_for(results.copied)
            return read_results(step, results.bytes) if samples else []

        return wait

    def _launch_cuts(
        self, cuts: Sequence[tuple[range, Handover | None]], step: Step, shapes: tuple[Shape, Shape]
    ) -> None:
        for ops, handover in cuts:
            with self._turn():
                self._segments[ops].launch(*shapes)
            if handover:
                self._hand_over(handover, step, shapes)

    def _copy_results(self, step: Step, lane: _Lane) -> None:
        first = self._base + self.layout.regions[RESULTS].offset
        size = ctypes.sizeof(ResultEntry)
        if step.held_from is not None:
            self._session.copy(first + size * step.held_from, first, size * len(step.outputs))
        self._session.download(lane.address, first, size * len(step.outputs))

    def streams(self, rows: int) -> bool:
        return bool(self._layer_stream and self._layer_stream.takes(rows))

    def _hand_over(self, op: Handover, step: Step, shapes: tuple[Shape, Shape]) -> None:
        if op.look_up is not None or not self.streams(step.rows):
            self.hand_over(op)
            return
        assert self._layer_stream
        self._layer_stream.begin(step)
        for ops, look_up in self._cuts[STREAMED]:
            enqueue(self._ops[ops.start : ops.stop], *shapes)
            if look_up:
                self.hand_over(look_up)

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        format, scale = self.precision.operand(buffer) if buffer.operand else (F32, 1.0)
        live = replace(self.layout.regions[buffer], nbytes=format.nbytes(rows * buffer.width))
        return scale * decode(self.raw(live), format).reshape(rows, buffer.width)

    def copy_out(self, buffer: Buffer, into: NDArray[np.float32]) -> None:
        self._session.download(into.ctypes.data, self._base + self.layout.regions[buffer].offset, into.nbytes)
        self._session.wait()

    def copy_in(self, buffer: Buffer, rows: NDArray[np.float32]) -> None:
        """The rows are not pinned, so the driver has taken them when it returns."""
        self._session.enter()
        self._session.upload(self._base + self.layout.regions[buffer].offset, rows.ctypes.data, rows.nbytes)

    def raw(self, region: Region) -> NDArray[np.uint8]:
        data = np.empty(region.nbytes, np.uint8)
        self._session.enter()
        self._session.download(data.ctypes.data, self._base + region.offset, region.nbytes)
        self._session.wait()
        return data

    def fill(self, region: Region, word: int) -> None:
        self._session.enter()
        self._session.fill(self._base + region.offset, region.nbytes, word)
        self._session.wait()

    @property
    def addresses(self) -> range:
        return range(self._base, self._base + self.layout.nbytes)

    def backed_bytes(self, region: Region) -> int:
        self._session.enter()
        return max(0, min(region.nbytes, self._session.allocation_at(self._base) - region.offset))

    def defers(self, op: Op, step: Step) -> bool:
        ops = self.program.trace.ops
        rows = step.rows if op.rows is Rows.STEP else len(step.outputs)
        return op in ops and not self._ops[ops.index(op)].calls[bucket_of(rows)]

    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        """Time each group as a graph of its own, because events between ops would stop them overlapping."""
        self.run(step)
        shapes = shapes_of(step, self._sections)

        def time(ops: Sequence[BoundOp]) -> float:
            captured = all(step.rows <= op.graph_rows for op in ops)
            return self._session.time(partial(enqueue, ops, *shapes), captured=captured)

        return [time([self._ops[index] for index in group]) for group in groups]

    def close(self) -> None:
        self._cleanup.close()

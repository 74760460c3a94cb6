"""The CUDA back end: a captured graph for each size of small step, and larger steps launched eagerly."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Read
from steelyard.backends.cuda import table
from steelyard.backends.cuda.calls import Call, Gemm, Launch, Shape
from steelyard.backends.cuda.cublas import ROW_STEP, Cublas
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.lowering import BUCKETS, MANY, Lowering, bucket_of
from steelyard.backends.cuda.upload import upload_weights
from steelyard.backends.layout import RESULTS, STEP, Layout, Region
from steelyard.backends.reference.decode import decode
from steelyard.backends.step import RESULT_WORDS, Drawn, Step, StepTable, read_results
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

_BoundOp = tuple[Rows, dict[int, list[Callable[[Shape], None]]]]


def lower_program(program: Program, lowering: Lowering) -> list[tuple[Rows, dict[int, list[Call]]]]:
    """For each op: the count that it follows, and its calls for every bucket that the limits allow."""
    lowered = []
    for op in program.trace.ops:
        rows = op.rows
        largest = bucket_of(program.capacity(rows))
        lowered.append((rows, {bucket: lowering.calls(op, bucket) for bucket in (*BUCKETS, MANY) if bucket <= largest}))
    return lowered


def _shapes(step: Step) -> tuple[Shape, Shape]:
    longest = max((len(span.tokens) for span in step.spans), default=0)
    return Shape(step.rows, len(step.spans), longest), Shape(len(step.outputs))


class _Lane:
    """The pinned memory of one step. There are two, so that one is written while the other's step runs."""

    def __init__(self, session: Session, layout: Layout, cleanup: ExitStack) -> None:
        words, results = (cleanup.enter_context(session.pinned(layout.regions[key].nbytes)) for key in (STEP, RESULTS))
        self.table, self.results = words.view(np.int32), results.view(np.int32).reshape(-1, RESULT_WORDS)
        self.table_address, self.results_address = words.ctypes.data, results.ctypes.data
        self.done = session.event()


class CudaBackend(Backend):
    overlaps = True

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self._cleanup = ExitStack()
        self._sections = StepTable(program)

    def open(self, reader: Callable[[Weight], Read]) -> None:
        program = self.program
        self._session = session = Session(self._cleanup)
        self._base = session.allocate_zeroed(self.layout.nbytes)
        self._lanes = cycle([_Lane(session, self.layout, self._cleanup) for _ in range(2)])

        lowering = Lowering(program, self.layout, self._base, session.processors)
        upload_weights(session, program, lowering, reader)
        for rope in program.trace.ropes:
            frequencies = np.array(rope.frequencies, np.float32)
            session.upload(lowering.address(rope), frequencies.ctypes.data, frequencies.nbytes)
            session.wait()
        self._prepare(lowering)
        self._cleanup.callback(session.enter)  # the first thing done on closing, from whichever thread

    def _prepare(self, lowering: Lowering) -> None:
        """Load every kernel and capture every graph now, so that no step loads or allocates anything."""
        session, limits = self._session, self.program.limits
        lowered = lower_program(self.program, lowering)
        calls = [call for _, buckets in lowered for each in buckets.values() for call in each]
        session.load(call.kernel for call in calls if isinstance(call, Launch))
        gemms = {replace(call, x=0, weights=0, out=0): call for call in calls if isinstance(call, Gemm)}
        if gemms:
            workspace = lowering.address(table.CUBLAS), self.layout.regions[table.CUBLAS].nbytes
            cublas = Cublas(self._cleanup, int(session.stream), *workspace)
        for gemm in gemms.values():  # cuBLAS loads each of its kernels at the first shape that needs it
            warm = cublas.bind(gemm)
            for rows in range(MANY, gemm.capacity + ROW_STEP, ROW_STEP):
                warm(Shape(rows))

        def bind(call: Call) -> Callable[[Shape], None]:
            return session.bind(call) if isinstance(call, Launch) else cublas.bind(call)

        self._ops = [
            (rows, {bucket: [bind(call) for call in each] for bucket, each in buckets.items()})
            for rows, buckets in lowered
        ]
        self._graphs = {}
        for bucket in BUCKETS[: BUCKETS.index(bucket_of(min(limits.rows, table.FEW_ROWS))) + 1]:
            bounds = Shape(min(bucket, limits.rows)), Shape(min(bucket, limits.outputs))
            self._graphs[bucket] = session.capture(partial(self._enqueue, self._ops, *bounds))
        session.wait()

    @staticmethod
    def _enqueue(ops: Sequence[_BoundOp], step: Shape, outputs: Shape) -> None:
        for rows, buckets in ops:
            shape = step if rows is Rows.STEP else outputs
            if shape.rows:
                for call in buckets[bucket_of(shape.rows)]:
                    call(shape)

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        session, regions, lane = self._session, self.layout.regions, next(self._lanes)
        rows, outputs = step.rows, len(step.outputs)
        session.enter()
        session.wait_for(lane.done)  # at once, unless its last step was abandoned
        try:
            words = self._sections.write(step, lane.table)
            session.upload(self._base + regions[STEP].offset, lane.table_address, 4 * words)
            if outputs <= rows and (graph := self._graphs.get(bucket_of(rows))):
                graph()
            else:
                self._enqueue(self._ops, *_shapes(step))
            if outputs:
                session.download(lane.results_address, self._base + regions[RESULTS].offset, 4 * RESULT_WORDS * outputs)
        finally:
            session.record(lane.done)

        def results() -> list[Drawn]:
            session.enter()
            session.wait_for(lane.done)
            return read_results(step, lane.results)

        return results

    def run(self, step: Step) -> list[Drawn]:
        return self.launch(step)()

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        format = table.operand_format(self.program) if buffer.operand else F32
        live = replace(self.layout.regions[buffer], nbytes=format.nbytes(rows * buffer.width))
        return decode(self.raw(live), format).reshape(rows, buffer.width)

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

    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        """Each group as a graph of its own: events between ops would stop them overlapping."""
        self.run(step)
        shapes = _shapes(step)
        enqueues = (partial(self._enqueue, [self._ops[index] for index in group], *shapes) for group in groups)
        return [self._session.time(enqueue) for enqueue in enqueues]

    def close(self) -> None:
        self._cleanup.close()

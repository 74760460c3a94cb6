"""The expert cache on a GPU. A second stream carries experts over the link, while the first runs the step."""

import ctypes
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.expert_guests import GuestFetcher
from steelyard.backends.cuda.launch import EachBatch, FetchGuests, ForExpertCache, Launch, Shape
from steelyard.backends.cuda.magnitudes import DeviceWeights
from steelyard.backends.cuda.ops.moe_offload import STATE, Handoff, find_batch
from steelyard.backends.cuda.restore import Ends, Restorer
from steelyard.backends.cuda.weights import measure_magnitude
from steelyard.backends.gpu.graphs import BoundCall
from steelyard.backends.layout import Holds
from steelyard.backends.offload.expert_cache import Copy, ExpertCache, Move
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.step import Step
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Space
from steelyard.spec.weights import RmsNorm, Weight
from steelyard.units import show_bytes

_STAMPS_A_STEP = 1 << 32


class _Lane:
    """One step's `STATE` in pinned memory. Its counts come back to the same place."""

    def __init__(self, session: Session, nbytes: int, layers: int, cleanup: ExitStack) -> None:
        self.pinned = cleanup.enter_context(session.pinned(nbytes))
        self.handoff = Handoff.from_address(self.pinned.ctypes.data)
        self.places, self.counts = self.pinned[ctypes.sizeof(Handoff) :].view(np.int32).reshape(2, layers, -1)
        self.done = session.event()
        self.rows = 0  # of the step whose counts it will have by then


class CudaExpertCache(ExpertCache):
    link_share: float  # of the misses, which become guests

    def __init__(
        self, session: Session, ctx: Context, reader: Callable[[Weight], Read], threads: int, cleanup: ExitStack
    ) -> None:
        """Load the experts into host memory. `start` fills the cache."""
        part = ctx.layout.host_experts
        assert part
        host = HostExperts(part.program, part.layout, threads)
        cleanup.callback(host.close)
        host.open(reader)
        super().__init__(ctx.program, ctx.layout, ctx.bases[Space.DEVICE], host)
        self._session = session
        self._ctx = ctx
        self._cleanup = cleanup
        self._link = session.beside()
        self._restorer = Restorer(host.library, ctx.program)
        session.load(launch.kernel for launch in self._restorer.one_of_each())
        self._guests = GuestFetcher(session, ctx, host, self._restorer, self._pin())
        self._filled = {stage: session.event() for stage in self.stages}
        self._emptied = {stage: session.event() for stage in self.stages}
        self._lent = session.event()
        self._await_slots()
        self._lanes = deque(
            _Lane(session, ctx.layout.regions[STATE].nbytes, len(self.places), cleanup) for _ in range(2)
        )
        self._stamp = 0
        trace = ctx.program.trace
        self._passes = {
            name for name, ops in trace.op_ranges.items() if any(isinstance(trace.ops[each], FusedMoe) for each in ops)
        }

    def _pin(self) -> int | None:
        """The address at which kernels can read the host's arena, which begins with the weights."""
        (weights,) = self.host.layout.spans(Holds.WEIGHTS)
        address = self._link.pin(self.host.addresses.start, weights.slice.stop)
        if address is None:
            size = show_bytes(weights.nbytes)
            warnings.warn(f"the driver cannot pin {size} of host memory, so experts cross more slowly", stacklevel=1)
        return address

    def _await_slots(self) -> None:
        """The link may write to the stages only once the work so far has left the slots that they borrow."""
        self._session.record(self._lent)
        self._link.follow(self._lent)

    def _transfer(self, stage: int, copies: Sequence[Copy], moves: Sequence[Move]) -> None:
        link = self._link
        link.follow(self._emptied[stage])
        for copy in copies:
            link.upload(*copy)
        link.record(self._filled[stage])

        self._session.follow(self._filled[stage])
        try:
            for launch in self._restorer.launches((move.section, Ends(move.source, move.target)) for move in moves):
                self._session.bind(launch)(Shape(0))
        finally:
            self._session.record(self._emptied[stage])

    def reset(self) -> None:
        self._session.enter()
        for lane in self._lanes:
            lane.rows = 0
        super().reset()

    def start(self) -> None:
        """Fill the cache and start the CPU's worker. This comes last in loading, so that closing ends it first."""
        self.link_share = self._guests.share()
        self.reset()
        self._wake = self._cleanup.enter_context(self.host.serve(self._ctx.address, rotated=True))

    def bind(self, call: ForExpertCache) -> BoundCall:
        if isinstance(call, EachBatch):
            return self._bind_batches(call)
        return self._guests.bind_fetch(call.op) if isinstance(call, FetchGuests) else self._guests.bind_admit(call.op)

    def _bind_batches(self, each_batch: EachBatch) -> BoundCall:
        calls = [self._session.bind(launch) for launch in each_batch.launches]

        def call(shape: Shape) -> None:
            for first_place in self.stream(each_batch.op):
                self._session.bind(find_batch(self._ctx, each_batch.op, first_place))(shape)
                for each in calls:
                    each(shape)

        return call

    def begin(self, step: Step) -> None:
        """Enqueue what comes before a step's ops.

        The policy learns of a step as the next but one is launched. So it never holds a step up, and the same steps
        always find the same experts in the cache.
        """
        if not self._takes_part(step):
            return
        session = self._session
        self._lanes.rotate()
        lane = self._lanes[0]
        session.wait_for(lane.done)
        if lane.rows:
            self.observe(lane.counts, lane.places, lane.rows)
        lane.rows = 0
        self.prepare(step.rows)
        if self.streams(step.rows):
            self._await_slots()
        else:
            self._wake()
        self._stamp += _STAMPS_A_STEP
        lane.handoff.stamp = self._stamp
        lane.handoff.link_share = self.link_share
        lane.places[:] = self.places
        lane.counts[:] = 0
        session.upload(self._ctx.address(STATE), lane.pinned.ctypes.data, lane.pinned.nbytes)
        session.record(lane.done)

    def end(self, step: Step) -> None:
        """Enqueue what comes after them."""
        if self._takes_part(step):
            lane = self._lanes[0]
            counts = self._ctx.address(STATE) + lane.pinned.nbytes - lane.counts.nbytes
            self._session.download(lane.counts.ctypes.data, counts, lane.counts.nbytes)
            self._session.record(lane.done)
            lane.rows = step.rows

    def _takes_part(self, step: Step) -> bool:
        return step.rows > 0 and step.pass_name in self._passes


class OffloadedWeights(DeviceWeights):
    """The same measures where the experts are in host memory. Their matrices pass through the device for it."""

    def __init__(self, session: Session, ctx: Context, cache: ExpertCache) -> None:
        super().__init__(session, ctx)
        self._cache = cache
        self._routed = set(ctx.program.trace.routed)

    def _stored(self, weight: Weight) -> NDArray[np.uint8]:
        return self._cache.host.bytes_of(weight) if weight in self._routed else super()._stored(weight)

    def _measures(self, matrix: Weight, norm: RmsNorm | None) -> Iterator[Launch]:
        if matrix not in self._routed:
            yield from super()._measures(matrix, norm)
            return
        for view, count in self._cache.pass_through(matrix):
            ctx = self._ctx.within(view.layout, {matrix: replace(view.stacks[matrix], count=count)})
            yield measure_magnitude(ctx, matrix, norm)

"""Guests: the experts that a GPU reads from host memory for one step, while the CPU computes its other misses.

A CPU's cores seldom draw all that its memory can deliver, least of all for a format that is slow to decode. The link
draws more. The misses are shared out so that both sides are equally busy, by their rates as measured at first load.
"""

import platform
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.launch import Launch, Shape
from steelyard.backends.cuda.ops import moe_guests
from steelyard.backends.cuda.ops.moe_guests import GUESTS, Crossing, guests_of, list_of, stage_of, turn_of
from steelyard.backends.cuda.restore import Ends, Restorer
from steelyard.backends.gpu.graphs import BoundCall
from steelyard.backends.offload import experts
from steelyard.backends.offload.experts import Section, most_guests
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.step_table import WORD
from steelyard.disk_cache import keep, recall
from steelyard.spec.ops import FusedMoe
from steelyard.spec.weights import Weight

_TRIALS = 48  # of each side, of which the quickest counts
_QUIET_CPU_SHARE = 0.8  # of the time, for which the threads ran
_FOLDER = "link-shares"

_shares: dict[str, float] = {}


class GuestFetcher:
    def __init__(self, session: Session, ctx: Context, host: HostExperts, restorer: Restorer, base: int | None) -> None:
        """Kernels find the host's arena at `base`. Without one, there are no guests."""
        self._session = session
        self._ctx = ctx
        self._host = host
        self._restorer = restorer
        self._base = base or 0
        self._link = session.beside()
        self._fetched = [session.event(), session.event()]  # for each turn

    def bind_fetch(self, op: FusedMoe) -> BoundCall:
        launch = self._fetch(op)
        self._session.load([launch.kernel])
        fetch = self._link.bind(launch)
        fetched = self._fetched[turn_of(self._ctx.program.trace, op)]
        return lambda shape: self._session.fork(self._link, partial(fetch, shape), fetched)

    def bind_admit(self, op: FusedMoe) -> BoundCall:
        ctx = self._ctx
        ends = []
        for section, offset in self._sections(op):
            for guest in range(most_guests(op)):
                at = offset + guest * section.nbytes
                expert = list_of(ctx, op) + WORD * guest
                ends.append((section, Ends(stage_of(ctx, op) + at, ctx.address(GUESTS) + at, expert)))
        restores = [self._session.bind(launch) for launch in self._restorer.launches(ends)]
        fetched = self._fetched[turn_of(ctx.program.trace, op)]

        def call(shape: Shape) -> None:
            self._session.join(fetched)
            for restore in restores:
                restore(shape)

        return call

    def _sections(self, op: FusedMoe) -> Iterator[tuple[Section, int]]:
        """Each section, and the offset of the first guest's. That is the same in a stage as in `GUESTS`."""
        regions = guests_of(self._ctx, op).layout.regions
        for weight in op.find(Weight):
            for section in experts.sections(self._ctx.program, weight):
                yield section, regions[weight].offset - regions[GUESTS].offset + section.offset(0, most_guests(op))

    def _fetch(self, op: FusedMoe) -> Launch:
        crossings = []
        for section, offset in self._sections(op) if self._base else ():
            on_host = self._host.layout.regions[section.weight].offset + section.offset(0, op.experts.size)
            crossings.append(Crossing(self._base + on_host, stage_of(self._ctx, op) + offset, section.nbytes))
        return moe_guests.fetch(self._ctx, op, crossings)

    def share(self) -> float:
        """The link's part of the rate at which it and the CPU get through the first layer's experts.

        Results depend on it at near ties. So it is kept for later loads, and for later runs unless the host was busy.
        """
        program = self._ctx.program
        op = next(iter(experts.layers_of(program.trace).values()))
        if not self._base or not most_guests(op):
            return 0
        kinds = [(matrix.shape, program.formats[matrix].name) for matrix in op.matrices]
        key = repr((platform.node(), self._session.uuid, self._host.level, self._host.threads, op.top_k, kinds))
        if key not in _shares:
            kept = recall(_FOLDER, key)
            _shares[key] = float(kept) if kept else self._measure(op, key)
        return _shares[key]

    def _measure(self, op: FusedMoe, key: str) -> float:
        fetch = self._session.bind(self._fetch(op))

        def seconds_on_link(chosen: NDArray[np.int32]) -> float:
            self._session.upload(list_of(self._ctx, op), chosen.ctypes.data, chosen.nbytes)
            self._session.wait()
            start = time.perf_counter()
            fetch(Shape(1))
            self._session.wait()
            return time.perf_counter() - start

        # Each trial takes other experts, so that no cache holds them.
        trials = np.arange(_TRIALS * most_guests(op), dtype=np.int32).reshape(_TRIALS, -1) % op.experts.size
        on_link = min(map(seconds_on_link, trials))
        began = time.process_time()
        on_cpu = [self._host.seconds_for(op, chosen) for chosen in trials]
        share = min(on_cpu) / (min(on_cpu) + on_link)
        if time.process_time() - began > _QUIET_CPU_SHARE * self._host.threads * sum(on_cpu):
            keep(_FOLDER, key, repr(share).encode())
        return share

"""Guests: the experts that a GPU reads from host memory for one token, while the CPU computes its other misses.

A CPU's cores seldom draw all that its memory can deliver, least of all for a format that is slow to decode. The link
draws more. The misses are shared out so that both sides end together, by their rates as measured at first load.
"""

import platform
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.launch import Shape
from steelyard.backends.cuda.ops.moe_offload import GUEST_EXPERTS, guests_of, most_guests
from steelyard.backends.cuda.restore import Ends, Restorer
from steelyard.backends.gpu.graphs import BoundCall
from steelyard.backends.offload import experts
from steelyard.backends.offload.experts import Section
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
        self._base = base

    def bind(self, op: FusedMoe) -> BoundCall:
        """What fetches the experts that `GUEST_EXPERTS` names."""
        calls = [self._session.bind(launch) for launch in self._restorer.launches(self._ends(op))]

        def call(shape: Shape) -> None:
            for each in calls:
                each(shape)

        return call

    def _ends(self, op: FusedMoe) -> Iterator[tuple[Section, Ends]]:
        if self._base is None:
            return
        view = guests_of(self._ctx, op)
        ctx = self._ctx.within(view.layout, {})
        for weight in op.find(Weight):
            on_host = self._base + self._host.layout.regions[weight].offset
            for section in experts.sections(ctx.program, weight):
                for guest in range(view.capacity):
                    source = on_host + section.offset(0, op.experts.size)
                    target = ctx.address(weight) + section.offset(guest, view.capacity)
                    yield section, Ends(source, target, ctx.address(GUEST_EXPERTS) + WORD * guest)

    def share(self) -> float:
        """The link's part of the rate at which it and the CPU get through the first layer's experts.

        Results depend on it at near ties. So it is kept for later loads, and for later runs unless the host was busy.
        """
        program = self._ctx.program
        op = next(iter(experts.layers_of(program.trace).values()))
        if self._base is None or not most_guests(op):
            return 0
        kinds = [(matrix.shape, program.formats[matrix].name) for matrix in op.matrices]
        key = repr((platform.node(), self._session.uuid, self._host.level, self._host.threads, op.top_k, kinds))
        if key not in _shares:
            kept = recall(_FOLDER, key)
            _shares[key] = float(kept) if kept else self._measure(op, key)
        return _shares[key]

    def _measure(self, op: FusedMoe, key: str) -> float:
        fetch = self.bind(op)

        def seconds_on_link(chosen: NDArray[np.int32]) -> float:
            self._session.upload(self._ctx.address(GUEST_EXPERTS), chosen.ctypes.data, chosen.nbytes)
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

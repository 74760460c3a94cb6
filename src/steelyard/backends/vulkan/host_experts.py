"""Routed experts in host memory. The device keeps the first few of each layer, and the CPU computes the others.

At each `FusedMoe` the step is cut. The rows and routes are copied to the host; the device multiplies by its own
experts while the CPU does by the rest; and what follows begins by adding the CPU's sums.
"""

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.gpu.buckets import buckets_up_to
from steelyard.backends.gpu.graphs import BoundCall, BoundOp
from steelyard.backends.layout import Layout
from steelyard.backends.offload import experts
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.launch import Launch, Shape
from steelyard.backends.vulkan.memory import Memory
from steelyard.backends.vulkan.ops.offload import add_misses, drop_misses
from steelyard.backends.vulkan.session import Session
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, FusedMoe


class MissedExperts:
    """The CPU's share of each `FusedMoe`, and the ways there and back."""

    def __init__(self, session: Session, memory: Memory, layout: Layout, host: HostExperts) -> None:
        self._session = session
        self._memory = memory
        self._program = layout.device_program
        self._host = host

    def slots(self, op: FusedMoe) -> int:
        return experts.slots_of(self._program, op.down.matrix)

    def sending(self, ctx: Context, op: FusedMoe) -> BoundOp:
        place = self._memory.place

        def send(shape: Shape) -> None:
            for name, buffer in ((experts.MISSED_ROWS, op.x), (experts.MISSED_ROUTES, op.routes)):
                self._session.copy(place(name), place(buffer), F32.nbytes(shape.rows * buffer.width))

        return self._bound(op, [send], drop_misses(ctx, op, self.slots(op)))

    def adding(self, ctx: Context, op: FusedMoe) -> BoundOp:
        return self._bound(op, [], add_misses(ctx, op))

    def _bound(self, op: FusedMoe, calls: list[BoundCall], launch: Launch) -> BoundOp:
        self._session.load([launch])
        calls = [*calls, self._session.bind(launch)]
        return BoundOp(op.rows, dict.fromkeys(buckets_up_to(self._program.limits.rows), calls))

    def compute(self, op: FusedMoe, rows: int) -> None:
        """Sum the misses of the rows that have arrived."""
        x = self._rows(experts.MISSED_ROWS, op.x, rows)
        routes = self._rows(experts.MISSED_ROUTES, op.routes, rows)
        chosen = routes.view(np.int32)[:, 0::2]
        chosen[chosen < self.slots(op)] = -1
        self._host.compute(op, x, routes, self._rows(experts.MISSED_SUMS, op.out, rows))

    def _rows(self, name: str, like: Buffer, rows: int) -> NDArray[np.float32]:
        place = self._memory.place(name)
        return np.frombuffer(place.allocation.array, np.float32, rows * like.width, place.offset).reshape(rows, -1)

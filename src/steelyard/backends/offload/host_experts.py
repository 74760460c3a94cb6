"""The routed experts in host memory, with the threads that compute them for a device."""

import ctypes
import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.cpu.backend import CpuBackend
from steelyard.backends.cpu.ops.fused_moe import FusedMoeArgs, fused_moe
from steelyard.backends.cpu.ops.fused_moe_worker import MoeWorkerArgs
from steelyard.backends.layout import STEP
from steelyard.backends.offload import experts
from steelyard.backends.step_table import StepHeader
from steelyard.errors import Refused
from steelyard.spec.ops import FusedMoe


class HostExperts(CpuBackend):
    """The arena of `experts.host_program`. It runs no steps of its own: its worker runs one op at a time."""

    is_copied = True

    def seconds_for(self, op: FusedMoe, chosen: NDArray[np.int32]) -> float:
        """How long one row takes with some of an op's experts. The worker must not have begun."""
        routes = self.rows_of(op.routes, 1).view(np.int32)[0, ::2]
        routes[:] = -1
        routes[: len(chosen)] = self.program.shard.first(op.experts) + chosen
        StepHeader.from_address(self.context.address(STEP)).rows = 1
        index = self.program.trace.ops.index(op)
        start = time.perf_counter()
        self._lowered.run(index, index + 1)
        return time.perf_counter() - start

    def compute(
        self, op: FusedMoe, x: NDArray[np.float32], routes: NDArray[np.float32], sums: NDArray[np.float32]
    ) -> None:
        """Write the sums of any number of rows, without the worker. Expert -1 adds nothing."""
        op = experts.layers_of(self.program.trace)[op.down.matrix]
        index = self.program.trace.ops.index(op)
        most = self.program.limits.rows
        for start in range(0, len(x), most):
            rows = slice(start, start + most)
            count = len(x[rows])
            StepHeader.from_address(self.context.address(STEP)).rows = count
            self.rows_of(op.x, count)[:] = x[rows]
            self.rows_of(op.routes, count)[:] = routes[rows]
            self.rows_of(op.out, count)[:] = 0
            self._lowered.run(index, index + 1)
            sums[rows] = self.rows_of(op.out, count)

    @contextmanager
    def serve(self, address: Callable[[str], int], rotated: bool) -> Iterator[Callable[[], None]]:
        """Answer the mailbox, and give the function that says that requests are about to come.

        `address` finds the regions of `experts.scratch`. With `rotated`, rows come with the rotation that they need.
        """
        ops = [fused_moe.lower(self.context, op) for op in experts.layers_of(self.program.trace).values()]
        for op in ops:
            op.x.values = address(experts.MISSED_ROWS)
            op.out.values = address(experts.MISSED_SUMS)
            for linear in op.inner if rotated else ():
                linear.matrices.rotation = 0
        array = (FusedMoeArgs * len(ops))(*ops)
        args = MoeWorkerArgs(
            pool=self.pool,
            mailbox=address(experts.MAILBOX),
            routes=address(experts.MISSED_ROUTES),
            ops=ctypes.addressof(array),
            num_ops=len(ops),
            most_rows=self.program.limits.rows,
        )
        worker = self.library.moe_worker_open(ctypes.byref(args))
        if not worker:
            raise Refused(f"cannot start a thread: {os.strerror(ctypes.get_errno() or errno.ENOMEM)}")
        try:
            yield partial(self.library.moe_worker_wake, worker)
        finally:
            self.library.moe_worker_close(worker)

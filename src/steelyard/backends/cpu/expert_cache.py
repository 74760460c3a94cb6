"""The expert cache with the CPU's own arena in the place of a card, so that its logic runs where there is no GPU.

No plan chooses this: it is never faster. It does in NumPy what cuda/ops/moe_offload.cuh does.
"""

import ctypes
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.backends.cpu.backend import CpuBackend
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.ops.fused_moe import FusedMoeArgs, fused_moe
from steelyard.backends.cpu.ops.fused_moe_worker import WORKER_CLOSED, Mailbox
from steelyard.backends.offload import expert_views, experts
from steelyard.backends.offload.expert_cache import Copy, ExpertCache, Move
from steelyard.backends.offload.expert_views import View
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.step import SampledToken, Step
from steelyard.spec.ops import FusedMoe
from steelyard.spec.weights import Weight


class _CpuExpertCache(ExpertCache):
    def _transfer(self, stage: int, copies: Sequence[Copy], moves: Sequence[Move]) -> None:
        for copy in copies:
            ctypes.memmove(*copy)
        for move in moves:
            ctypes.memmove(move.target, move.source, move.section.nbytes)


class CachingCpuBackend(CpuBackend):
    expert_cache: ExpertCache

    def open(self, reader: Callable[[Weight], Read]) -> None:
        super().open(reader)
        part = self.layout.host_experts
        assert part
        host = HostExperts(part.program, part.layout, self.threads)
        self._resources.callback(host.close)
        host.open(reader)
        self.host_parts = [host]
        self._wake = self._resources.enter_context(host.serve(self.context.address, rotated=False))
        self._stamps = itertools.count(WORKER_CLOSED + 1)
        self.expert_cache = _CpuExpertCache(self.program, self.layout, self.addresses.start, host)
        self.expert_cache.reset()
        self._counts = np.zeros_like(self.expert_cache.places)
        self._views = {
            op: [
                self._lower(op, view(self.program, self.layout, op))
                for view in (expert_views.of_slots, expert_views.of_transit)
            ]
            for op in self.program.trace.ops
            if isinstance(op, FusedMoe)
        }

    def _lower(self, op: FusedMoe, view: View) -> FusedMoeArgs:
        ctx = LoweringContext(self.library, self.program, view.layout, self.addresses.start)
        ctx.stacks.update(view.stacks)
        args: FusedMoeArgs = fused_moe.lower(ctx, op)
        args.first_expert = 0
        args.experts = min(view.capacity, op.experts.size)
        return args

    def run(self, step: Step) -> list[SampledToken]:
        cache = self.expert_cache
        if not step.rows:
            return super().run(step)
        cache.prepare(step.rows)
        self._counts[:] = 0
        self._wake()
        sampled = super().run(step)
        cache.observe(self._counts, cache.places, step.rows)
        return sampled

    def _run_ops(self, indices: range, step: Step) -> None:
        for index in indices:
            if isinstance(op := self.program.trace.ops[index], FusedMoe):
                self._run_experts(op, step)
            else:
                super()._run_ops(range(index, index + 1), step)

    def _run_experts(self, op: FusedMoe, step: Step) -> None:
        cache = self.expert_cache
        layer = cache.layer_of(op)
        slots, transit = self._views[op]
        routes = self.live(op.routes, step).view(np.int32)
        chosen = routes[:, ::2] - self.program.shard.first(op.experts)
        own = (chosen >= 0) & (chosen < op.experts.size)
        places = np.where(own, cache.places[layer, chosen * own], -1)
        np.add.at(self._counts[layer], chosen[own], 1)

        def route(name: str, to: NDArray[np.int32]) -> None:
            copy = self._rows_in(name, routes.shape).view(np.int32)
            copy[:] = routes
            copy[:, ::2] = to

        def multiply(view: FusedMoeArgs, first_place: int) -> None:
            route(experts.SLOT_ROUTES, places - first_place)
            self._lowered.call(view)

        if cache.streams(step.rows):
            multiply(slots, 0)
            for first_place in cache.stream(op):
                multiply(transit, first_place)
            return
        x = self.live(op.x, step)
        out = self.live(op.out, step)
        self._rows_in(experts.MISSED_ROWS, x.shape)[:] = x
        route(experts.MISSED_ROUTES, np.where(places >= slots.experts, routes[:, ::2], -1))
        mailbox = Mailbox.from_address(self.context.address(experts.MAILBOX))
        mailbox.op = layer
        mailbox.rows = step.rows
        mailbox.asked = stamp = next(self._stamps)
        multiply(slots, 0)
        while mailbox.answered != stamp:
            time.sleep(0)
        out += self._rows_in(experts.MISSED_SUMS, out.shape)

    def _rows_in(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self.bytes_of(name).view(np.float32)[: shape[0] * shape[1]].reshape(shape)

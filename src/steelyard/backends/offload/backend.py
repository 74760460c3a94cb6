"""A device's back end together with those on the host to which it hands work over."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Read
from steelyard.backends.cpu.backend import CpuBackend
from steelyard.backends.layout import Layout, Region
from steelyard.backends.offload.look_ups import LookUpBackend
from steelyard.backends.offload.streaming import streamed_ops
from steelyard.backends.step import SampledToken, Span, Step
from steelyard.spec.ops import Buffer, Handover, Op
from steelyard.spec.program import MODEL, Program
from steelyard.spec.weights import Weight


class OffloadingBackend(Backend):
    """Runs a program whose first layers or whose tables are off the device. Its own arena is the device's.

    The thread that launches a step does the host's work when the device's program reaches a `Handover`. Where that
    needs a token that the last step has yet to give, it waits there, with the rest of the step already scheduled.
    """

    def __init__(self, program: Program, layout: Layout, device: Backend) -> None:
        super().__init__(program, layout, device.threads)
        self.overlaps = device.overlaps
        self.widens_f16_cache = device.widens_f16_cache and not layout.cpu_layers
        self.skips_text_inputs = device.skips_text_inputs and not layout.cpu_layers
        self._device = device
        part = layout.cpu_layers
        self._cpu = CpuBackend(part.program, part.layout, self.threads) if part else None
        if self._cpu:
            self._cpu.is_copied = bool(streamed_ops(layout.device_program))
        device.cpu_layers = self._cpu
        part = layout.tables
        self._tables = LookUpBackend(part.program, part.layout, self.threads) if part else None
        self._step = Step(0, [], [])  # the one that is being launched, as the host runs it
        self._last_results: Callable[[], list[SampledToken]] = list

    @property
    def _backends(self) -> list[Backend]:
        """The device's opens last and closes first, since it may read the CPU's arena."""
        return [each for each in (self._tables, self._cpu, self._device) if each]

    def open(self, reader: Callable[[Weight], Read]) -> None:
        for backend in self._backends:
            backend.open_table = self.open_table
            backend.hand_over = partial(self._hand_over, backend)
            backend.open(reader)
        self.host_parts = [each for each in (self._cpu, *self._device.host_parts, self._tables) if each]
        self.expert_cache = self._device.expert_cache

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        self._step = replace(step, outputs=(), pass_name=MODEL)
        wait = self._device.launch(step)
        if step.outputs and step.pass_name in self.program.trace.samplers:
            self._last_results = wait

        def results() -> list[SampledToken]:
            tokens = wait()
            if self._last_results is wait:  # which holds the whole step
                self._last_results = tokens.copy
            return tokens

        return results

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def _hand_over(self, source: Backend, op: Handover) -> None:
        step = self._step
        if not step.spans:
            return
        target = self._cpu if op.look_up is None else self._tables
        assert target
        for buffer in op.x:
            source.copy_out(buffer, target.live(buffer, step))
        if op.look_up is None:
            target.run(self._with_tokens(step, lacking=0))  # such a row is NaN already
        else:
            target.run_op(op.look_up, step if op.x else self._with_tokens(step, lacking=-1))
        for buffer in op.outs:
            source.copy_in(buffer, target.live(buffer, step))

    def _with_tokens(self, step: Step, lacking: int) -> Step:
        """The step with its carried tokens filled in. `lacking` stands for one without its stamps."""
        if not any(span.carry for span in step.spans):
            return step
        results = self._last_results()

        def filled(span: Span) -> Span:
            if not (carry := span.carry):
                return span
            last = results[carry.output]
            is_stamped = last.token >= 0 and (last.step, last.owner) == (carry.step, carry.owner)
            return replace(span, tokens=[last.token if is_stamped else lacking], carry=None)

        return replace(step, spans=list(map(filled, step.spans)))

    def streams(self, rows: int) -> bool:
        return self._device.streams(rows)

    def defers(self, op: Op, step: Step) -> bool:
        return self._device.defers(op, step)

    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        self._step = replace(step, outputs=(), pass_name=MODEL)
        ops = self.program.trace.ops
        totals = np.zeros(len(groups))
        idle = self._cpu if self._device.streams(step.rows) else None
        done: set[Op] = set()
        for backend in (each for each in self._backends if each is not idle):
            places = {op: index for index, op in enumerate(backend.program.trace.ops) if op not in done}
            done.update(places)
            own = [[places[ops[index]] for index in group if ops[index] in places] for group in groups]
            timed = [number for number, group in enumerate(own) if group]
            its_step = step if backend is self._device else self._step
            totals[timed] += backend.time_ops(its_step, [own[number] for number in timed])
        return totals.tolist()

    def make_resident(self) -> None:
        for backend in self._backends:
            backend.make_resident()

    def when_lost(self, tell: Callable[[Exception], object]) -> None:
        self._device.when_lost(tell)

    def close(self) -> None:
        with ExitStack() as closing:
            for backend in self._backends:
                closing.callback(backend.close)

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._device.read(buffer, rows)

    def copy_out(self, buffer: Buffer, into: NDArray[np.float32]) -> None:
        self._device.copy_out(buffer, into)

    def copy_in(self, buffer: Buffer, rows: NDArray[np.float32]) -> None:
        self._device.copy_in(buffer, rows)

    def raw(self, region: Region) -> NDArray[np.uint8]:
        return self._device.raw(region)

    def fill(self, region: Region, word: int) -> None:
        self._device.fill(region, word)

    @property
    def addresses(self) -> range:
        return self._device.addresses

    def backed_bytes(self, region: Region) -> int:
        return self._device.backed_bytes(region)

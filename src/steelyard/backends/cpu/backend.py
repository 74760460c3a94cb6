"""The CPU back end: one native call for each step, then sampling in NumPy."""

import mmap
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np

from steelyard.backends.backend import Read
from steelyard.backends.cpu import native
from steelyard.backends.cpu.act_order import sort_columns
from steelyard.backends.cpu.context import LoweringContext
from steelyard.backends.cpu.loader import load_matrices
from steelyard.backends.cpu.lowered import LoweredProgram
from steelyard.backends.cpu.registry import STAGING
from steelyard.backends.host import HostBackend
from steelyard.backends.layout import STEP, Holds, Layout
from steelyard.backends.step import SampledToken, Step
from steelyard.backends.step_table import StepTable
from steelyard.spec import ops
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight


class CpuBackend(HostBackend):
    level: str  # of instruction set, once open
    is_copied = False  # a device copies its weights, so their pages are pinned and their columns must stay in order

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self._table = StepTable(program)
        self._resources = ExitStack()

    def open(self, reader: Callable[[Weight], Read]) -> None:
        self.level = native.chosen_level()
        self.library = library = native.library(self.level)
        self.pool = self._resources.enter_context(native.thread_pool(library, self.threads))
        self.allocate()
        self._ask_for_huge_pages()
        self.context = ctx = LoweringContext(library, self.program, self.layout, self.arena.ctypes.data)
        reads = {weight: reader(weight) for weight in self.layout.weights}
        for weight, read in reads.items():
            # Vectors, and the tables that follow a packed matrix's codes, are read straight to their places.
            repacked = ctx.stacks[weight].code_bytes if weight in ctx.stacks else 0
            read(repacked, self.bytes_of(weight)[repacked:])
        stacks = {weight: ctx.stacks[weight] for weight in reads if weight in ctx.stacks}
        if not self.is_copied:
            ctx.stacks.update(sort_columns(self.program.trace, stacks, self.bytes_of))
        self._lowered = LoweredProgram(library, self.pool, ctx)
        matrices = [(ctx.weight(weight), ctx.stacks[weight], reads[weight]) for weight in stacks]
        load_matrices(library, matrices, self.bytes_of(STAGING), self.threads)

    def _ask_for_huge_pages(self) -> None:
        """Ask for huge pages for the weights only: every step reads them all, and may never touch most of a cache.

        Asking before the load can double its time in a virtual machine, which a reply of about 100 tokens repays.
        Afterwards Linux would merge the pages at 100 MB a minute.
        """
        (weights,) = self.layout.spans(Holds.WEIGHTS)
        start = weights.offset // mmap.PAGESIZE * mmap.PAGESIZE
        with suppress(AttributeError, OSError):  # only Linux has them, and only if built to
            self._mapping.madvise(mmap.MADV_HUGEPAGE, start, weights.slice.stop - start)

    def run(self, step: Step) -> list[SampledToken]:
        self._table.write(step, self.bytes_of(STEP).view(np.int32))
        for native_ops, then in self.program.trace.segments[step.pass_name]:
            self._run_ops(native_ops, step)
            if isinstance(then, ops.Handover):
                self.hand_over(then)
            elif then:
                self.exchange(then, step)
        sampler = self.program.trace.samplers.get(step.pass_name)
        return self.sample(sampler.logits, step) if sampler else []

    def _run_ops(self, indices: range, step: Step) -> None:
        self._lowered.run(indices.start, indices.stop)

    def run_op(self, index: int, step: Step) -> None:
        op = self.program.trace.ops[index]
        if isinstance(op, ops.Sample):
            self.sample(op.logits, step)
        elif isinstance(op, ops.Handover):
            self.hand_over(op)
        else:
            self._run_ops(range(index, index + 1), step)

    def close(self) -> None:
        self._resources.close()
        super().close()

"""Runs the CPU's layers on the GPU, for a large step. Its kernels read and write the CPU's pinned arena directly."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import partial

import numpy as np

from steelyard.backends.cpu.backend import CpuBackend
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.kept import tilings
from steelyard.backends.cuda.launch import Launch, Shape
from steelyard.backends.cuda.restore import Ends, Restorer
from steelyard.backends.gpu.graphs import BoundCall, BoundOp
from steelyard.backends.layout import Key
from steelyard.backends.offload import streaming
from steelyard.backends.offload.experts import sections
from steelyard.backends.offload.streaming import IN_USE, Kept, kept_by
from steelyard.backends.step import Step
from steelyard.spec.ops import Op
from steelyard.spec.state import PAGE, FixedState, pages_for
from steelyard.spec.weights import Axis, Weight
from steelyard.units import show_bytes


class _Units(IntEnum):
    """What a cache or a state is made of. `IN_USE` has a list of those to read, and then one of those to write."""

    PAGES = 0
    WINDOW_PAGES = 1
    SLOTS = 2


class LayerStream:
    """What fills the window before each streamed op, and writes back from it afterwards."""

    def __init__(self, session: Session, ctx: Context, host: CpuBackend) -> None:
        self._session = session
        self._ctx = ctx
        self._host = host
        self._ops = streaming.streamed_ops(ctx.program)
        self._places = streaming.places(ctx.program)
        self._in_use = np.zeros((len(_Units), 2, streaming.most_in_use(ctx.program)), np.int32)
        self._counts = np.zeros((len(_Units), 2), int)
        mapped = session.pin(host.addresses.start, host.layout.nbytes)
        self._is_pinned = mapped is not None
        self._mapped = mapped or 0  # the address of the CPU's arena, for kernels
        if not self._is_pinned:
            size = show_bytes(host.layout.nbytes)
            warnings.warn(f"the driver cannot pin {size} of host memory, so long prompts will be slower", stacklevel=1)
        self._fetch_vectors()

        # A matrix is restored as a stack of one expert.
        matrices = [matrix for op in self._ops for matrix in op.matrices]
        self._stacks = {matrix: replace(matrix, axes=(Axis("experts", 1), *matrix.axes)) for matrix in matrices}
        formats = {stack: ctx.program.formats[matrix] for matrix, stack in self._stacks.items()}
        self._stacked = replace(ctx.program, formats=formats)
        self._restorer = Restorer(host.library, self._stacked, list(formats))
        session.load(launch.kernel for launch in self._restorer.one_of_each())

    def takes(self, rows: int) -> bool:
        return self._is_pinned and rows > streaming.CPU_ROWS

    def begin(self, step: Step) -> None:
        """Enqueue what comes before the streamed ops."""
        for units, both in _in_use(step).items():
            for to_host, listed in enumerate(both):
                self._counts[units, to_host] = len(listed)
                self._in_use[units, to_host, : len(listed)] = sorted(listed)
        self._session.upload(self._ctx.address(IN_USE), self._in_use.ctypes.data, self._in_use.nbytes)
        self._fetch_vectors()

    def _fetch_vectors(self) -> None:
        for key, place in self._places.items():
            if isinstance(key, Weight) and key not in self._ctx.stacks:
                self._session.upload(self._ctx.address(key), self._host.bytes_of(key).ctypes.data, place.nbytes)

    def fetch(self, matrix: Weight) -> Iterator[Launch]:
        """The launches that bring a matrix into the window, if it is streamed."""
        if self._is_pinned and (stack := self._stacks.get(matrix)):
            source = self._host_address(matrix)
            target = self._ctx.address(matrix)
            parts = sections(self._stacked, stack)
            yield from self._restorer.launches(
                (part, Ends(source=source + part.before, target=target + part.before)) for part in parts
            )

    def surround(self, op: Op, bound: BoundOp) -> BoundOp:
        """A streamed op with its fetches, and its write-back. Neighbours that share a cache move it once."""
        index = self._ops.index(op)
        earlier, later = (kept_by(self._ops[at]) if 0 <= at < len(self._ops) else [] for at in (index - 1, index + 1))
        before = [self._session.bind(launch) for matrix in op.matrices for launch in self.fetch(matrix)]
        after: list[BoundCall] = []
        for kept in kept_by(op):
            before += self._moves(op, kept, to_host=False) if kept not in earlier else []
            after += self._moves(op, kept, to_host=True) if kept not in later else []
        if before:
            before.append(self._fence)
        return bound._replace(calls={bucket: [*before, *calls, *after] for bucket, calls in bound.calls.items()})

    def _moves(self, op: Op, kept: Kept, to_host: bool) -> list[BoundCall]:
        program = self._ctx.program
        if isinstance(kept, FixedState):
            units = _Units.SLOTS
        else:
            units = _Units.WINDOW_PAGES if kept.rolls(program.limits) else _Units.PAGES
        listed = self._ctx.address(IN_USE) + (2 * units + to_host) * self._in_use[0, 0].nbytes

        def move(call: BoundCall, _: Shape) -> None:
            call(Shape(int(self._counts[units, int(to_host)])))

        launches = [
            tiling.launch(listed, self._ctx.address(kept), self._host_address(kept), to_host)
            for tiling in tilings(op, kept, program.cache_format, self._host.library.recurrence_strip())
        ]
        self._session.load(launch.kernel for launch in launches)
        return [partial(move, self._session.bind(launch)) for launch in launches]

    def _fence(self, _: Shape) -> None:
        """Keep the next kernel from starting early, since it would read weights or state before it waits."""
        self._session.fill(self._ctx.address(streaming.FENCE), 4, 0)

    def _host_address(self, key: Key) -> int:
        return self._mapped + self._host.layout.regions[key].offset


def _in_use(step: Step) -> dict[_Units, tuple[set[int], set[int]]]:
    """Of each kind of unit, those that hold the past of a step's spans, and those that the step writes."""
    found: dict[_Units, tuple[set[int], set[int]]] = {units: (set(), set()) for units in _Units}
    for span in step.spans:
        tables = {_Units.PAGES: (span.block_table, 0), _Units.WINDOW_PAGES: (span.window_table, span.first_window_page)}
        for units, (table, first) in tables.items():
            read, written = found[units]
            read.update(table[: pages_for(span.start) - first])
            written.update(table[span.start // PAGE - first : pages_for(span.start + len(span.tokens)) - first])
        read, written = found[_Units.SLOTS]
        slots = span.slots
        read.update([slots.source] if slots.source >= 0 else [])
        written.update([slots.own, *slots.after_rows.values()])
    return found

"""The back end that looks rows up in tables that are off the device. It keeps them as they are stored."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Gather, Read
from steelyard.backends.cpu import native, structs
from steelyard.backends.cpu.registry import STAGING
from steelyard.backends.host import HostBackend
from steelyard.backends.layout import Layout
from steelyard.backends.reference.decode import Bytes, Floats, decode, unpack
from steelyard.backends.step import SampledToken, Step
from steelyard.spec.formats import Packing
from steelyard.spec.ops import Embed, LookUpRows
from steelyard.spec.program import Program, Space
from steelyard.spec.weights import Axis, Weight

_VALUES_AT_ONCE = 1 << 18  # which bounds the temporaries; a disk is asked for so many values' rows together


class LookUpBackend(HostBackend):
    """Runs a program of `Embed` and `LookUpRows` ops alone."""

    def __init__(self, program: Program, layout: Layout, threads: int) -> None:
        super().__init__(program, layout, threads)
        self._files = ExitStack()
        self._gathers: dict[Weight, Gather] = {}

    def open(self, reader: Callable[[Weight], Read]) -> None:
        self._library = native.library(native.chosen_level())
        self.allocate()
        for table in self.program.trace.weights:
            if self.program.offload.tables is Space.HOST:
                reader(table)(0, self.bytes_of(table))
                self._gathers[table] = partial(self._gather_from_arena, table)
            elif self.open_table:
                self._gathers[table] = self._files.enter_context(self.open_table(table))
            else:
                self._gathers[table] = partial(_gather_by_reads, reader(table))

    def run(self, step: Step) -> list[SampledToken]:
        for index in range(len(self.program.trace.ops)):
            self.run_op(index, step)
        return []

    def run_op(self, index: int, step: Step) -> None:
        op = self.program.trace.ops[index]
        assert isinstance(op, Embed | LookUpRows)
        out = self.live(op.out, step)
        if isinstance(op, LookUpRows):
            ids = self.live(op.ids, step).view(np.int32).ravel()
            self._look_up(op.table, ids, out.reshape(-1, op.table.width), missing=np.nan)
            return
        tokens = np.array([token for span in step.spans for token in span.tokens])
        self._look_up(op.table, tokens - self.program.shard.first(op.table.axes[0]), out, missing=0)
        if op.scale != 1:
            out *= op.scale
        out[tokens < 0] = np.nan

    def _look_up(self, table: Weight, ids: NDArray[np.integer], out: Floats, missing: float) -> None:
        """Write each id's row, or `missing` where the table has none."""
        held = (ids >= 0) & (ids < table.elements // table.width)
        rows = np.where(held, ids, 0).astype(np.int64)
        count = -(-_VALUES_AT_ONCE // table.width)
        for first in range(0, len(rows), count):
            self._decode(table, rows[first : first + count], out[first : first + count])
        out[~held] = missing

    def _decode(self, table: Weight, rows: NDArray[np.int64], out: Floats) -> None:
        format = self.program.formats[table]
        if isinstance(format, Packing):
            parts = [self._stored(table, part, rows).ravel() for part in format.byte_ranges(table).values()]
            gathered = replace(table, axes=(Axis("rows", len(rows)), table.axes[-1]))
            out[:] = unpack(np.concatenate(parts), gathered, format)
            return
        stored = self._stored(table, range(self.program.weight_bytes(table)), rows)
        if not format.quantized:
            out[:] = decode(stored, format)
            return
        row = structs.Weight(
            bytes=self.bytes_of(STAGING).ctypes.data,
            format=self._library.find_format(format.name.encode()),
            rows=1,
            width=table.width,
            row_bytes=stored.shape[1],
        )
        self._library.decode_stored(ctypes.byref(row), stored.ctypes.data, len(rows), out.ctypes.data)

    def _stored(self, table: Weight, part: range, rows: NDArray[np.int64]) -> Bytes:
        """The bytes of some rows in one of a table's tensors."""
        row_bytes = len(part) * table.width // table.elements
        return self._gathers[table](part.start + row_bytes * rows, row_bytes)

    def _gather_from_arena(self, table: Weight, offsets: NDArray[np.int64], nbytes: int) -> Bytes:
        stored = self.bytes_of(table)
        runs = np.ndarray((len(stored) - nbytes + 1, nbytes), np.uint8, stored, strides=(1, 1))  # one from each byte
        return runs[offsets]

    def close(self) -> None:
        self._files.close()
        self._gathers.clear()
        super().close()


def _gather_by_reads(read: Read, offsets: NDArray[np.int64], nbytes: int) -> Bytes:
    stored = np.empty((len(offsets), nbytes), np.uint8)
    for offset, row in zip(offsets.tolist(), stored, strict=True):
        read(offset, row)
    return stored

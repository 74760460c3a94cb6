"""The part that back ends in host memory share: the arena, and sampling in NumPy."""

import ctypes
import mmap
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend
from steelyard.backends.layout import Key, Region
from steelyard.backends.sampling import sample_token, score
from steelyard.backends.step import SampledToken, Step
from steelyard.spec.ops import Buffer, Exchange, Rows


class HostBackend(Backend):
    """A back end whose arena is one anonymous mapping, which it views as NumPy arrays."""

    _arena: NDArray[np.uint8] | None = None

    def allocate(self) -> None:
        # Anonymous pages read as zero, and become resident when first written.
        mapping = mmap.mmap(-1, self.layout.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._mapping = mapping
        self._arena = np.frombuffer(mapping, np.uint8)
        for rope in self.program.trace.ropes:
            self.bytes_of(rope).view(np.float32)[:] = rope.all_frequencies

    @property
    def arena(self) -> NDArray[np.uint8]:
        assert self._arena is not None, "the back end is not open"
        return self._arena

    def bytes_of(self, key: Key) -> NDArray[np.uint8]:
        return self.arena[self.layout.regions[key].slice]

    def rows_of(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self.bytes_of(buffer).view(np.float32).reshape(self.program.capacity(buffer.rows), buffer.width)[:rows]

    def live(self, buffer: Buffer, step: Step) -> NDArray[np.float32]:
        """The rows of a buffer that a step uses."""
        return self.rows_of(buffer, step.rows if buffer.rows is Rows.STEP else len(step.outputs))

    def exchange(self, op: Exchange, step: Step) -> None:
        if len(self.live(op.buffers[-1], step)):
            self.communicator.exchange(op, partial(self.live, step=step))

    def sample(self, logits: Buffer, step: Step) -> list[SampledToken]:
        sampled = []
        for row, output in zip(self.rows_of(logits, len(step.outputs)), step.outputs, strict=True):
            token = sample_token(row, output.params)
            count = output.params.logprobs
            logprobs = None if count is None or token < 0 else score(row, token, count)
            sampled.append(SampledToken(token, step.number, output.owner, logprobs))
        return sampled

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self.rows_of(buffer, rows).copy()

    def copy_out(self, buffer: Buffer, into: NDArray[np.float32]) -> None:
        into[:] = self.rows_of(buffer, len(into))

    def copy_in(self, buffer: Buffer, rows: NDArray[np.float32]) -> None:
        self.rows_of(buffer, len(rows))[:] = rows

    def raw(self, region: Region) -> NDArray[np.uint8]:
        return self.arena[region.slice].copy()

    def fill(self, region: Region, word: int) -> None:
        self.arena[region.slice].view(np.uint32).fill(word)

    @property
    def addresses(self) -> range:
        return range(self.arena.ctypes.data, self.arena.ctypes.data + self.layout.nbytes)

    def backed_bytes(self, region: Region) -> int:
        first = region.offset // mmap.PAGESIZE * mmap.PAGESIZE
        length = region.slice.stop - first
        resident = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
        if ctypes.CDLL(None).mincore(ctypes.c_void_p(self.addresses[first]), ctypes.c_size_t(length), resident):
            raise OSError("mincore failed on the arena")
        return max(0, region.nbytes - mmap.PAGESIZE * resident.raw.count(0))

    @abstractmethod
    def run_op(self, index: int, step: Step) -> None:
        """Run one op of the step that was run last."""

    def time_ops(self, step: Step, groups: Sequence[Sequence[int]]) -> list[float]:
        """Time each op in its place in the step, on real activations."""
        self.run(step)
        seconds = []
        for index in self.program.trace.op_ranges[step.pass_name]:
            start = time.perf_counter()
            self.run_op(index, step)
            seconds.append(time.perf_counter() - start)
        return [sum(seconds[index] for index in group) for group in groups]

    def close(self) -> None:
        if self._arena is not None:
            # A traceback may still hold a view, which would keep the pages: give them back regardless.
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._arena = None
            del self._mapping

"""What a reference kernel is given: one step's view of the arena, as NumPy arrays."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.host import HostBackend
from steelyard.backends.reference import functions, hadamard
from steelyard.backends.reference.decode import DTYPES, decode, encode_heads, unpack
from steelyard.backends.reference.functions import Floats
from steelyard.backends.step import SampledToken, Span, Step
from steelyard.spec.formats import Packing
from steelyard.spec.ops import Buffer
from steelyard.spec.rope import Rope
from steelyard.spec.state import PAGE, FixedState, PagedCache
from steelyard.spec.weights import Linear, RmsNorm, Weight

Indices = NDArray[np.intp]


class Context:
    """Buffers come as views of the arena, which a kernel writes in place. Weights and caches come decoded."""

    def __init__(self, backend: HostBackend, step: Step) -> None:
        self.backend = backend
        self.program = backend.program
        self.step = step
        self.sampled: list[SampledToken] = []

    def rows(self, buffer: Buffer) -> Floats:
        """A buffer's live rows, as [row, channel]."""
        return self.backend.live(buffer, self.step)

    def rows_for(self, x: Buffer, out: Buffer) -> Floats:
        """The rows of x that `out` has a row for."""
        if out.rows is x.rows:
            return self.rows(x)
        # A step without spans has no live rows, and takes those that the last step left.
        every_row = self.backend.rows_of(x, self.program.limits.rows)
        return every_row[[output.row for output in self.step.outputs]]

    def heads(self, buffer: Buffer, width: int | None = None) -> Floats:
        """A buffer's live rows, as [row, head, channel]. A head is a part of its axis, or else `width` channels."""
        rows = self.rows(buffer)
        width = width or buffer.axis.width
        return rows.reshape(len(rows), buffer.width // width, width)

    def scatter(self, x: Floats, outs: Sequence[Buffer], repeats: int = 1) -> None:
        """Write rows that hold a piece of each of `outs` in turn, `repeats` times over."""
        ends = list(accumulate(out.width // repeats for out in outs))
        pieces = np.split(x.reshape(len(x), repeats, -1), ends[:-1], -1)
        for out, piece in zip(outs, pieces, strict=True):
            self.rows(out)[:] = piece.reshape(len(x), -1)

    def tokens(self) -> Indices:
        """The token id of each row."""
        return np.array([token for span in self.step.spans for token in span.tokens], np.intp)

    def spans(self) -> Iterator[tuple[Span, slice, Indices]]:
        """Each span of the step, with its rows and their positions."""
        first = 0
        for span in self.step.spans:
            count = len(span.tokens)
            yield span, slice(first, first + count), span.start + np.arange(count)
            first += count

    def weight(self, weight: Weight, index: Any = ...) -> Floats:
        """A weight's values in its logical shape. `index` chooses along the first axis: some rows, or one expert."""
        format = self.program.formats[weight]
        stored = self.backend.bytes_of(weight)
        if isinstance(format, Packing):
            if len(weight.shape) == 2:
                return unpack(stored, weight, format)[index]
            if index is ...:
                return np.stack([unpack(stored, weight, format, each) for each in range(weight.shape[0])])
            return unpack(stored, weight, format, index)
        if weight.transposed and not format.quantized:
            stored = stored.reshape(*weight.shape[:-2], weight.shape[-1], -1)
            return decode(stored[index], format).swapaxes(-1, -2)
        return decode(stored.reshape(*weight.shape[:-1], -1)[index], format)

    def linear(self, linear: Linear, x: Floats, expert: Any = ...) -> Floats:
        x = hadamard.rotate(x, self.program.formats[linear.matrix].rotation)
        y = x @ self.weight(linear.matrix, expert).T
        bias = self.program.shard.bias(linear)
        return y + self.weight(bias, expert) if bias else y

    def norm(self, norm: RmsNorm | None, x: Floats, mean_square: Floats | None = None) -> Floats:
        """RMS norm along the last axis. `mean_square` is given where x is only one rank's share of that axis."""
        if norm is None:
            return x
        if mean_square is None:
            mean_square = np.mean(x * x, -1, keepdims=True)
        return (norm.offset + self.weight(norm.scale)) * x / np.sqrt(mean_square + norm.eps)

    def rope(self, rope: Rope | None, x: Floats, span: Span, positions: Indices) -> Floats:
        """RoPE on x, which is [row, head, channel]. A row has one position, or one for each pair."""
        if rope is None:
            return x
        chosen = -1 if span.long_rope else 0
        frequencies = self.backend.bytes_of(rope).view(np.float32).reshape(len(rope.factor_sets), -1)[chosen]
        if divisors := rope.factor_sets[chosen].divisors:
            frequencies = frequencies / self.weight(divisors)
        angles = positions.astype(np.float32).reshape(len(x), 1, -1) * frequencies
        return functions.rope(x, angles, rope.magnitude, rope.interleaved)

    def shifted(self, positions: Indices, shifts: Buffer | None, rows: slice) -> Indices:
        """The positions of some rows for `rope`: as they are, or one for each pair."""
        return positions[:, None] + self.rows(shifts)[rows].astype(np.intp) if shifts else positions

    def write_cache(self, cache: PagedCache, span: Span, positions: Indices, *planes: Floats) -> None:
        """Store entries in the pages of a span's sequence. Each plane is [position, head, channel]."""
        slots = self._slot_mapping(cache, span, positions)
        for held, plane in zip(self._plane_bytes(cache), planes, strict=True):
            held[slots] = encode_heads(plane, cache.held_in(self.program.cache_format))

    def read_cache(self, cache: PagedCache, span: Span, positions: Indices) -> list[Floats]:
        """The planes of a span's sequence at `positions`, each as [position, head, channel]."""
        slots = self._slot_mapping(cache, span, positions)
        format = cache.held_in(self.program.cache_format)
        planes = zip(self._plane_bytes(cache), cache.plane_sizes, strict=True)
        return [decode(held[slots], format)[..., :size] for held, size in planes]

    def _plane_bytes(self, cache: PagedCache) -> list[NDArray[np.uint8]]:
        """A view of each plane, as [slot, head, byte]."""
        head_bytes = [cache.held_in(self.program.cache_format).nbytes(size) for size in cache.plane_sizes]
        heads = self.backend.bytes_of(cache).reshape(-1, cache.heads.parts, sum(head_bytes))
        return np.split(heads, head_bytes[:-1], -1)

    def _slot_mapping(self, cache: PagedCache, span: Span, positions: Indices) -> Indices:
        if cache.rolls(self.program.limits):
            pages = np.asarray(span.window_table)[positions // PAGE - span.first_window_page]
        else:
            pages = np.asarray(span.block_table)[positions // PAGE]
        return pages * cache.page_entries + positions % PAGE // cache.ratio

    def recur(self, state: FixedState) -> Iterator[tuple[int, Floats]]:
        """Each row in order, with its sequence's state, which the caller advances in place.

        A 16-bit state is rounded after every row, so that the result does not depend on where a prompt is chunked.
        """
        shape = self.program.limits.state_slots, *(axis.size for axis in state.axes)
        slots = self.backend.bytes_of(state).view(DTYPES[state.format.name]).reshape(shape)
        for span, rows, _ in self.spans():
            source, target, *_ = span.slots
            snapshots = span.slots.after_rows
            slots[target] = slots[source] if source >= 0 else 0
            for done, row in enumerate(range(rows.start, rows.stop), 1):
                values = slots[target].astype(np.float32, copy=False)
                yield row, values
                slots[target] = values
                if done in snapshots:
                    slots[snapshots[done]] = slots[target]

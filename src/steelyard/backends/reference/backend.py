"""Every op in plain NumPy and float32: the twin of each kernel. It allocates as it likes."""

from collections.abc import Callable, Iterator
from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.backends.host import HostBackend
from steelyard.backends.reference.decode import DTYPES, decode
from steelyard.backends.step import Drawn, Span, Step
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.rope import Rope
from steelyard.spec.state import PAGE, PagedCache
from steelyard.spec.weights import Linear, RmsNorm, Weight

Floats = NDArray[np.float32]


def _spans(step: Step) -> Iterator[tuple[slice, NDArray[np.intp], NDArray[np.intp]]]:
    """For each span: its rows, their positions, and the cache slot of every position so far."""
    first = 0
    for span in step.spans:
        yield slice(first, first + len(span.tokens)), span.start + np.arange(len(span.tokens)), _slots(span)
        first += len(span.tokens)


def _slots(span: Span) -> NDArray[np.intp]:
    positions = np.arange(span.start + len(span.tokens))
    return np.asarray(span.pages)[positions // PAGE] * PAGE + positions % PAGE


class ReferenceBackend(HostBackend):
    def open(self, reader: Callable[[Weight], Read]) -> None:
        self.allocate()
        for weight in self.program.trace.weights:
            reader(weight)(0, self.bytes_of(weight))

    def run(self, step: Step) -> list[Drawn]:
        self._results: list[Drawn] = []
        with np.errstate(over="ignore", invalid="ignore"):  # the sampler reports what is not finite
            for op in self.program.trace.ops:
                self._apply(op, step)
        return self._results

    def run_op(self, index: int, step: Step) -> None:
        self._apply(self.program.trace.ops[index], step)

    def _live(self, buffer: Buffer, step: Step) -> Floats:
        return self.rows_of(buffer, step.rows if buffer.rows is Rows.STEP else len(step.outputs))

    def _values(self, weight: Weight, rows: slice | list[int] = slice(None)) -> Floats:
        stored = self.bytes_of(weight).reshape(*weight.shape[:-1], -1)
        return decode(stored[rows], self.program.formats[weight])

    def _linear(self, linear: Linear, x: Floats) -> Floats:
        if not len(x):
            return np.empty((0, linear.outputs.size), np.float32)
        y = x @ self._values(linear.matrix).T
        return y + self._values(linear.bias) if linear.bias else y

    def _normed(self, norm: RmsNorm | None, x: Floats) -> Floats:
        if norm is None:
            return x
        return self._values(norm.scale) * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(norm.eps))

    def _rotated(self, rope: Rope, x: Floats, positions: NDArray[np.intp]) -> Floats:
        frequencies = self.bytes_of(rope).view(np.float32) / (self._values(rope.divisors) if rope.divisors else 1)
        angles = positions.astype(np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
        half = len(frequencies)
        first, second = (slice(0, None, 2), slice(1, None, 2)) if rope.interleaved else (slice(half), slice(half, None))
        out = np.empty_like(x)
        out[..., first] = x[..., first] * cos - x[..., second] * sin
        out[..., second] = x[..., second] * cos + x[..., first] * sin
        return out

    def _cache(self, cache: PagedCache) -> NDArray[Any]:
        """[slot, key or value, head, channel]"""
        dtype = DTYPES[self.program.cache_format.name]
        return self.bytes_of(cache).view(dtype).reshape(-1, 2, cache.heads.parts, cache.heads.width)

    @singledispatchmethod
    def _apply(self, op: ops.Op, step: Step) -> None:
        raise NotImplementedError(type(op).__name__)

    @_apply.register
    def _embed(self, op: ops.Embed, step: Step) -> None:
        if tokens := [token for span in step.spans for token in span.tokens]:
            self._live(op.out, step)[:] = self._values(op.table, tokens)

    @_apply.register
    def _normalise(self, op: ops.Normalise, step: Step) -> None:
        if op.out.rows is Rows.OUTPUT:
            x = self.rows_of(op.x, self.program.limits.rows)[[output.row for output in step.outputs]]
        else:
            x = self._live(op.x, step)
        self._live(op.out, step)[:] = self._normed(op.norm, x)

    @_apply.register
    def _project(self, op: ops.Project, step: Step) -> None:
        for linear, out in zip(op.linears, op.outs, strict=True):
            self._live(out, step)[:] = self._linear(linear, self._live(op.x, step))

    @_apply.register
    def _gate(self, op: ops.Gate, step: Step) -> None:
        x = self._live(op.x, step)
        gate = self._linear(op.gate, x)
        self._live(op.out, step)[:] = gate / (1 + np.exp(-gate)) * self._linear(op.up, x)

    @_apply.register
    def _accumulate(self, op: ops.Accumulate, step: Step) -> None:
        self._live(op.residual, step)[:] += self._linear(op.linear, self._live(op.x, step))

    @_apply.register
    def _rotate_and_store(self, op: ops.RotateAndStore, step: Step) -> None:
        q, k, v = (self._live(x, step).reshape(-1, x.axis.parts, x.axis.width) for x in (op.q, op.k, op.v))
        cache = self._cache(op.cache)
        for rows, positions, slots in _spans(step):
            q[rows] = self._rotated(op.rope, self._normed(op.q_norm, q[rows]), positions)
            cache[slots[positions], 0] = self._rotated(op.rope, self._normed(op.k_norm, k[rows]), positions)
            cache[slots[positions], 1] = v[rows]

    @_apply.register
    def _attend(self, op: ops.Attend, step: Step) -> None:
        heads = op.cache.heads
        grouped = (-1, heads.parts, op.q.axis.parts // heads.parts, heads.width)
        q, out = self._live(op.q, step).reshape(grouped), self._live(op.out, step).reshape(grouped)
        for rows, positions, slots in _spans(step):
            keys, values = self._cache(op.cache)[slots].astype(np.float32).transpose(1, 2, 0, 3)[:, :, None]
            scores = q[rows].transpose(1, 2, 0, 3) @ keys.swapaxes(-1, -2) * np.float32(op.scale)
            scores[..., np.arange(len(slots)) > positions[:, None]] = -np.inf
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[rows] = (weights / weights.sum(-1, keepdims=True) @ values).transpose(2, 0, 1, 3)

    @_apply.register
    def _sample(self, op: ops.Sample, step: Step) -> None:
        self._results = self.sample(op.logits, step)

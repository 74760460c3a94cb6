"""Holds each Vulkan kernel of a program against its twin, on this machine's device.

The two back ends run the same steps. Before each launch the device is given the twin's inputs, so an error belongs to
one op, or to the few that one launch fuses, and none is carried on.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.gpu.graph_shapes import SHORT_ROWS
from steelyard.backends.layout import RESULTS, lay_out
from steelyard.backends.reference.backend import ReferenceBackend
from steelyard.backends.reference.registry import ReferenceRegistry
from steelyard.backends.step import Output, SamplingParams, Slots, Span, Step
from steelyard.backends.step_table import read_results
from steelyard.backends.vulkan.backend import VulkanBackend
from steelyard.engine.opening import StandIn
from steelyard.planner.devices import Device
from steelyard.planner.excerpt import VOCABULARY, Excerpt
from steelyard.spec.formats import Format
from steelyard.spec.ops import Embed, Route, Sample
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE, Limits, pages_for

TOLERANCE = 0.04  # of what an op changes in a row; 8-bit activations cost up to half of it, a wrong code far more

_SEQUENCES = 2
_OUTPUTS = 16
_RMS = 1.5  # to which each buffer is scaled, so that attention is sharp and no residual drowns what is added to it
_LEAST_CHANGE = 0.05  # of a row's norm
_LEAST_LONE_VALUE = 0.5  # about the usual size of a product of a few hundred random weights
_DISTINCT_ROUTES = 2  # the twin decodes every expert that some row takes, which is most of its time

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Match:
    """How near one launch, or one op's several, came to its twins."""

    ops: str
    stored: str  # the formats of its matrices and cache
    shaders: tuple[str, ...]
    rows: int
    error: float

    @property
    def ok(self) -> bool:
        return self.error < TOLERANCE

    def __str__(self) -> str:
        return f"{self.ops}{f' in {self.stored}' * bool(self.stored)} is off by {self.error:.2g} at {self.rows} rows"


def program_of(excerpt: Excerpt, cache_format: Format, rows: int) -> Program:
    """With room for a step in each bucket up to so many rows."""
    return Program(excerpt.trace, excerpt.formats, cache_format, Limits(3 * rows, _SEQUENCES, rows, _OUTPUTS))


def steps_of(program: Program, sizes: Sequence[int]) -> Iterator[Step]:
    """Steps of so many rows, which continue one long sequence and one short."""
    rng = np.random.default_rng(0)
    pages = pages_for(program.limits.context)
    ends = [0] * _SEQUENCES

    def span(sequence: int, rows: int) -> Span:
        start = ends[sequence]
        ends[sequence] += rows
        used = range(pages_for(start + rows))
        tokens = rng.integers(0, VOCABULARY, rows).tolist()
        slots = Slots(source=sequence if start else -1, own=sequence)
        span = Span(tokens, start, [_SEQUENCES * (pages - 1 - page) + sequence for page in used], slots=slots)
        for window in program.windows:  # the short sequence has the first pages, and the long one a ring of the rest
            short = pages_for(len(sizes))
            ring = program.limits.window_pages(window) - short
            span.first_window_page = max(0, start - window + 1) // PAGE
            span.window_table = [short + page % ring if sequence else page for page in used[span.first_window_page :]]
        return span

    def sampling(index: int) -> SamplingParams:
        params = SamplingParams(index % 2, top_k=40, top_p=0.9, key=int(rng.integers(1 << 63)))
        if index < _SEQUENCES:  # the step table has room for so many masks
            params.mask = rng.bytes(-(-program.vocabulary // 32) * 4)
            params.bias = {index: 2.0}
        return params

    for number, rows in enumerate(sizes, 1):
        spans = [span(0, 1), span(1, rows - 1)] if rows > 1 else [span(1, 1)]
        outputs = [Output(rows - 1 - index, index, sampling(index)) for index in range(min(rows, _OUTPUTS))]
        yield Step(number, spans, outputs)


def _sizes(backend: VulkanBackend) -> list[int]:
    """The rows of a step in each bucket that has shaders of its own. The few-row ones meet short and long contexts."""
    long = backend.program.limits.rows // 2 + 1
    sizes = sorted({*backend.telling_row_counts(), long}, reverse=True)
    few = [rows for rows in sizes if rows <= SHORT_ROWS]
    return [*sizes[1:], long, long, *few]


def match_twins(device: Device, program: Program, stand_in: StandIn) -> Iterator[Match]:
    backend = device.new_backend(program, lay_out(program, device.kernels))
    assert isinstance(backend, VulkanBackend)
    twin = ReferenceBackend(program, lay_out(program, ReferenceRegistry()), device.threads)
    with closing(backend), closing(twin), np.errstate(all="ignore"):
        for each in (backend, twin):
            each.open(stand_in(program, False))
        for step in steps_of(program, _sizes(backend)):
            for indices, shaders in backend.launches(step):
                ops = [program.trace.ops[index] for index in indices]
                formats = [program.formats[op.table] for op in ops if isinstance(op, Embed)]
                formats += [program.formats[matrix] for op in ops for matrix in op.matrices]
                formats += [program.cache_format for op in ops if set(op.nodes) & set(program.trace.caches)]
                yield Match(
                    ops=" + ".join(type(op).__name__ for op in ops),
                    stored=", ".join(dict.fromkeys(format.name for format in formats)),
                    shaders=shaders,
                    rows=step.rows,
                    error=_error_of_ops(backend, twin, step, indices),
                )


def _error_of_ops(backend: VulkanBackend, twin: ReferenceBackend, step: Step, indices: range) -> float:
    trace = twin.program.trace
    ops = trace.ops[indices.start : indices.stop]
    buffers = dict.fromkeys(buffer for op in ops for buffer in op.buffers)
    before = {each: twin.live(each, step).copy() for each in buffers if trace.lifetimes[each].start < indices.start}
    for buffer, values in before.items():
        backend.copy_in(buffer, values)
    backend.run_ops(indices, step)
    errors = [0.0]
    for index, op in zip(indices, ops, strict=True):
        twin.run_op(index, step)
        if isinstance(op, Route):
            errors.append(_follow_routes(backend, twin.live(op.routes, step), op, is_read=op is not ops[-1]))
        elif isinstance(op, Sample):
            sampled = read_results(step, backend.raw(backend.layout.regions[RESULTS]))
            errors.append(float(sampled != twin.sample(op.logits, step)))
    routes = {op.routes for op in trace.ops if isinstance(op, Route)}
    for buffer in (each for each in buffers if trace.lifetimes[each].stop > indices.stop and each not in routes):
        expected = twin.live(buffer, step)
        errors.append(_error(backend.read(buffer, len(expected)), expected, before.get(buffer)))
        if expected.any():
            expected *= _RMS / np.sqrt(np.mean(np.square(expected)))
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))


def _follow_routes(backend: VulkanBackend, expected: Floats, op: Route, is_read: bool) -> float:
    """The routes' error. Where the same launch has gone on to use them, the twin takes the device's choices."""
    found = backend.read(op.routes, len(expected))
    error = _route_error(found, expected, op.scores.width)
    if is_read and error < TOLERANCE:
        expected[:] = found
    elif not is_read:
        expected[:] = expected[np.arange(len(expected)) % _DISTINCT_ROUTES]
    return error


def _error(found: Floats, expected: Floats, before: Floats | None = None) -> float:
    """The worst row's, relative to what the twin changed in it."""
    size = np.linalg.norm(expected, axis=1)
    if expected.shape[1] == 1:  # a lone value, such as a shared expert's gate, may be near zero by chance
        size = size.clip(_LEAST_LONE_VALUE)
    if before is not None:
        size = np.maximum(np.linalg.norm(expected - before, axis=1), _LEAST_CHANGE * size)
    return float(np.max(np.linalg.norm(found - expected, axis=1) / size.clip(1e-30)))


def _route_error(found: Floats, expected: Floats, count: int) -> float:
    """Rounding may swap a row's last expert for the next best, whose weight is then nearly the same."""
    experts, twin_experts = (each.view(np.int32)[:, 0::2] for each in (found, expected))
    others = (experts[:, :, None] != twin_experts[:, None, :]).all(2).sum(1)
    if experts.min() < 0 or experts.max() >= count or others.max() > 2 or others.sum() > 1 + len(others) // 2:
        return 1.0
    same = others == 0
    return _error(np.sort(found[same, 1::2]), np.sort(expected[same, 1::2])) if same.any() else 0.0

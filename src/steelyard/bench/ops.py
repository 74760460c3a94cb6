"""Where a step's time goes: each kind of op beside its own floor."""

import random
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from steelyard.backends.backend import Backend
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.planner.ceiling import Roofline
from steelyard.spec.ops import Op
from steelyard.spec.program import Program
from steelyard.spec.state import PAGE, pages_for
from steelyard.spec.work import Load, Work


@dataclass(frozen=True)
class OpTime:
    """The time of one kind of op in one step, summed over the layers."""

    op: str
    calls: int
    seconds: float
    floor_s: float | None
    lost_s: float | None
    limit: str | None


def _label(op: Op) -> str:
    modules = (re.sub(r"\.weight$", "", matrix.name).rpartition(".")[2] for matrix in op.matrices)
    return " ".join([type(op).__name__, *modules])


def _span(program: Program, tokens: list[int], depth: int, index: int) -> Span:
    """The span of the index-th sequence. Where sequences share a smaller cache, they share its pages."""
    limits = program.limits
    count = pages_for(depth + len(tokens))
    span = Span(tokens, depth, [(index * count + page) % limits.pages for page in range(count)])
    for window in program.windows:
        span.first_window_page = max(0, depth + 1 - window) // PAGE
        count -= span.first_window_page
        span.window_table = [(index * count + page) % limits.window_pages(window) for page in range(count)]
    return span


def _launched_together(backend: Backend, step: Step) -> Iterator[list[int]]:
    """The indices of a step's ops, in the runs that cannot be timed apart."""
    trace = backend.program.trace
    indices = trace.op_ranges[step.pass_name]
    run = []
    for index in indices:
        run.append(index)
        if index == indices[-1] or not backend.defers(trace.ops[index], step):
            yield run
            run = []


def time_ops(
    backend: Backend, roofline: Roofline, tokens: int, depth: int, params: SamplingParams, repeats: int
) -> list[OpTime]:
    """Time the ops of a step in which sequences gain `tokens`, or as many as fit. Most time lost comes first."""
    program = backend.program
    rng = random.Random(0)
    limits = program.limits
    tokens = min(tokens, limits.rows)
    sequences = min(limits.sequences, limits.rows // tokens)
    spans = [
        _span(program, rng.choices(range(program.vocabulary), k=tokens), depth, index) for index in range(sequences)
    ]
    step = Step(1, spans, [Output((index + 1) * tokens - 1, index, params) for index in range(sequences)])

    groups: dict[str, list[int]] = defaultdict(list)
    calls = Counter[str]()
    for run in _launched_together(backend, step):
        label = " + ".join(_label(program.trace.ops[index]) for index in run)
        groups[label] += run
        calls[label] += 1
    runs = [backend.time_ops(step, list(groups.values())) for _ in range(repeats)]

    times = []
    for (label, indices), samples in zip(groups.items(), zip(*runs, strict=True), strict=True):
        work = Work()
        seconds = statistics.median(samples)
        for index in indices:
            program.trace.ops[index].count(work, program, Load(sequences, tokens, depth))
        if roofline.peaks.bandwidth:
            bound = roofline.bound(work)
            limit = bound.limit if bound.seconds else None
            times.append(OpTime(label, calls[label], seconds, bound.seconds, seconds - bound.seconds, limit))
        else:
            times.append(OpTime(label, calls[label], seconds, None, None, None))
    return sorted(times, key=lambda time: -(time.seconds if time.lost_s is None else time.lost_s))

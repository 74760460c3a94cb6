"""CUDA graphs: the sizes that are captured, and which of them replays a step.

A pass is cut at its exchanges, and where its ops turn from the step's rows to its outputs. Each piece has its own
graphs, so a long prompt with one output runs the head at one row. A graph's grids are upper bounds.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from steelyard.backends.cuda.buckets import bucket_of
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.launch import Call, Launch, Shape
from steelyard.backends.step_table import DECODE_SPAN_ROWS
from steelyard.spec.ops import Rows
from steelyard.spec.state import Limits

_DECODE_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 32))
_MIXED_SIZES = (16, 32, *range(64, 1024, 64), *range(1024, 4096, 128), *range(4096, 16384, 256))


class BoundCall(NamedTuple):
    call: Call
    run: Callable[[Shape], None]


class BoundOp(NamedTuple):
    rows: Rows  # which count it follows
    calls: dict[int, list[BoundCall]]  # for each bucket


def enqueue(ops: Sequence[BoundOp], step: Shape, outputs: Shape) -> None:
    """Launch ops one by one."""
    for op in ops:
        shape = step if op.rows is Rows.STEP else outputs
        if shape.rows:
            for bound in op.calls[bucket_of(shape.rows)]:
                bound.run(shape)


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    return [*(size for size in sizes if size < most), most]


def decode_shapes(limits: Limits) -> Iterator[Shape]:
    """The graphs for steps in which every span decodes, the smallest first."""
    for rows in _up_to(_DECODE_SIZES, min(limits.rows, limits.outputs)):
        yield Shape(rows, min(rows, limits.sequences), min(rows, DECODE_SPAN_ROWS), decode_rows=rows)


def mixed_shapes(limits: Limits) -> Iterator[Shape]:
    """The graphs for steps with prefill spans, the smallest first."""
    for rows in _up_to(_MIXED_SIZES, limits.rows):
        spans = min(rows, limits.sequences)
        yield Shape(rows, spans, longest_span=rows, decode_rows=min(rows, limits.outputs), prefill_spans=spans)


def head_shapes(limits: Limits) -> Iterator[Shape]:
    return map(Shape, _up_to(_DECODE_SIZES, limits.outputs))


class _Ladder:
    """Graphs of the same ops at rising sizes. There is none at a size where a launch needs a step's exact counts."""

    def __init__(self, session: Session, ops: Sequence[BoundOp], shapes: Iterator[Shape]) -> None:
        self._sizes: list[int] = []
        self._graphs: list[Callable[[], None] | None] = []
        for shape in shapes:
            calls = (bound.call for op in ops for bound in op.calls[bucket_of(shape.rows)])
            ragged = any(isinstance(call, Launch) and call.ragged and all(call.grid(shape)) for call in calls)
            self._sizes.append(shape.rows)
            self._graphs.append(None if ragged else session.capture(partial(enqueue, ops, shape, shape)))

    def graph_for(self, rows: int) -> Callable[[], None] | None:
        return self._graphs[bisect_left(self._sizes, rows)]


class _Piece:
    """Consecutive ops that follow the same count."""

    def __init__(self, session: Session, ops: Sequence[BoundOp], limits: Limits) -> None:
        self._ops = ops
        self._is_head = ops[0].rows is Rows.OUTPUT
        self._decode = _Ladder(session, ops, head_shapes(limits) if self._is_head else decode_shapes(limits))
        self._mixed = self._decode if self._is_head else _Ladder(session, ops, mixed_shapes(limits))

    def launch(self, step: Shape, outputs: Shape) -> None:
        shape = outputs if self._is_head else step
        if not shape.rows:
            return
        ladder = self._mixed if shape.prefill_spans else self._decode
        if graph := ladder.graph_for(shape.rows):
            graph()
        else:
            enqueue(self._ops, step, outputs)


class Segment:
    """The ops of a pass between two exchanges, captured for every step that the limits allow."""

    def __init__(self, session: Session, ops: Sequence[BoundOp], limits: Limits) -> None:
        self._pieces = [_Piece(session, list(run), limits) for _, run in groupby(ops, lambda op: op.rows)]

    def launch(self, step: Shape, outputs: Shape) -> None:
        for piece in self._pieces:
            piece.launch(step, outputs)

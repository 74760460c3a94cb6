"""CUDA graphs and Vulkan command buffers, both called graphs here: capturing them, and choosing one for a step.

A pass is cut where its ops turn from the step's rows to its outputs. Each piece has its own graphs, so a long prompt
with one output runs the head at one row. A graph's grids, and the rows of its collectives, are upper bounds. All ranks
have the same limits, so they choose the same graphs.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

from steelyard.backends.gpu.buckets import UNBOUNDED, bucket_of
from steelyard.backends.gpu.graph_shapes import (
    SHORT_CONTEXT,
    SHORT_ROWS,
    decode_shapes,
    head_shapes,
    mixed_shapes,
    short_shapes,
)
from steelyard.backends.gpu.launch import Shape
from steelyard.backends.step import Step
from steelyard.backends.step_table import StepTable
from steelyard.spec.ops import Rows
from steelyard.spec.state import Limits

BoundCall = Callable[[Shape], None]


class Session(Protocol):
    launches_eagerly: bool  # it can launch a step op by op, and so needs no graph for the rarer shapes
    has_short_graphs: bool  # its launches differ for `short_shapes`

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` launches, and return a function that replays it."""


class BoundOp(NamedTuple):
    rows: Rows  # which count it follows
    calls: dict[int, list[BoundCall]]  # for each bucket
    graph_rows: int = UNBOUNDED  # the most with which a graph can hold them


def shapes_of(step: Step, sections: StepTable) -> tuple[Shape, Shape]:
    """The shapes for ops that follow a step's tokens, and for those that follow its outputs."""
    kinds = sections.span_kinds(step)
    is_short = step.rows <= SHORT_ROWS and all(span.start + len(span.tokens) <= SHORT_CONTEXT for span in step.spans)
    shape = Shape(step.rows, len(step.spans), kinds.longest_span, kinds.decode_rows, kinds.prefill_spans, is_short)
    return shape, Shape(len(step.outputs))


def enqueue(ops: Sequence[BoundOp], step: Shape, outputs: Shape) -> None:
    """Launch ops one by one."""
    for op in ops:
        shape = step if op.rows is Rows.STEP else outputs
        if shape.rows:
            for call in op.calls[bucket_of(shape.rows)]:
                call(shape)


class _Ladder:
    """Graphs of the same ops, at rising sizes."""

    def __init__(self, session: Session, ops: Sequence[BoundOp], shapes: Sequence[Shape]) -> None:
        shapes = [shape for shape in shapes if all(shape.rows <= op.graph_rows for op in ops)]
        self._sizes = [shape.rows for shape in shapes]
        self._graphs = [session.capture(partial(enqueue, ops, shape, shape)) for shape in shapes]

    def graph_for(self, rows: int) -> Callable[[], None] | None:
        index = bisect_left(self._sizes, rows)
        return self._graphs[index] if index < len(self._graphs) else None


class _Piece:
    """Consecutive ops that follow the same count."""

    def __init__(self, session: Session, ops: Sequence[BoundOp], limits: Limits) -> None:
        self._ops = ops
        self._is_head = ops[0].rows is Rows.OUTPUT
        self._decode = _Ladder(session, ops, head_shapes(limits) if self._is_head else decode_shapes(limits))
        self._short = _Ladder(
            session, ops, short_shapes(limits) if session.has_short_graphs and not self._is_head else ()
        )
        mixed = mixed_shapes(limits, complete=not session.launches_eagerly)
        self._mixed = self._decode if self._is_head else _Ladder(session, ops, mixed)

    def launch(self, step: Shape, outputs: Shape) -> None:
        shape = outputs if self._is_head else step
        if not shape.rows:
            return
        short_graph = self._short.graph_for(shape.rows) if shape.is_short else None
        decode_graph = None if shape.prefill_spans else short_graph or self._decode.graph_for(shape.rows)
        if graph := decode_graph or self._mixed.graph_for(shape.rows):
            graph()
        else:
            enqueue(self._ops, step, outputs)


class Segment:
    """Consecutive ops of a pass, with their graphs. A step that has none is launched op by op."""

    def __init__(
        self, session: Session, ops: Sequence[BoundOp], limits: Limits, captured: bool = True, joined: bool = False
    ) -> None:
        """Where it is `joined`, a decode step that gives each row an output is one graph of all the pieces."""
        self._ops = ops
        runs = [list(run) for _, run in groupby(ops, lambda op: op.rows)] if captured else []
        self._pieces = [_Piece(session, run, limits) for run in runs]
        self._joined = _Ladder(session, ops, decode_shapes(limits) if joined and len(runs) > 1 else ())

    def launch(self, step: Shape, outputs: Shape) -> None:
        decodes = not step.prefill_spans and 0 < step.rows == outputs.rows
        if decodes and (graph := self._joined.graph_for(step.rows)):
            graph()
        elif self._pieces:
            for piece in self._pieces:
                piece.launch(step, outputs)
        else:
            enqueue(self._ops, step, outputs)

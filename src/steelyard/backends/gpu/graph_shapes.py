"""The shapes of step that are captured as graphs. A step replays the smallest of its kind that has its rows.

They are finer than the buckets, since cuBLAS and kernels with a block for each row pay for padding. They are no finer
than that needs, since each graph takes memory on the device. A step past the largest is launched without one.
"""

from collections.abc import Sequence

from steelyard.backends.gpu.launch import Shape
from steelyard.backends.step_table import DECODE_SPAN_ROWS
from steelyard.spec.ops import AllGather
from steelyard.spec.program import Program
from steelyard.spec.state import Limits

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
_MIXED_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, *range(1024, 2048, 256), *range(2048, 4097, 512))

# With fewer sequences the host has time to launch a long prompt's kernels one by one, and their graphs are spared.
_BUSY_SEQUENCES = 32
_SHORT_PROMPT = 64

SHORT_ROWS = 4
SHORT_CONTEXT = 640


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def decode_shapes(limits: Limits) -> list[Shape]:
    """For steps in which every span decodes."""
    most = limits.outputs if limits.draft else min(limits.outputs, limits.sequences)
    return [
        Shape(rows, min(rows, limits.sequences), min(rows, DECODE_SPAN_ROWS), decode_rows=rows)
        for rows in _up_to(_DECODE_ROWS, min(most, limits.rows))
    ]


def short_shapes(limits: Limits) -> list[Shape]:
    """For the decode steps of a few rows whose contexts are all short, where attention can do with fewer launches."""
    return [shape._replace(is_short=True) for shape in decode_shapes(limits) if shape.rows <= SHORT_ROWS]


def mixed_shapes(limits: Limits, complete: bool = False) -> list[Shape]:
    """For any other step. Only a `complete` list is sure to have a shape for the longest."""
    most = limits.rows if complete or limits.sequences >= _BUSY_SEQUENCES else min(limits.rows, _SHORT_PROMPT)
    shapes = []
    for rows in _up_to((*_MIXED_ROWS, most) if complete else _MIXED_ROWS, most):
        spans = min(rows, limits.sequences)
        shapes.append(Shape(rows, spans, longest_span=rows, decode_rows=min(rows, limits.outputs), prefill_spans=spans))
    return shapes


def joins_head(program: Program) -> bool:
    """Whether a decode step and its head also have graphs together.

    That is worth their memory where the head is gathered from several ranks, since NCCL makes a graph wait for the
    one before it through events.
    """
    return any(isinstance(op, AllGather) for op in program.trace.ops)


def head_shapes(limits: Limits) -> list[Shape]:
    """For the ops that follow a step's outputs."""
    return [Shape(rows) for rows in _up_to(_DECODE_ROWS, limits.outputs)]

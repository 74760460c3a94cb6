"""The CPU's layers in a large step: the device runs them, and reads what each op needs from host memory just before.

Their ops are one more pass of the device's program. There an op's matrices, and its KV cache or recurrent state, are
in a *window* that the next op uses again. The CPU keeps the only lasting copy, so what a step adds is written back.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from steelyard.backends.kernel import Scratch
from steelyard.spec import ops
from steelyard.spec.formats import CACHE_INT8, Packing
from steelyard.spec.program import Program
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Weight

STREAMED = "streamed layers"  # the pass
CPU_ROWS = 32  # with more in a step, the link moves a matrix sooner than a CPU multiplies by it

# Scratch.
WINDOW = "streamed layers' window"
IN_USE = "streamed layers' pages and slots"
FENCE = "streamed layers' fence"

_ALIGNMENT = 256
# At other sizes, the CPU lays the last channels of a head out in ways that `cuda/kept.py` does not follow.
_CHANNELS_STEP = 32
_STRIPS_STEP = 64
_KEEPERS = (ops.RopeAndCache, ops.CacheStore, ops.PagedAttention, ops.CausalConv1d)
_RECURRENCES = (ops.GatedDeltaRule, ops.SelectiveScan)

Kept = PagedCache | FixedState


def kept_by(op: ops.Op) -> list[Kept]:
    return [*op.find(PagedCache), *op.find(FixedState)]


def can_stream(on_cpu: Program) -> bool:
    """Whether a program has large steps, and the device can read all that the CPU holds for it."""
    trace = on_cpu.trace
    return on_cpu.limits.rows > CPU_ROWS and not trace.updates and all(_can_stream(on_cpu, op) for op in trace.ops)


def _can_stream(program: Program, op: ops.Op) -> bool:
    formats = [program.formats[matrix] for matrix in op.matrices]
    if isinstance(op, ops.FusedMoe | ops.Embed | ops.LookUpRows):
        return False
    if any(isinstance(format, Packing) and format.act_order for format in formats):
        return False
    if isinstance(op, _RECURRENCES):
        return op.out.width // op.state.axes[0].size % _STRIPS_STEP == 0  # the channels of a head
    if not isinstance(op, _KEEPERS):
        return not kept_by(op)
    (kept,) = kept_by(op)
    if isinstance(kept, FixedState):
        return kept.sequence_bytes % _CHANNELS_STEP == 0
    is_plain = kept.plane_sizes == (kept.head_size,) * 2 and kept.ratio == 1
    return is_plain and kept.head_size % _CHANNELS_STEP == 0 and program.cache_format != CACHE_INT8


def streamed_ops(program: Program) -> tuple[ops.Op, ...]:
    last = program.trace.passes[-1]
    return last.ops if last.name == STREAMED else ()


class Place(NamedTuple):
    offset: int  # in the window
    nbytes: int


@lru_cache(8)
def places(program: Program) -> dict[Weight | Kept, Place]:
    """Where each streamed weight, cache and state is. Vectors come first, and have their places for a whole step."""
    streamed = streamed_ops(program)
    if not streamed:
        return {}
    resident = {weight for op in program.trace.ops[: -len(streamed)] for weight in op.find(Weight)}
    found: dict[Weight | Kept, Place] = {}

    def place(key: Weight | Kept, offset: int, nbytes: int) -> int:
        found[key] = Place(offset, nbytes)
        return offset + -(-nbytes // _ALIGNMENT) * _ALIGNMENT

    start = 0
    for op in streamed:
        for weight in op.find(Weight):
            if weight not in op.matrices and weight not in resident and weight not in found:
                start = place(weight, start, program.weight_bytes(weight))
    for op in streamed:
        offset = start
        for cache in op.find(PagedCache):
            offset = place(cache, offset, cache.nbytes(program.cache_format, program.limits))
        for state in op.find(FixedState):
            offset = place(state, offset, state.nbytes(program.limits))
        for matrix in op.matrices:
            offset = place(matrix, offset, program.weight_bytes(matrix))
    return found


def most_in_use(program: Program) -> int:
    """The room in each list of the pages or slots that a step reads or writes."""
    return max(program.limits.pages, program.limits.state_slots)


def scratch(program: Program) -> Iterator[Scratch]:
    if found := places(program):
        yield Scratch(WINDOW, max(place.offset + place.nbytes for place in found.values()))
        yield Scratch(IN_USE, 4 * 6 * most_in_use(program))  # to read and to write: pages, window pages and slots
        yield Scratch(FENCE, 4)

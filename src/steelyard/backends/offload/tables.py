"""Tables that are only read by rows, in host memory or on disk: a `Handover` takes the place of each look-up."""

from dataclasses import replace
from functools import lru_cache

from steelyard.spec.formats import Extent, Format, Packing
from steelyard.spec.formats.packed import OUTPUTS
from steelyard.spec.ops import Handover, Op
from steelyard.spec.program import Offload, Program, Space, Trace
from steelyard.spec.weights import Weight


def cut(program: Program) -> tuple[Program, Program | None]:
    """The program without its tables, and their look-ups alone, if it has any that are to leave the device."""
    if program.offload.tables is Space.DEVICE:
        return program, None
    tables = frozenset(table for table in program.trace.tables if _is_stored_by_rows(program.formats[table]))
    offload = replace(program.offload, tables=Space.DEVICE)
    if not tables:
        return replace(program, offload=offload), None
    rest, look_ups = _cut_trace(program.trace, tables)
    return (
        replace(program, trace=rest, offload=offload),
        replace(program, trace=look_ups, offload=Offload(tables=program.offload.tables)),
    )


def _is_stored_by_rows(format: Format) -> bool:
    """Whether a row is one run of bytes in each of a format's tensors."""
    if isinstance(format, Packing):
        return all(part.extents[:1] == (Extent(OUTPUTS),) for part in format.parts)
    return not format.rotation


@lru_cache(8)  # a search weighs one cut at many contexts
def _cut_trace(trace: Trace, tables: frozenset[Weight]) -> tuple[Trace, Trace]:
    look_ups: list[Op] = []

    def replaced(op: Op) -> Op:
        if tables.isdisjoint(op.find(Weight)):
            return op
        look_ups.append(op)
        *ids, out = op.buffers
        return Handover(tuple(ids), (out,), look_up=len(look_ups) - 1)

    passes = tuple(replace(each, ops=tuple(map(replaced, each.ops))) for each in trace.passes)
    return Trace(passes), Trace.of(look_ups)

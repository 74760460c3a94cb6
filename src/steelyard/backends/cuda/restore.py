"""Matrices that the CPU holds, from its layout to the GPU's. One kernel undoes the first and makes the second."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

from steelyard.backends.abi import I32, Length, Struct
from steelyard.backends.cpu.stored_bits import StoredBits, in_one_field, stored_bits
from steelyard.backends.cpu.structs import PANEL, PLANES
from steelyard.backends.cuda import formats
from steelyard.backends.cuda.common.structs import BytePtr, ConstBytePtr, ConstIntPtr
from steelyard.backends.cuda.launch import Launch, Params, ceil_div, instantiated
from steelyard.backends.matrices import BAND, Stack
from steelyard.backends.offload.experts import Section, sections
from steelyard.spec.formats import Format, Packing, PartRole
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

MOST_ENDS = 128  # of one launch, whose parameters hold them

CONSTANTS = {"PANEL": PANEL, "PLANES": PLANES}

_THREADS = 4 * PANEL  # a quad for each row
_SPAN = 256  # of a block: columns of codes, or bytes of a table
_FLOAT_COLUMNS = 8  # which divide every width
_UNCHANGED_ROW_BYTES = 64
_BANDS_AS_ROWS = {4: "PACKED_INT4", 8: "PACKED_INT8"}  # the CPU lays a band's codes out as those of these codings


class Ends(Struct):
    source: ConstBytePtr
    target: BytePtr
    expert: ConstIntPtr  # if not null, it is -1 where there is nothing to restore


class AllEnds(Struct):
    at: Annotated[tuple[Ends, ...], Length(MOST_ENDS)]


class RestoreParams(Params):
    function = "restore"
    rows: I32
    units: I32
    panel: I32
    ends: AllEnds


class _Kind(NamedTuple):
    """What the sections of one launch have in common."""

    template: tuple[str, str, int, int]  # see restore.cuh
    rows: int
    units: int  # of a row
    panel: int  # rows that the CPU interleaves


class Restorer:
    """The launches that restore any section of a program's routed weights, or of others stacked like them."""

    def __init__(self, library: ctypes.CDLL, program: Program, weights: Sequence[Weight] = ()) -> None:
        self._kinds = {
            section: _kind_of(library, section, program.formats[weight])
            for weight in weights or program.trace.routed
            for section in sections(program, weight)
        }

    def one_of_each(self) -> list[Launch]:
        return [_launch(kind, []) for kind in dict.fromkeys(self._kinds.values())]

    def launches(self, ends: Iterable[tuple[Section, Ends]]) -> Iterator[Launch]:
        by_kind: dict[_Kind, list[Ends]] = defaultdict(list)
        for section, each in ends:
            by_kind[self._kinds[section]].append(each)
        for kind, of_kind in by_kind.items():
            for first in range(0, len(of_kind), MOST_ENDS):
                yield _launch(kind, of_kind[first : first + MOST_ENDS])


def _launch(kind: _Kind, ends: Sequence[Ends]) -> Launch:
    params = RestoreParams(rows=kind.rows, units=kind.units, panel=kind.panel, ends=AllEnds(at=tuple(ends)))
    grid = (ceil_div(kind.rows, PANEL), ceil_div(kind.units, kind.template[-1]), len(ends))
    return Launch(params, template=kind.template, grid=lambda _: grid, threads=_THREADS)


class HeldAs(NamedTuple):
    """How the CPU holds a matrix, or one of its tables: as `rows` of `units`, in panels."""

    bits: StoredBits
    rows: int
    units: int
    panel: int = PANEL
    columns: int = 0  # of a unit of codes


def held_as(library: ctypes.CDLL, section: Section, format: Format) -> HeldAs:
    if len(section.weight.axes) > 2:  # it is no bias
        stack = Stack.of(section.weight, format)
        if section.role in (None, PartRole.CODES):
            return _codes(library, stack, format)
        if section.role in (PartRole.SCALES, PartRole.OFFSETS) and (table := _turned_table(stack, section.nbytes)):
            return table
    row_bytes = math.gcd(section.nbytes, _UNCHANGED_ROW_BYTES)
    unit_bytes = math.gcd(row_bytes, section.before, 4)
    return HeldAs(in_one_field(unit_bytes), section.nbytes // row_bytes, row_bytes // unit_bytes, panel=1)


def _codes(library: ctypes.CDLL, stack: Stack, format: Format) -> HeldAs:
    coding = stack.coding
    columns = format.block if format.quantized else _FLOAT_COLUMNS
    if isinstance(format, Packing):
        columns = max(BAND, format.codes.format.block)
        coding = _BANDS_AS_ROWS[format.bits or 0] if stack.banded else coding
    units = stack.width // columns
    bits = stored_bits(library, coding, columns, stack.matrix_bytes // stack.rows // units)
    return HeldAs(bits, stack.rows, units, columns=columns)


def _turned_table(stack: Stack, nbytes: int) -> HeldAs | None:
    """Scales or offsets that the CPU holds by columns, and the GPU by rows."""
    tables = stack.tables
    assert tables
    if tables.down:
        return HeldAs(in_one_field(nbytes // (tables.down * tables.across)), tables.down, tables.across, tables.down)
    if stack.banded or stack.coding == "FP8" or tables.row_shift:
        return None
    return HeldAs(in_one_field(nbytes // (stack.rows * tables.across)), stack.rows, tables.across)


def _kind_of(library: ctypes.CDLL, section: Section, format: Format) -> _Kind:
    held = held_as(library, section, format)
    repacked = held.columns and formats.is_repacked(format)
    decoder = formats.decoder_type(section.weight, format) if repacked else "void"
    template = (_in_cpp(held.bits), decoder, held.columns, _SPAN // (held.columns or held.bits.nbytes))
    return _Kind(template, held.rows, held.units, held.panel)


def _in_cpp(bits: StoredBits) -> str:
    words = []
    for terms in bits.words:
        each = (
            instantiated("Term", (*term.field, f"{term.flipped}u", term.rotation, f"{term.mask}u")) for term in terms
        )
        words.append(f"Word<{', '.join(each)}>")
    return instantiated("StoredBits", (bits.nbytes, bits.plane_bytes, *words))

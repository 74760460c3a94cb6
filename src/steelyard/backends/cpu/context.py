"""The `ctx` of a CPU lowering: it turns a program's buffers, weights and caches into structs that hold addresses."""

import ctypes
import math
from functools import cache

from steelyard.backends import matrices
from steelyard.backends.cpu import structs
from steelyard.backends.cpu.structs import Element
from steelyard.backends.layout import Key, Layout
from steelyard.spec.formats import CACHE_INT8, E8M0, F32, FP8
from steelyard.spec.formats.rotated import SIGNS
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import RmsNorm, Weight

_BYTE_SCALES = {"U8": Element.E8M0, E8M0.name: Element.E8M0, FP8.name: Element.E4M3}
_BYTE_CACHES = {CACHE_INT8: Element.I8, FP8: Element.E4M3}


class LoweringContext:
    """The addresses of one program in the arena at `base`, and the formats of one native library."""

    def __init__(self, library: ctypes.CDLL, program: Program, layout: Layout, base: int) -> None:
        self.program = program
        self.stacks = matrices.stacks(program)
        self._library = library
        self._layout = layout
        self._base = base

    def address(self, key: Key) -> int:
        """The address of a region. A scratch region goes by its name."""
        return self._base + self._layout.regions[key].offset

    def buffer(self, buffer: Buffer | None) -> structs.Buffer:
        if buffer is None:
            return structs.Buffer()
        return structs.Buffer(values=self.address(buffer), width=buffer.width, output_rows=buffer.rows is Rows.OUTPUT)

    def buffers(self, buffers: tuple[Buffer, ...]) -> tuple[structs.Buffer, ...]:
        return tuple(map(self.buffer, buffers))

    def weight(self, weight: Weight | None) -> structs.Weight:
        if weight is None:
            return structs.Weight()
        if weight in self.stacks:
            return self._matrix(weight, self.stacks[weight])
        format = self.program.formats[weight]
        width = weight.shape[-1]
        return structs.Weight(
            bytes=self.address(weight),
            format=self._format(format.name),
            rows=weight.elements // width,
            width=width,
            row_bytes=format.nbytes(width),
        )

    def norm(self, norm: RmsNorm | None) -> structs.RmsNorm:
        if norm is None:
            return structs.RmsNorm()
        return structs.RmsNorm(scale=self.weight(norm.scale), eps=norm.eps, offset=norm.offset)

    def cache(self, cache: PagedCache) -> structs.Cache:
        format = cache.held_in(self.program.cache_format)
        limits = self.program.limits
        return structs.Cache(
            data=self.address(cache),
            element=_BYTE_CACHES.get(format) or Element[format.name],
            heads=cache.heads.parts,
            head_size=cache.head_size,
            value_size=cache.value_size,
            planes=cache.planes,
            ratio=cache.ratio,
            page_entries=cache.page_entries,
            window=cache.window or limits.context,
            rolls=cache.rolls(limits),
        )

    def _matrix(self, weight: Weight, stack: matrices.Stack) -> structs.Weight:
        matrix = structs.Weight(
            bytes=self.address(weight),
            format=self._format(stack.coding),
            rows=stack.rows,
            width=stack.width,
            row_bytes=stack.matrix_bytes // stack.rows,
            transposed=stack.transposed,
        )
        if rotation := self.program.formats[weight].rotation:
            matrix.rotation = rotation
            matrix.signs = ctypes.addressof(_signs(rotation))
        if stack.tables:
            matrix.tables = _tables(stack.tables, self.address(weight))
        return matrix

    def _format(self, name: str) -> int:
        address: int | None = self._library.find_format(name.encode())
        assert address, f"{name} was admitted without a kernel"
        return address


def _tables(tables: matrices.Tables, base: int) -> structs.Tables:
    def located(table: matrices.Table | None) -> structs.Table:
        return structs.Table(bytes=base + table.offset, stride=table.stride) if table else structs.Table()

    return structs.Tables(
        scales=located(tables.scales),
        zeros=located(tables.zeros),
        offsets=located(tables.offsets),
        groups=located(tables.groups),
        whole=located(tables.whole),
        whole_divides=tables.whole_divides,
        element=_BYTE_SCALES.get(tables.scale_format.name) or Element[tables.scale_format.name],
        offset_element=Element[(tables.offset_format or F32).name],
        row_shift=tables.row_shift,
        column_shift=tables.column_shift,
        across=tables.across,
        down=tables.down,
        zero_offset=tables.zero_offset,
    )


@cache  # kernels keep its address
def _signs(rotation: int) -> "ctypes.Array[ctypes.c_float]":
    """The sign of each column of a Hadamard rotation, over the root of its width."""
    size = 1 / math.sqrt(rotation)
    signs = [-size if SIGNS >> column & 1 else size for column in range(rotation)]
    return (ctypes.c_float * rotation)(*signs)

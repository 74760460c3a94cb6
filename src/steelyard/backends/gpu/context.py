"""What a lowering is given on any GPU: the program, where its regions are, and its parts as kernels' structs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise

from steelyard.backends import matrices
from steelyard.backends.gpu import structs
from steelyard.backends.layout import STEP, Key, Layout
from steelyard.backends.step_table import WORD, StepHeader, StepTable
from steelyard.spec.formats import BF16, F16, F32
from steelyard.spec.ops import Buffer, Op, Rows
from steelyard.spec.program import Program
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Linear, RmsNorm, Weight

_FLOAT_TYPES = {F32: structs.FloatType.TYPE_FP32, F16: structs.FloatType.TYPE_FP16, BF16: structs.FloatType.TYPE_BF16}


class GpuContext(ABC):
    def __init__(self, program: Program, layout: Layout, stacks: Mapping[Weight, matrices.Stack]) -> None:
        self.program = program
        self.layout = layout
        self.stacks = stacks

        sections = StepTable(program)
        table = self.address(STEP)
        self.step = structs.StepView(
            words=table,
            spans=table + WORD * sections.spans,
            outputs=table + WORD * sections.outputs,
            rows=table + WORD * sections.rows,
        )

    @abstractmethod
    def address(self, key: Key) -> int:
        """The address of a weight, cache, state, buffer or scratch region. Kernels can reach those on the host too."""

    def are_apart(self, buffers: Sequence[Buffer]) -> bool:
        """Whether no two of the buffers share a byte, as those may whose lifetimes are disjoint."""
        regions = sorted((self.layout.regions[buffer] for buffer in buffers), key=lambda region: region.offset)
        return all(first.slice.stop <= second.offset for first, second in pairwise(regions))

    def ends_in(self, buffer: Buffer, ops: Sequence[Op]) -> bool:
        """Whether one of some ops is the last to read a buffer, so that a fusion of them need not write it."""
        trace = self.program.trace
        is_output = any(buffer in each.outputs.values() for each in trace.passes)
        return not is_output and trace.ops[trace.lifetimes[buffer][-1]] in ops

    def live_rows(self, buffer: Buffer) -> int:
        """The address of the word in the step table that counts a buffer's live rows."""
        field = "outputs" if buffer.rows is Rows.OUTPUT else "rows"
        return self.address(STEP) + getattr(StepHeader, field).offset

    def vector(self, weight: Weight | None) -> structs.Vector:
        if weight is None:
            return structs.Vector()
        return structs.Vector(data=self.address(weight), type=_FLOAT_TYPES[self.program.formats[weight]])

    def matrix(self, weight: Weight) -> structs.Matrix:
        stack = self.stacks[weight]
        matrix = structs.Matrix(
            data=self.address(weight), rows=stack.rows, width=stack.width, stride=stack.matrix_bytes
        )
        if tables := stack.tables:
            matrix.scales = self._table(weight, tables.scales)
            matrix.zeros = self._table(weight, tables.zeros)
            matrix.offsets = self._table(weight, tables.offsets)
            matrix.whole = self._table(weight, tables.whole)
            matrix.groups = self._table(weight, tables.groups)
            matrix.row_shift = tables.row_shift
            matrix.column_shift = tables.column_shift
            matrix.across = tables.across
            matrix.zero_offset = tables.zero_offset
        return matrix

    def _table(self, weight: Weight, table: matrices.Table | None) -> structs.Table:
        if table is None:
            return structs.Table()
        return structs.Table(data=self.address(weight) + table.offset, stride=table.stride)

    def linear(self, linear: Linear) -> structs.Linear:
        return structs.Linear(w=self.matrix(linear.matrix), bias=self.vector(self.program.shard.bias(linear)))

    def norm(self, norm: RmsNorm | None) -> structs.Norm:
        if norm is None:
            return structs.Norm()
        return structs.Norm(scale=self.vector(norm.scale), eps=norm.eps, offset=norm.offset)

    def kv_cache(self, cache: PagedCache) -> structs.KvCacheView:
        limits = self.program.limits
        return structs.KvCacheView(
            data=self.address(cache),
            heads=cache.heads.parts,
            window=cache.window or limits.context,
            rolls=cache.rolls(limits),
        )

    def pieces(self, buffers: Sequence[Buffer], turns: int = 1) -> structs.Pieces:
        """With several `turns`, each width is that of one turn."""
        widths = tuple(buffer.width // turns for buffer in buffers)
        return structs.Pieces(data=tuple(map(self.address, buffers)), widths=widths)

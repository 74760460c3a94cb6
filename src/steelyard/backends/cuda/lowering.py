"""From ops to calls. The argument lists here mirror the kernels' signatures."""

import math
from collections.abc import Iterator
from functools import singledispatchmethod

from steelyard.backends.cuda import table
from steelyard.backends.cuda.calls import Call, Gemm, Launch, Shape, integer, pointer, real, record
from steelyard.backends.cuda.compiler import Kernel
from steelyard.backends.layout import RESULTS, STEP, Key, Layout
from steelyard.backends.step import StepTable
from steelyard.spec import ops
from steelyard.spec.formats import F32, Format
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Program
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Linear, RmsNorm, Weight

# An op is lowered once for each bucket that its rows may fall in. MANY stands for more than the last.
BUCKETS = (1, 2, 4, 8, 16, 32, table.FEW_ROWS)
MANY = table.FEW_ROWS + 1

_PAIR_TYPES = {"F16": "Half", "BF16": "Brain"}
_VECTOR_TYPES = {"F32": 0, "F16": 1, "BF16": 2}
_WARPS = 8  # of a block that gives each warp its own piece of work


def bucket_of(rows: int) -> int:
    return next((bucket for bucket in BUCKETS if rows <= bucket), MANY)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _each_row(shape: Shape) -> tuple[int]:
    return (shape.rows,)


def product_warps(blocks: int, processors: int, tiles: int) -> int:
    """With few blocks each takes a whole SM's registers; with many, small ones overlap each other's phases."""
    most = 16 if tiles <= 2 else 8
    return most if blocks <= processors else 8 if blocks <= 2 * processors else 4


class Lowering:
    def __init__(self, program: Program, layout: Layout, base: int, processors: int) -> None:
        self._program, self._layout, self._base, self._processors = program, layout, base, processors
        self._operand = table.operand_format(program)
        self._operand_type = _PAIR_TYPES[self._operand.name]
        self._cache_type = _PAIR_TYPES[program.cache_format.name]
        sections = StepTable(program)
        words = (0, sections.spans, sections.outputs, sections.rows)
        self._step = record(*(pointer(self.address(STEP) + 4 * word) for word in words))

    def address(self, key: Key) -> int:
        return self._base + self._layout.regions[key].offset

    def calls(self, op: ops.Op, bucket: int) -> list[Call]:
        return list(self._lower(op, bucket))

    def repack(self, matrix: Weight, first: int, rows: int) -> Launch:
        kernel = Kernel.of("weights", "repack", self._program.formats[matrix].name)
        arguments = self._pointer(table.STAGING), self._matrix(matrix), integer(first), integer(rows)
        return self._over_blocks(kernel, matrix, rows, arguments)

    # Arguments

    def _pointer(self, key: Key) -> bytes:
        return pointer(self.address(key))

    def _vector(self, weight: Weight | None) -> bytes:
        if weight is None:
            return record(pointer(0), integer(0))
        return record(self._pointer(weight), integer(_VECTOR_TYPES[self._program.formats[weight].name]))

    def _matrix(self, weight: Weight) -> bytes:
        return record(self._pointer(weight), *map(integer, weight.shape))

    def _linear(self, linear: Linear) -> bytes:
        return record(self._matrix(linear.matrix), self._vector(linear.bias))

    def _norm(self, norm: RmsNorm | None) -> bytes:
        return record(self._vector(norm.scale if norm else None), real(norm.eps if norm else 0))

    def _cache(self, cache: PagedCache) -> bytes:
        return record(self._pointer(cache), integer(cache.heads.parts))

    # Products

    def _over_blocks(self, kernel: Kernel, matrix: Weight, rows: int, arguments: tuple[bytes, ...]) -> Launch:
        warps = _ceil(rows, table.ROW_GROUP) * _ceil(matrix.shape[1], max(32, self._program.formats[matrix].block))
        return Launch(kernel, lambda _: (_ceil(warps, _WARPS),), 32 * _WARPS, arguments)

    def _few(self, name: str, op: ops.Op, x: Buffer, bucket: int, blocks: int, *arguments: bytes) -> Launch:
        tiles = min(_ceil(bucket, 8), 4)
        token_blocks, warps = _ceil(bucket, 8 * tiles), product_warps(blocks, self._processors, tiles)
        formats = (self._program.formats[matrix].name for matrix in op.matrices)
        kernel = Kernel.of("products", name, self._operand_type, tiles, warps, *formats)
        live_rows = pointer(self.address(STEP) + 4 * (x.rows is Rows.OUTPUT))
        arguments = self._pointer(x), live_rows, integer(token_blocks), *arguments
        return Launch(kernel, lambda _: (blocks * token_blocks,), 32 * warps, arguments, overlaps=True)

    def _many(self, x: Buffer, matrix: Weight, out: Key, result: Format, accumulate: bool = False) -> Iterator[Call]:
        """cuBLAS reads a matrix of the operand type in place, and any other through a slice in the workspace."""
        format, (outputs, width) = self._program.formats[matrix], matrix.shape
        in_place = format == self._operand
        at_once = outputs if in_place else table.expanded_rows(matrix)
        for first in range(0, outputs, at_once):
            rows = min(at_once, outputs - first)
            if not in_place:
                arguments = self._matrix(matrix), integer(first), integer(rows), self._pointer(table.EXPANDED)
                kernel = Kernel.of("weights", "expand", format.name, self._operand_type)
                yield self._over_blocks(kernel, matrix, rows, arguments)
            yield Gemm(
                x=self.address(x),
                weights=self.address(matrix if in_place else table.EXPANDED),
                out=self.address(out) + result.nbytes(first),
                outputs=rows,
                width=width,
                pitch=outputs,
                capacity=self._program.capacity(x.rows),
                operand=self._operand,
                result=result,
                accumulate=accumulate,
            )

    def _many_with_bias(self, x: Buffer, linear: Linear, out: Buffer, accumulate: bool = False) -> Iterator[Call]:
        yield from self._many(x, linear.matrix, out, F32, accumulate)
        if linear.bias:
            arguments = self._pointer(out), self._vector(linear.bias), integer(out.width)
            yield Launch(Kernel.of("rowwise", "add_bias"), _each_row, 256, arguments)

    # Ops

    @singledispatchmethod
    def _lower(self, op: ops.Op, bucket: int) -> Iterator[Call]:
        raise NotImplementedError(type(op).__name__)

    @_lower.register
    def _embed(self, op: ops.Embed, bucket: int) -> Iterator[Call]:
        kernel = Kernel.of("weights", "embed", self._program.formats[op.table].name)
        arguments = self._step, self._pointer(RESULTS), self._matrix(op.table), self._pointer(op.out)
        yield Launch(kernel, _each_row, 256, arguments, overlaps=True)

    @_lower.register
    def _normalise(self, op: ops.Normalise, bucket: int) -> Iterator[Call]:
        kernel = Kernel.of("rowwise", "normalise", self._operand_type, int(op.out.rows is Rows.OUTPUT))
        arguments = self._step, self._pointer(op.x), self._norm(op.norm), integer(op.x.width), self._pointer(op.out)
        yield Launch(kernel, _each_row, min(512, 32 * _ceil(op.x.width, 8 * 32)), arguments, overlaps=True)

    @_lower.register
    def _project(self, op: ops.Project, bucket: int) -> Iterator[Call]:
        pairs = list(zip(op.linears, op.outs, strict=True))
        if bucket == MANY:
            for linear, out in pairs:
                yield from self._many_with_bias(op.x, linear, out)
            return
        projections = [record(self._linear(linear), self._pointer(out)) for linear, out in pairs]
        projections += [bytes(len(projections[0]))] * (3 - len(pairs))
        yield self._few("project", op, op.x, bucket, sum(_ceil(out.width, 32) for out in op.outs), *projections)

    @_lower.register
    def _gate(self, op: ops.Gate, bucket: int) -> Iterator[Call]:
        out, width = self._pointer(op.out), op.out.width
        if bucket != MANY:
            yield self._few("gate", op, op.x, bucket, _ceil(width, 16), self._linear(op.gate), self._linear(op.up), out)
            return
        yield from self._many(op.x, op.gate.matrix, op.out, self._operand)
        yield from self._many(op.x, op.up.matrix, table.UP, self._operand)
        arguments = out, self._pointer(table.UP), self._vector(op.gate.bias), self._vector(op.up.bias), integer(width)
        yield Launch(Kernel.of("rowwise", "apply_gate", self._operand_type), _each_row, 256, arguments)

    @_lower.register
    def _accumulate(self, op: ops.Accumulate, bucket: int) -> Iterator[Call]:
        if bucket == MANY:
            yield from self._many_with_bias(op.x, op.linear, op.residual, accumulate=True)
            return
        arguments = self._linear(op.linear), self._pointer(op.residual)
        yield self._few("accumulate", op, op.x, bucket, _ceil(op.residual.width, 32), *arguments)

    @_lower.register
    def _rotate_and_store(self, op: ops.RotateAndStore, bucket: int) -> Iterator[Call]:
        rope, heads = op.rope, op.q.axis.parts
        arguments = (
            self._step,
            *map(self._pointer, (op.q, op.k, op.v)),
            integer(heads),
            self._norm(op.q_norm),
            self._norm(op.k_norm),
            record(self._pointer(rope), self._vector(rope.divisors), real(rope.magnitude), integer(rope.interleaved)),
            self._cache(op.cache),
            self._pointer(table.ARRIVALS),
        )
        kernel = Kernel.of("rowwise", "rotate_and_store", self._cache_type, op.cache.heads.width)
        blocks = _ceil(heads + 2 * op.cache.heads.parts, _WARPS)
        yield Launch(kernel, lambda shape: (shape.rows, blocks), 32 * _WARPS, arguments, overlaps=True)

    @_lower.register
    def _attend(self, op: ops.Attend, bucket: int) -> Iterator[Call]:
        heads, cache_heads, size = op.q.axis.parts, op.cache.heads.parts, op.cache.heads.width
        types = self._operand_type, self._cache_type, size
        log2_scale = real(op.scale * math.log2(math.e))
        arguments = (
            self._step,
            self._pointer(op.q),
            integer(heads),
            self._cache(op.cache),
            log2_scale,
            self._pointer(op.out),
        )
        narrow = size <= 128  # wider heads take twice the registers and shared memory
        if bucket == MANY:
            tiles = 2 if narrow else 1
            yield Launch(
                Kernel.of("attend_tiles", "attend_tiles", *types, tiles),
                lambda shape: (cache_heads, _ceil(shape.longest_span * heads // cache_heads, 64 * tiles), shape.spans),
                128,
                arguments,
                shared_bytes=self._program.cache_format.nbytes(64 * (tiles + 2) * (16 * _ceil(size, 16) + 8)),
            )
        else:
            warps = 8 if narrow else 4
            splits, groups = table.attention_splits(op, bucket), table.attention_groups(op)
            yield Launch(
                Kernel.of("attend_rows", "attend_rows", *types, warps),
                lambda shape: (splits, groups, shape.rows),
                32 * warps,
                (*arguments, self._pointer(table.PARTIALS), self._pointer(table.ARRIVALS)),
                overlaps=True,
            )

    @_lower.register
    def _sample(self, op: ops.Sample, bucket: int) -> Iterator[Call]:
        arguments = self._step, self._pointer(op.logits), integer(op.logits.width), self._pointer(RESULTS)
        yield Launch(Kernel.of("sample", "sample"), _each_row, 1024, arguments, overlaps=True)

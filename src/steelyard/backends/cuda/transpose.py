"""Matrices that are stored by columns, as some families' experts are. Loading turns them, so no other kernel knows."""

from collections.abc import Iterator

from steelyard.backends.abi import I32
from steelyard.backends.cuda.common.structs import BytePtr, ConstBytePtr
from steelyard.backends.cuda.launch import Launch, Params, ceil_div
from steelyard.backends.cuda.weights import PIECE_BYTES, STAGING
from steelyard.backends.kernel import Scratch
from steelyard.backends.matrices import Piece, Stack, distinct_stacks
from steelyard.spec.program import Program

_SQUARE = 32
_THREADS = 256
_ELEMENT_TYPES = {1: "u8", 2: "u16", 4: "u32"}


class TransposeParams(Params):
    function = "transpose"
    stored: ConstBytePtr
    rows: I32
    width: I32
    lines: I32
    out: BytePtr


def transposed_parts(stack: Stack) -> Iterator[tuple[int, Stack]]:
    """The parts of a weight that are stored by columns, each with its offset: the codes, and FP8's blocks' scales."""
    if stack.transposed:
        yield 0, stack
    if (tables := stack.tables) and tables.down:
        scales = tables.scales
        coding = tables.scale_format.name
        yield scales.offset, Stack(stack.count, tables.down, tables.across, coding, scales.stride, transposed=True)


def pieces_of(part: Stack) -> Iterator[Piece]:
    return part.pieces(PIECE_BYTES, _SQUARE)


def staging_scratch(program: Program) -> Iterator[Scratch]:
    for stack in distinct_stacks(program):
        for _, part in transposed_parts(stack):
            yield Scratch(STAGING, part.staging_bytes(PIECE_BYTES, _SQUARE))


def transpose(part: Stack, piece: Piece, staging: int, address: int) -> Launch:
    """The launch that moves a piece from the staging region into the part at `address`."""
    element_bytes = part.line_bytes // part.rows
    out = address + piece.matrix * part.matrix_bytes + piece.first * element_bytes
    grid = (ceil_div(part.rows, _SQUARE), ceil_div(piece.lines, _SQUARE), piece.matrices)
    return Launch(
        TransposeParams(stored=staging, rows=part.rows, width=part.width, lines=piece.lines, out=out),
        template=(_ELEMENT_TYPES[element_bytes],),
        grid=lambda _: grid,
        threads=_THREADS,
    )

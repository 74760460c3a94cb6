"""The launches that move a piece of a stored matrix from the staging region into its layout."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from steelyard.backends.abi import U32, Pointer
from steelyard.backends.gpu.structs import BytePtr
from steelyard.backends.kernel import MIB, Scratch
from steelyard.backends.matrices import Piece, Stack, distinct_stacks
from steelyard.backends.vulkan.formats import BLOCKS
from steelyard.backends.vulkan.launch import Launch, Params, ceil_div
from steelyard.spec.program import Program

PIECE_BYTES = 16 * MIB  # of one copy to the device
STAGING = "staging"

_THREADS = 128
_MOST_WORKGROUPS = 4096


class RepackFieldParams(Params):
    function = "repack_field"
    stored: BytePtr  # the field of the first block
    plane: BytePtr  # that block's place
    blocks: U32
    block_bytes: U32
    items: U32  # of one block: words of codes, or bytes of a side field
    bits: U32
    span: U32
    threads: U32


class TransposeParams(Params):
    function = "transpose_piece"
    stored: Annotated[int, Pointer("uint16_t")]
    result: Annotated[int, Pointer("uint16_t")]
    matrices: U32
    rows: U32
    width: U32
    lines: U32
    parts: U32
    threads: U32


def pieces_of(stack: Stack) -> Iterator[Piece]:
    """The pieces that stop in the staging region, which are the first `code_bytes` of a weight, or none."""
    if stack.transposed or stack.coding in BLOCKS:
        yield from stack.pieces(PIECE_BYTES, 1)


def staging_scratch(program: Program) -> Scratch:
    """Room for the largest piece."""
    largest = (stack.extent(piece)[1] for stack in distinct_stacks(program) for piece in islice(pieces_of(stack), 1))
    return Scratch(STAGING, max(largest, default=0))


def repack(stack: Stack, piece: Piece, staging: int, address: int) -> Iterator[Launch]:
    """`address` is that of the weight's region."""
    if stack.transposed:
        yield _transpose(stack, piece, staging, address)
        return
    block = BLOCKS[stack.coding]
    block_bytes = sum(field.nbytes for field in block.fields)
    first, blocks = (nbytes // block_bytes for nbytes in stack.extent(piece))
    plane = address
    for field in block.fields:
        items = field.nbytes // 4 if field.span else field.nbytes
        params = RepackFieldParams(
            stored=staging + field.offset,
            plane=plane + first * field.nbytes,
            blocks=blocks,
            block_bytes=block_bytes,
            items=items,
            bits=block.bits(field),
            span=field.span,
            threads=_threads(blocks * items),
        )
        yield _launch(params)
        plane += stack.code_bytes // block_bytes * field.nbytes


def _transpose(stack: Stack, piece: Piece, staging: int, address: int) -> Launch:
    element_bytes = stack.line_bytes // stack.rows
    params = TransposeParams(
        stored=staging,
        result=address + piece.matrix * stack.matrix_bytes + piece.first * element_bytes,
        matrices=piece.matrices,
        rows=stack.rows,
        width=stack.width,
        lines=piece.lines,
        parts=element_bytes // 2,
        threads=_threads(piece.matrices * piece.lines * stack.rows),
    )
    return _launch(params)


def _threads(items: int) -> int:
    return _THREADS * min(ceil_div(items, _THREADS), _MOST_WORKGROUPS)


def _launch(params: RepackFieldParams | TransposeParams) -> Launch:
    grid = (params.threads // _THREADS,)
    return Launch(params, grid=lambda _: grid, threads=_THREADS)

"""Weights from their files to the device, piece by piece."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.act_order import can_be_sorted, write_order
from steelyard.backends.backend import Read
from steelyard.backends.cuda.common import act_order
from steelyard.backends.cuda.common.structs import ROW_GROUP
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.formats import is_repacked
from steelyard.backends.cuda.launch import Launch, Shape
from steelyard.backends.cuda.transpose import pieces_of, transpose, transposed_parts
from steelyard.backends.cuda.weights import PIECE_BYTES, STAGING, repack
from steelyard.backends.gpu.upload import READERS, Piece, send_pieces
from steelyard.backends.matrices import Stack
from steelyard.spec.weights import Weight

_Piece = Piece[int, Launch]  # its destination is an address


def _pieces(ctx: Context) -> Iterator[_Piece]:
    """Every weight's pieces. Codes that a kernel repacks stop in the staging region; all else goes straight home."""
    for weight in ctx.layout.weights:
        stack = ctx.stacks.get(weight)
        staged_bytes = 0
        if stack and is_repacked(ctx.program.formats[weight]):
            staged_bytes = stack.code_bytes
            for piece in stack.pieces(PIECE_BYTES, ROW_GROUP):
                yield Piece(weight, *stack.extent(piece), ctx.address(STAGING), repack(ctx, weight, piece))
        for start, part in transposed_parts(stack) if stack else ():
            yield from _unchanged(ctx, weight, staged_bytes, start)
            yield from _transposed(ctx, weight, start, part)
            staged_bytes = start + part.code_bytes
        yield from _unchanged(ctx, weight, staged_bytes, ctx.program.weight_bytes(weight))


def _unchanged(ctx: Context, weight: Weight, start: int, end: int) -> Iterator[_Piece]:
    for offset in range(start, end, PIECE_BYTES):
        yield Piece(weight, offset, min(PIECE_BYTES, end - offset), ctx.address(weight) + offset)


def _transposed(ctx: Context, weight: Weight, start: int, part: Stack) -> Iterator[_Piece]:
    staging = ctx.address(STAGING)
    for piece in pieces_of(part):
        offset, nbytes = part.extent(piece)
        launch = transpose(part, piece, staging, ctx.address(weight) + start)
        yield Piece(weight, start + offset, nbytes, staging, launch)


def upload_weights(session: Session, ctx: Context, reader: Callable[[Weight], Read]) -> None:
    """Read pieces into pinned slots on several threads, and copy each to the device in turn."""
    pieces = list(_pieces(ctx))
    session.load(piece.repack.kernel for piece in pieces if piece.repack)
    size = max(piece.nbytes for piece in pieces)
    with session.pinned(READERS * size) as pinned:
        slots = pinned.reshape(READERS, size)

        def send(piece: _Piece, slot: int) -> None:
            session.upload(piece.destination, slots[slot].ctypes.data, piece.nbytes)
            if piece.repack:
                session.bind(piece.repack)(Shape(0))
            session.wait()

        send_pieces(pieces, reader, slots, send)


def sort_matrices(session: Session, ctx: Context) -> None:
    """Sort the columns of those matrices in activation order that allow it, and replace each index with its order."""
    for matrices in act_order.sortable_products(ctx):
        indices = [_download_index(session, ctx, matrix) for matrix in matrices]
        if not can_be_sorted([ctx.stacks[matrix] for matrix in matrices], indices):
            continue
        order = indices[0]
        write_order(order)
        for matrix in matrices:
            ctx.sorted_matrices.add(matrix)
            session.upload(ctx.matrix(matrix).groups.data, order.ctypes.data, order.nbytes)
            launch = act_order.sort_columns(ctx, matrix)
            session.load([launch.kernel])
            session.bind(launch)(Shape(0))
        session.wait()


def _download_index(session: Session, ctx: Context, matrix: Weight) -> NDArray[np.uint32]:
    index = np.empty((ctx.stacks[matrix].count, matrix.width), np.uint32)
    session.download(index.ctypes.data, ctx.matrix(matrix).groups.data, index.nbytes)
    session.wait()
    return index

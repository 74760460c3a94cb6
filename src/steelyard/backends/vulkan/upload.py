"""Weights from their files to the device, piece by piece."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from steelyard.backends.backend import Read
from steelyard.backends.gpu.upload import READERS, Piece, send_pieces
from steelyard.backends.kernel import MIB
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.device import Place
from steelyard.backends.vulkan.launch import Launch, Shape
from steelyard.backends.vulkan.memory import Memory
from steelyard.backends.vulkan.session import Session
from steelyard.spec.weights import Weight

PIECE_BYTES = 16 * MIB  # of one copy to the device

_Piece = Piece[Place, Launch]


def _pieces(ctx: Context, memory: Memory) -> Iterator[_Piece]:
    for weight in ctx.layout.weights:
        end = ctx.program.weight_bytes(weight)
        for offset in range(0, end, PIECE_BYTES):
            yield Piece(weight, offset, min(PIECE_BYTES, end - offset), memory.place(weight, offset))


def upload_weights(session: Session, ctx: Context, memory: Memory, reader: Callable[[Weight], Read]) -> None:
    pieces = list(_pieces(ctx, memory))
    session.load(piece.repack for piece in pieces if piece.repack)
    size = max(piece.nbytes for piece in pieces)
    with ExitStack() as cleanup:
        slots = session.device.allocate(READERS * size, on_host=True, cleanup=cleanup)

        def record(piece: _Piece, slot: int) -> None:
            session.copy(piece.destination, slots.at(slot * size), piece.nbytes)
            if piece.repack:
                session.bind(piece.repack)(Shape(0))

        def send(piece: _Piece, slot: int) -> None:
            session.run(partial(record, piece, slot))

        send_pieces(pieces, reader, slots.array.reshape(READERS, size), send)

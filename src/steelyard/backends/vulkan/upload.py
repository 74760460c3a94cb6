"""Weights from their files to the device, piece by piece."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from steelyard.backends.backend import Read
from steelyard.backends.gpu.upload import READERS, Piece, send_pieces
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.device import Place
from steelyard.backends.vulkan.formats.repack import PIECE_BYTES, STAGING, pieces_of, repack
from steelyard.backends.vulkan.launch import Launch, Shape
from steelyard.backends.vulkan.memory import Memory
from steelyard.backends.vulkan.session import Session
from steelyard.spec.weights import Weight

_Piece = Piece[Place, list[Launch]]


def _pieces(ctx: Context, memory: Memory) -> Iterator[_Piece]:
    """Every weight's pieces. Those that kernels repack stop in the staging region; all else goes straight home."""
    for weight in ctx.layout.weights:
        staged_bytes = 0
        if stack := ctx.stacks.get(weight):
            for piece in pieces_of(stack):
                launches = list(repack(stack, piece, ctx.address(STAGING), ctx.address(weight)))
                yield Piece(weight, *stack.extent(piece), memory.place(STAGING), launches)
                staged_bytes = stack.code_bytes
        end = ctx.program.weight_bytes(weight)
        for offset in range(staged_bytes, end, PIECE_BYTES):
            yield Piece(weight, offset, min(PIECE_BYTES, end - offset), memory.place(weight, offset))


def upload_weights(session: Session, ctx: Context, memory: Memory, reader: Callable[[Weight], Read]) -> None:
    pieces = list(_pieces(ctx, memory))
    session.load(launch for piece in pieces for launch in piece.repack or ())
    size = max(piece.nbytes for piece in pieces)
    with ExitStack() as cleanup:
        slots = session.device.allocate(READERS * size, on_host=True, cleanup=cleanup)

        def record(piece: _Piece, slot: int) -> None:
            session.copy(piece.destination, slots.at(slot * size), piece.nbytes)
            for launch in piece.repack or ():
                session.bind(launch)(Shape(0))

        def send(piece: _Piece, slot: int) -> None:
            session.run(partial(record, piece, slot))

        send_pieces(pieces, reader, slots.array.reshape(READERS, size), send)

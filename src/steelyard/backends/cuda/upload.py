"""Weights from their files to the device, piece by piece."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from steelyard.backends.backend import Read
from steelyard.backends.cuda import table
from steelyard.backends.cuda.calls import Launch, Shape
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.lowering.arguments import Arguments
from steelyard.backends.cuda.lowering.products import repack
from steelyard.spec.weights import Weight

_READERS = 4  # one thread copies from the file cache at a fraction of the link's speed


@dataclass(frozen=True)
class _Piece:
    weight: Weight
    offset: int
    nbytes: int
    destination: int
    repack: Launch | None = None


def pieces_of(own: Arguments) -> Iterator[_Piece]:
    """Codes stop in the staging region, and a kernel repacks them. All else goes straight to its region."""
    for weight in own.program.trace.weights:
        stack, done, nbytes = own.stacks.get(weight), 0, own.program.weight_bytes(weight)
        if stack and table.is_repacked(stack):
            done = stack.code_bytes
            for piece in stack.pieces(table.STAGING_BYTES, table.ROW_GROUP):
                yield _Piece(weight, *stack.extent(piece), own.address(table.STAGING), repack(own, weight, piece))
        for offset in range(done, nbytes, table.STAGING_BYTES):
            yield _Piece(weight, offset, min(table.STAGING_BYTES, nbytes - offset), own.address(weight) + offset)


def upload_weights(session: Session, own: Arguments, reader: Callable[[Weight], Read]) -> None:
    pieces, reader = list(pieces_of(own)), lru_cache(1)(reader)
    session.load(piece.repack.kernel for piece in pieces if piece.repack)
    size = max(piece.nbytes for piece in pieces)
    with session.pinned(_READERS * size) as pinned, ThreadPoolExecutor(_READERS) as pool:
        slots = pinned.reshape(_READERS, size)
        reads: deque[Future[None]] = deque()

        def start_reading(index: int) -> None:
            if index < len(pieces):
                piece = pieces[index]
                reads.append(pool.submit(reader(piece.weight), piece.offset, slots[index % _READERS, : piece.nbytes]))

        for index in range(_READERS):
            start_reading(index)
        for index, piece in enumerate(pieces):
            reads.popleft().result()
            session.upload(piece.destination, slots[index % _READERS].ctypes.data, piece.nbytes)
            if piece.repack:
                session.bind(piece.repack)(Shape(0))
            session.wait()
            start_reading(index + _READERS)

"""Weights from their files to host memory that a GPU copies from, piece by piece."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Read
from steelyard.spec.weights import Weight

READERS = 4  # one thread copies from the file cache at a fraction of the link's speed

Destination = TypeVar("Destination")
Launch = TypeVar("Launch")


@dataclass(frozen=True)
class Piece(Generic[Destination, Launch]):
    weight: Weight
    offset: int
    nbytes: int
    destination: Destination
    repack: Launch | None = None  # which takes it from the staging region


def send_pieces(
    pieces: Sequence[Piece[Destination, Launch]],
    reader: Callable[[Weight], Read],
    slots: NDArray[np.uint8],
    send: Callable[[Piece[Destination, Launch], int], None],
) -> None:
    """Read pieces into the rows of `slots` on several threads, and `send` each from its row, which is then reused."""
    reader = lru_cache(1)(reader)
    with ThreadPoolExecutor(READERS) as pool:
        reads: deque[Future[None]] = deque()

        def start_reading(index: int) -> None:
            if index < len(pieces):
                piece = pieces[index]
                reads.append(pool.submit(reader(piece.weight), piece.offset, slots[index % READERS, : piece.nbytes]))

        for index in range(READERS):
            start_reading(index)
        for index, piece in enumerate(pieces):
            reads.popleft().result()
            send(piece, index % READERS)
            start_reading(index + READERS)

"""How a back end reaches the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from steelyard.spec.formats import Format
from steelyard.spec.ops import Buffer, Exchange


class HostCommunicator(Protocol):
    def exchange(self, op: Exchange, live: Callable[[Buffer], Any]) -> None:
        """Run an op between ranks. `live` gives a buffer's live rows, as a NumPy array."""


class Kind(Enum):
    ALL_REDUCE = auto()  # a sum, in place
    ALL_GATHER = auto()
    SEND = auto()  # to the same rank of the next pipeline stage
    RECEIVE = auto()  # from that of the stage before


@dataclass(frozen=True)
class Collective:
    """One call of a communication library, on rows in a GPU's memory."""

    kind: Kind
    address: int
    width: int
    format: Format
    ranks: int = 0  # in the run of neighbours that sums or gathers
    gathered: int = 0  # the address that gets all of their rows, one rank after another


class DeviceCommunicator(Protocol):
    capturable: bool  # whether it only puts work on the stream, so that a CUDA graph can hold its collectives

    def enqueue(self, collective: Collective, rows: int, stream: int) -> None:
        """Run a collective in order with a stream's other work. Every rank in it must give the same `rows`."""

    def check(self) -> None:
        """Raise if a link has broken, which would leave a kernel waiting for ever. Any thread may call this."""

    def close(self) -> None:
        """Free what it holds on the GPU, once no graph has its collectives."""

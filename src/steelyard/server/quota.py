"""The places in the queue and the memory that requests share. A request takes each before it uses it."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Self

from steelyard.server import limits
from steelyard.server.access import Client
from steelyard.server.errors import ApiError
from steelyard.units import show_bytes

# What Python takes for a token of a sequence.
SLOT_BYTES = 8  # its place in a list
TOKEN_BYTES = 32 + SLOT_BYTES  # with the integer itself

_RESERVED_SHARE = 4  # a quarter of each quota is divided among the keys
_HELD_PER_FREE = 2  # a request may hold twice the memory that it leaves free, so a smaller one still finds room


class _Quota:
    """An amount that clients share. Each has a part of it that no other can take."""

    def __init__(self, total: int, clients: Collection[Client]) -> None:
        self.total = total
        self._reserved = total // (_RESERVED_SHARE * len(clients))
        self._held = dict.fromkeys(clients, 0)
        self._common = total - self._reserved * len(clients)  # that is neither reserved nor held
        self.most = self._common + self._reserved  # that one client can hold

    @property
    def in_use(self) -> bool:
        return any(self._held.values())

    def room(self, client: Client) -> int:
        return self._common + max(0, self._reserved - self._held[client])

    def add(self, client: Client, amount: int) -> None:
        before = self._held[client]
        self._held[client] += amount
        self._common -= max(self._held[client], self._reserved) - max(before, self._reserved)


class Quotas:
    """A place is room for one sequence, running or waiting."""

    def __init__(
        self, batch: int, context: int, max_queue: int, clients: Collection[Client], takes_images: bool = False
    ) -> None:
        self.body_bytes = limits.IMAGE_BODY_BYTES if takes_images else limits.BODY_BYTES
        self.max_queue = max_queue
        self.places = _Quota(batch + max_queue, clients)
        memory = limits.MEMORY_BYTES + takes_images * limits.IMAGE_MEMORY_BYTES
        self.memory = _Quota(memory + 2 * batch * context * TOKEN_BYTES, clients)
        # A request with more sequences than this feeds them in as others of its own finish.
        self.most_places = min(batch + max_queue // 2, self.places.most)
        self.most_memory = self.memory.most * _HELD_PER_FREE // (_HELD_PER_FREE + 1)
        self.lock = threading.Lock()


class Ticket:
    """What one request holds of the quotas. The thread that prepares the request uses it too.

    Once it is closed, asking it for anything raises, which is how work for a client that has left comes to an end.
    """

    def __init__(self, quotas: Quotas, client: Client) -> None:
        self.client = client
        self.body_bytes = quotas.body_bytes  # at most
        self.places = 0
        self.memory = 0
        self._quotas = quotas
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._quotas.lock:
            self._closed = True
            self._quotas.places.add(self.client, -self.places)
            self._quotas.memory.add(self.client, -self.memory)

    def check_wanted(self) -> None:
        if self._closed:
            raise ApiError(400, "the client has left")

    def set_sequences(self, count: int) -> None:
        """Hold places for the request's `count` unfinished sequences, or refuse it."""
        quotas = self._quotas
        with quotas.lock:
            self.check_wanted()
            more = min(count, quotas.most_places) - self.places
            if more > quotas.places.room(self.client):
                message = f"the queue has no room within its limit of {quotas.max_queue:,} waiting; try again shortly"
                raise ApiError(429, message, code="queue_full")
            quotas.places.add(self.client, more)
            self.places += more

    def take_memory(self, nbytes: int) -> None:
        quotas = self._quotas
        with quotas.lock:
            self.check_wanted()
            wanted = self.memory + nbytes
            if wanted > quotas.most_memory:
                raise ApiError(
                    400,
                    f"this request would hold more than the limit of {show_bytes(quotas.most_memory)} of the server's "
                    "memory; ask for less at once, or stream the reply and read it as it comes",
                )
            if wanted > _HELD_PER_FREE * (quotas.memory.room(self.client) - nbytes):
                raise ApiError(429, "other requests hold the server's memory; try again shortly", code="memory_full")
            quotas.memory.add(self.client, nbytes)
            self.memory = wanted

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Give back, on leaving, the memory that was taken inside."""
        before = self.memory
        yield
        self.give_back_memory(self.memory - before)

    def give_back_memory(self, nbytes: int) -> None:
        with self._quotas.lock:
            if not self._closed:
                self._quotas.memory.add(self.client, -nbytes)
                self.memory -= nbytes

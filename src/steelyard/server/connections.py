"""What a connection may cost before and after its handler runs, which aiohttp leaves unbounded."""

import asyncio
import resource
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from steelyard.server import limits

BACKLOG = 1024

# Each turn of the event loop reads this much from a connection, so none keeps it for long.
_HEAD_READ = 4 << 10
BODY_READ = 32 << 10
_READS_BEFORE_HANDLER = 3  # at most, between the end of a head and the start of its handler
_UPLOADS_A_TURN = 4  # of the event loop; other long bodies wait for a later turn
_OWN_FILES = 128  # descriptors left for weights, ranks and grammars


class Connections:
    """The open connections. Past their limit, the one that has waited longest for its client makes room."""

    def __init__(self, http: Callable[[], asyncio.Protocol], wanted: int) -> None:
        self._http = http
        files = _allow_files(wanted + 2 * BACKLOG + _OWN_FILES)  # asyncio accepts whole backlogs before it tells us
        self._most = max(1, min(wanted, files - _OWN_FILES))
        self._open: OrderedDict[_Connection, None] = OrderedDict()  # the longest unchanged first
        self.uploads = _Uploads()
        self.buffer = memoryview(bytearray(BODY_READ))  # shared: each read is passed on before the next

    def accept(self) -> asyncio.BaseProtocol:
        return _Connection(self, self._http())

    def add(self, connection: "_Connection") -> None:
        self._open[connection] = None
        if len(self._open) > self._most:
            next(each for each in self._open if each.waits_for_client).drop()  # the new one, if no other

    def touch(self, connection: "_Connection") -> None:
        """Note that a handler has begun or ended, or that a write has begun to wait."""
        if connection in self._open:
            self._open.move_to_end(connection)

    def discard(self, connection: "_Connection") -> None:
        self._open.pop(connection, None)


class _Transport:
    """A socket's transport as aiohttp sees it. It reads only while neither aiohttp nor `_Uploads` holds it back."""

    def __init__(self, real: asyncio.Transport) -> None:
        self._real = real
        self._held_by: set[str] = set()
        # Every frame of a stream calls these, and `__getattr__` takes longer than most of them.
        self.is_closing = real.is_closing
        self.get_write_buffer_size = real.get_write_buffer_size
        self.write = real.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def pause_reading(self, holder: str = "aiohttp") -> None:
        self._held_by.add(holder)
        self._real.pause_reading()

    def resume_reading(self, holder: str = "aiohttp") -> None:
        self._held_by.discard(holder)
        if not self._held_by:
            self._real.resume_reading()


class _Uploads:
    """Has long bodies take turns, so that a turn of the event loop stays short however many of them arrive."""

    def __init__(self) -> None:
        self._waiting: deque[_Transport] = deque()
        self._reads = 0  # in this turn
        self._next_turn: asyncio.Handle | None = None

    def has_read(self, transport: _Transport) -> None:
        """Note a read after which there is more of the body to come."""
        self._reads += 1
        if self._waiting or self._reads > _UPLOADS_A_TURN:
            transport.pause_reading("uploads")
            self._waiting.append(transport)
        if not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._begin_turn)

    def _begin_turn(self) -> None:
        self._reads = 0
        for _ in range(min(_UPLOADS_A_TURN, len(self._waiting))):
            self._waiting.popleft().resume_reading("uploads")
        self._next_turn = asyncio.get_running_loop().call_soon(self._begin_turn) if self._waiting else None


class _Connection(asyncio.BufferedProtocol):
    """One socket, in front of aiohttp's protocol for it."""

    _transport: _Transport

    def __init__(self, connections: Connections, http: asyncio.Protocol) -> None:
        self._connections = connections
        self._http = http
        self._body: StreamReader | None = None  # of the latest request
        self._handling = False
        self._reads_body = False  # the last read was nearly all body
        self._unhandled = 0  # bytes that the parser holds: of trailers, or of requests whose handlers have not begun
        self._head_deadline: asyncio.TimerHandle | None = None
        self._write_deadline: asyncio.TimerHandle | None = None

    @property
    def waits_for_client(self) -> bool:
        return not self._handling or self._in_body or self._write_deadline is not None

    @property
    def _in_body(self) -> bool:
        return self._body is not None and not self._body.is_eof()

    def drop(self) -> None:
        self._connections.discard(self)
        self._transport.abort()

    def begin(self, request: web.Request) -> None:
        self._handling = True
        self._connections.touch(self)
        self._body = request.content
        self._cancel_head_deadline()
        # Take off what this request sent, generously. The rest belongs to requests that were sent behind it.
        head = len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers)
        self._unhandled = max(0, self._unhandled - head - request.content.total_bytes - _HEAD_READ)

    def end(self) -> None:
        self._handling = False
        self._connections.touch(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = _Transport(cast(asyncio.Transport, transport))
        self._transport.set_write_buffer_limits(0)  # so that any byte that waits has a deadline
        self._http.connection_made(cast(asyncio.Transport, self._transport))
        self._head_deadline = self._drop_after(limits.HEAD_S)
        self._connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.buffer[: BODY_READ if self._in_body and self._reads_body else _HEAD_READ]

    def buffer_updated(self, nbytes: int) -> None:
        body = self._body if self._in_body else None
        before = body.total_bytes if body else 0
        self._http.data_received(bytes(self._connections.buffer[:nbytes]))
        of_body = body.total_bytes - before if body else 0
        # Framing costs far more to parse than a body's own bytes do, so tiny chunks get small reads.
        self._reads_body = of_body > 0.95 * nbytes
        self._unhandled = 0 if of_body else self._unhandled + nbytes
        if self._unhandled > limits.HEAD_BYTES + _READS_BEFORE_HANDLER * _HEAD_READ:
            self.drop()
        elif self._in_body:
            self._connections.uploads.has_read(self._transport)
        elif not (body or self._handling or self._head_deadline):
            self._head_deadline = self._drop_after(limits.HEAD_S)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._connections.touch(self)
        self._write_deadline = self._drop_after(limits.STALL_S)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._cancel_write_deadline()
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._cancel_head_deadline()
        self._cancel_write_deadline()
        self._connections.discard(self)
        self._body = None
        self._http.connection_lost(error)

    def _drop_after(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self.drop)

    def _cancel_head_deadline(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
        self._head_deadline = None

    def _cancel_write_deadline(self) -> None:
        if self._write_deadline:
            self._write_deadline.cancel()
        self._write_deadline = None


@web.middleware
async def tell_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Tell a request's connection when its handler begins and ends."""
    connection = request.transport and request.transport.get_protocol()
    if not isinstance(connection, _Connection):  # the client has left already
        raise asyncio.CancelledError
    connection.begin(request)
    try:
        return await handler(request)
    finally:
        connection.end()


def _allow_files(wanted: int) -> int:
    """Raise the process's limit of open files towards `wanted`, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed

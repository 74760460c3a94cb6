"""The threads that parse and prepare requests, away from the event loop.

They are few, since each competes with the steps for the interpreter. They are kept apart by the kind of work, so
that an ordinary request never waits behind megabytes of JSON, or behind a schema that is slow to compile.
"""

import asyncio
import bisect
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from steelyard.server.access import Client
from steelyard.server.errors import ApiError, while_preparing

Result = TypeVar("Result")

LARGE_BYTES = 64 << 10

_BURST_S = 0.01  # of work, after which a thread lets the event loop resume the requests that it has parsed


@dataclass(eq=False)
class _Job:
    client: Client
    size: int
    is_resumed: bool
    work: Callable[[], Any]
    outcome: asyncio.Future[Any]

    def rank(self) -> tuple[bool, int]:
        return not self.is_resumed, self.size


class _Lane:
    """Jobs and the threads that run them. Clients take turns, and a client's smallest job goes first.

    A request that has been parsed goes before those that have not, so that parsed bodies do not pile up.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"steelyard {name}")
        self._idle = threads
        self._lock = threading.Lock()  # over `_waiting`
        self._waiting: dict[Client, list[_Job]] = {}  # by rank, and never empty
        self._turns = itertools.count(1)
        self._last_turn: dict[Client, int] = {}

    async def run(self, job: _Job) -> Any:
        with self._lock:
            bisect.insort(self._waiting.setdefault(job.client, []), job, key=_Job.rank)
        self._start_thread()
        try:
            return await job.outcome
        except asyncio.CancelledError:  # its client has left
            with self._lock:
                if job in self._waiting.get(job.client, ()):
                    self._remove(job)
            raise

    def _start_thread(self) -> None:
        if self._idle and self._waiting:
            self._idle -= 1
            asyncio.get_running_loop().run_in_executor(self._pool, self._work).add_done_callback(self._rest)

    def _rest(self, work: asyncio.Future[None]) -> None:
        self._idle += 1
        self._start_thread()

    def _work(self) -> None:
        """Run a job, and more while they are quick. A busy event loop would hand out only one in every other turn."""
        ends = time.thread_time() + _BURST_S
        while time.thread_time() < ends and (job := self._take()):
            job.outcome.get_loop().call_soon_threadsafe(_deliver, job.outcome, _attempt(job.work))

    def _take(self) -> _Job | None:
        with self._lock:
            if not self._waiting:
                return None
            firsts = (jobs[0] for jobs in self._waiting.values())
            job = min(firsts, key=lambda job: (self._last_turn.get(job.client, 0), job.rank()))
            self._remove(job)
            self._last_turn[job.client] = next(self._turns)
            return job

    def _remove(self, job: _Job) -> None:
        jobs = self._waiting[job.client]
        jobs.remove(job)
        if not jobs:
            del self._waiting[job.client]


def _deliver(outcome: asyncio.Future[Any], result: object) -> None:
    if not outcome.cancelled():
        outcome.set_result(result)


def _attempt(work: Callable[[], Result]) -> Result | ApiError:
    """The result of `work`, or its failure as a value.

    An exception that passes through a future ends up in a cycle, which would hold the request's data until the next
    collection. A panic in a native library is no `Exception`.
    """
    try:
        return work()
    except BaseException as error:
        return while_preparing(error)


class Lanes:
    """Made, and used, on the event loop."""

    def __init__(self) -> None:
        self._small = _Lane("small requests", threads=1)
        self._large = _Lane("large requests", threads=1)
        self._schemas = _Lane("schemas", threads=4)  # which mostly wait for another process

    async def run(
        self, work: Callable[[], Result], client: Client, size: int, compiles: bool = False, *, resumed: bool = False
    ) -> Result:
        """Run `work` for a body of `size` bytes. If it is cancelled before its turn, it never starts."""
        lane = self._schemas if compiles else self._large if size > LARGE_BYTES else self._small
        result = await lane.run(_Job(client, size, resumed, work, asyncio.get_running_loop().create_future()))
        if isinstance(result, ApiError):
            raise result.copy()
        return result

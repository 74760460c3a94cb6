"""Steps a back end for a scheduler. Whichever thread is waiting for tokens runs the next step, for everyone."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Executor
from steelyard.backends.step import Draw, Drawn, Output, Step
from steelyard.engine.speculation.speculator import Speculator
from steelyard.errors import BadUsage
from steelyard.planner.draft import Draft
from steelyard.scheduler.batch import Batch
from steelyard.scheduler.request import Request
from steelyard.scheduler.scheduler import Scheduler, check_stamps


class _Flight(NamedTuple):
    batch: Batch
    results: Callable[[], list[Drawn]]


class Runner:
    def __init__(self, backend: Executor, shared_chunk: int, draft: Draft | None = None) -> None:
        self.backend = backend
        program = backend.program
        self.scheduler = Scheduler(program.limits, shared_chunk, program.windows, bool(program.trace.states))
        self.speculator = self.scheduler.drafting = Speculator(draft, backend, self.scheduler) if draft else None
        self.failure: Exception | None = None  # of the last step, if it failed as a whole
        self._flying: _Flight | None = None
        self.closed = False
        self._lock = threading.Lock()
        self._unlocked = threading.Condition()  # a lock alone is not fair: its holder would take it again at once
        self._close_backend = weakref.finalize(self, backend.close)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flying)

    @contextmanager
    def _turn(self, wait: bool) -> Iterator[bool]:
        taken = self._lock.acquire(blocking=wait)
        try:
            yield taken
        finally:
            if taken:
                self._lock.release()
                with self._unlocked:
                    self._unlocked.notify_all()

    @contextmanager
    def running(self, *requests: Request) -> Iterator[None]:
        """Submit requests, and release on leaving whichever have not finished."""
        try:
            for request in requests:
                self.scheduler.submit(request)
            yield
        finally:
            for request in requests:
                request.cancelled = True
            # Never wait: the collector may close a stream in the middle of a step. The next step releases it then.
            with self._turn(wait=False) as taken:
                if taken:
                    self.scheduler.release_cancelled()

    def run_until(self, request: Request, ready: Callable[[], object] = lambda: False) -> None:
        """Step until `ready`, or until the request is over; raise its error if it failed."""

        def done() -> bool:
            return bool(request.finish_reason or ready())

        while not done():
            with self._turn(wait=False) as taken:
                if taken and not done() and not self._step():
                    assert done(), "a request is awaited, and nothing can run"
            if not taken:
                with self._unlocked:
                    self._unlocked.wait_for(lambda: done() or not self._lock.locked())
        if request.error and not ready():
            raise request.error

    def step(self) -> None:
        with self._turn(wait=True):
            self._step()

    def _step(self) -> bool:
        """Commit one step, having first launched the next if it can be. After Ctrl-C neither leaves a trace."""
        flying, self._flying, started = self._flying, None, time.perf_counter()
        was_flying, departures = flying is not None, self.scheduler.departures
        if self.closed:
            self.scheduler.release_all(BadUsage("the engine is closed"))
            return False
        if not flying and (batch := self.scheduler.schedule()):
            flying = self._launch(batch)
        if not flying:
            return self.scheduler.departures != departures
        overlaps = self.backend.overlaps and (not self.speculator or self.speculator.overlaps)
        following = self.scheduler.schedule(flying.batch) if overlaps else None
        launched = self._launch(following) if following else None
        self._land(flying)
        self._flying = launched
        if self.speculator:  # the time is one whole step's only if as many were launched as landed
            whole = was_flying == (launched is not None)
            self.speculator.observe(flying.batch, time.perf_counter() - started if whole else None)
        return True

    def _launch(self, batch: Batch) -> _Flight:
        try:
            if self.speculator:
                self.speculator.drafter.follow(batch)
            return _Flight(batch, self.backend.launch(batch.step))
        except Exception as error:
            self._fail(batch, error)
            return _Flight(Batch(batch.number), list)

    def _land(self, flight: _Flight) -> None:
        batch = flight.batch
        try:
            results = flight.results()
        except Exception as error:
            return self._fail(batch, error)
        if batch.rows:
            self.failure = None
        for request in batch.shares:
            if request.on_rows and request.watches_rows and (share := batch.share_of(request)):
                try:
                    request.on_rows(share.rows, request.cached)
                except Exception as error:
                    self.scheduler.release(request, "error", error)
        return self.scheduler.commit(batch, results, self._redraw)

    def _redraw(self, row: int, draw: Draw) -> Drawn:
        ((step, (drawn,)),) = self.heads([row], [draw])
        check_stamps(drawn, step.number, step.outputs[0].owner)
        return drawn

    def _fail(self, batch: Batch, error: Exception) -> None:
        self.failure = error
        for request in batch.shares:
            if batch.share_of(request):
                self.scheduler.release(request, "error", error)

    def heads(self, rows: Sequence[int], draws: Sequence[Draw]) -> Iterator[tuple[Step, list[Drawn]]]:
        """For `on_rows`: run the head over rows of the last step, as many at once as are planned."""
        owner, at_once = self.scheduler.next_stamp(), self.scheduler.limits.outputs
        outputs = [Output(row, owner, draw) for row, draw in zip(rows, draws, strict=True)]
        for first in range(0, len(outputs), at_once):
            step = Step(self.scheduler.next_stamp(), [], outputs[first : first + at_once])
            yield step, self.backend.run(step)

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        buffer = self.backend.program.trace.results[0]
        logits = np.empty((len(tokens), buffer.width), np.float32)

        def collect(rows: range, position: int) -> None:
            for _, drawn in self.heads(rows, [Draw()] * len(rows)):
                logits[position : position + len(drawn)] = self.backend.read(buffer, len(drawn))
                position += len(drawn)

        request = Request(tokens, max_tokens=0, on_rows=collect)
        with self.running(request):
            self.run_until(request)
        return logits

    def abandon(self, error: Exception) -> None:
        with self._turn(wait=True):
            self.scheduler.release_all(error)

    def close(self) -> None:
        self.closed = True
        with self._turn(wait=True):
            self._step()
            self._close_backend()

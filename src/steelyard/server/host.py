"""Which model is serving, whether it takes another request, and how it is replaced or stopped."""

import asyncio
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from steelyard.engine.load import Prepared
from steelyard.errors import Refused
from steelyard.planner.options import Options
from steelyard.server.errors import ApiError, log, ours
from steelyard.server.resident import Resident, prepare_to_serve
from steelyard.server.stepper import Stepper

_POLL_S = 0.02


@dataclass(frozen=True)
class Settings:
    options: Options  # as given, before `serve` fitted them to the first model
    api_key: str | None = None
    max_queue: int = 512
    drain_s: float = 60.0
    swappable: Sequence[str] = ()


class Host:
    """Made, and used, on the event loop."""

    def __init__(self, model: str, resident: Resident, settings: Settings) -> None:
        self.resident, self.settings = resident, settings
        self.stepper = Stepper(resident.runner)
        self.exchanges = 0  # whose replies are not yet written
        self._preparing = 0
        self._first = resident.name, model
        self._swap: asyncio.Task[None] | None = None
        self._paused: str | None = None
        self._stopping = False
        self.lost = asyncio.get_running_loop().create_future()  # gets the error, if a rank dies
        self._watch_ranks()

    def _watch_ranks(self) -> None:
        loop = asyncio.get_running_loop()
        self.resident.runner.backend.when_lost(lambda error: loop.call_soon_threadsafe(self._lose, error))

    def _lose(self, error: Exception) -> None:
        if not self.lost.done():
            self.lost.set_result(error)

    @property
    def unavailable(self) -> str | None:
        return "the server is shutting down" if self._stopping else self._paused

    @contextmanager
    def preparing(self) -> Iterator[Resident]:
        """Holds a place in the queue, and the model, for a request that is not yet submitted."""
        if self.unavailable:
            raise ApiError(503, self.unavailable)
        scheduler, most = self.resident.runner.scheduler, self.settings.max_queue
        if self._preparing + len(scheduler.waiting) + len(scheduler.running) >= scheduler.limits.sequences + most:
            raise ApiError(429, f"the queue is at its limit of {most:,} waiting; try again shortly", code="queue_full")
        self._preparing += 1
        try:
            yield self.resident
        finally:
            self._preparing -= 1

    async def swap(self, name: str) -> None:
        """Only to a model that the operator listed. It goes on if the client that asked goes away."""
        if name not in (known := [self._first[0], *self.settings.swappable]):
            raise ApiError(
                404, f"{name!r:.80} is not one of the models to swap to: {', '.join(known)}", "model", "model_not_found"
            )
        if self._stopping or (self._swap and not self._swap.done()):
            raise ApiError(409, self.unavailable or "another swap is under way")
        self._swap = asyncio.create_task(self._replace(name))
        await asyncio.shield(self._swap)

    async def _replace(self, name: str) -> None:
        old_name, old = self.resident.name, self.resident.prepared
        model, options = self._first[1], self.settings.options
        if name != self._first[0]:
            model, options = name, replace(options, revision=None)
        try:
            # Against the memory that was free before the first load: the resident model's is about to be again.
            prepared = await asyncio.to_thread(prepare_to_serve, model, options, old.planner.device)
        except Refused as refusal:
            raise ApiError(400, f"{refusal}\n{old_name} is still serving", "model", "model_refused") from None

        self._paused = f"the model is being replaced by {name}"
        await self._while_busy(lambda: self._preparing or self.resident.runner.busy)
        await self._unload(self._paused)
        try:
            await self._load(name, prepared)
        except Exception as error:
            failure = f"{name} failed to load: {ours(error)}"
        else:
            return log.info("now serving %s", name)
        try:
            await self._load(old_name, old)
        except Exception as error:
            self._paused = f"{failure}; and {old_name} failed to load again: {ours(error)}"
            raise ApiError(500, self._paused) from None
        raise ApiError(500, f"{failure}; {old_name} is serving again", "model", "load_failed")

    async def _load(self, name: str, prepared: Prepared) -> None:
        self.resident = await asyncio.to_thread(Resident, name, prepared)
        self.stepper, self._paused = Stepper(self.resident.runner), None
        self._watch_ranks()
        gc.collect()  # the last model's tokenizer

    async def _unload(self, why: str) -> None:
        await self.stepper.stop(ApiError(503, why))
        await asyncio.to_thread(self.resident.close)

    async def _while_busy(self, busy: Callable[[], object]) -> None:
        deadline = asyncio.get_running_loop().time() + self.settings.drain_s
        while busy() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_POLL_S)

    async def drain(self) -> None:
        self._stopping = True
        await self._while_busy(lambda: self.exchanges)

    async def close(self) -> None:
        self._stopping = True
        if self._swap:
            await asyncio.gather(self._swap, return_exceptions=True)
        await self._unload("the server is shutting down")

"""The server's models: which one a name chooses, whether it takes requests, and how it is swapped or stopped."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from steelyard.checkpoint.retrieval import require_task
from steelyard.engine.load import Prepared
from steelyard.errors import Refused
from steelyard.server.access import Access
from steelyard.server.errors import ApiError, log
from steelyard.server.lineup import Lineup
from steelyard.server.listing import ListedModel, Source
from steelyard.server.names import Names
from steelyard.server.quota import Quotas
from steelyard.server.residency import Residency
from steelyard.server.tuning import release_freed_memory
from steelyard.spec.program import Task

_POLL_S = 0.02
_LAST_STEP_S = 2.0  # that shutting down waits for a step
_STOPPING = "the server is shutting down"


@dataclass(frozen=True)
class Settings:
    access: Access = field(default_factory=Access)
    max_queue: int = 512
    drain_s: float = 60.0


class ModelManager:
    """Made, and used, on the event loop. A handler's thread may read `listed`, and call `find` and `is_loaded`."""

    def __init__(self, lineup: Lineup, settings: Settings) -> None:
        self.settings = settings
        self.listed = lineup.listed
        self.swappable = lineup.swappable
        self.exchanges = 0  # whose replies are not yet written
        self.closed = False  # no thread is left in a step or a load
        self.lost = asyncio.get_running_loop().create_future()  # gets the error, if a rank dies
        self.residency = Residency(lineup.loaded.items(), self._lose)
        lineup.loaded.clear()  # so that unloading leaves nothing of a model with the caller
        self.quotas = self._new_quotas()
        self._swap: asyncio.Task[None] | None = None
        self._paused: str | None = None  # why the first model takes no requests
        self._stopping = False

    def _new_quotas(self) -> Quotas:
        context = max(model.context for model in self.listed)
        takes_images = any(model.description.capabilities.vision for model in self.listed)
        settings = self.settings
        return Quotas(self.first.plan["batch"], context, settings.max_queue, settings.access.clients, takes_images)

    def _lose(self, error: Exception) -> None:
        if not self.lost.done():
            self.lost.set_result(error)

    # Choosing

    @property
    def first(self) -> ListedModel:
        """The model of a request that names none, and the one that a swap replaces."""
        return self.listed[0]

    @property
    def has_several(self) -> bool:
        return len(self.listed) > 1

    @property
    def named(self) -> list[ListedModel]:
        """All that clients can choose: the models, each with its adapters."""
        return [each for model in self.listed for each in model.with_adapters]

    @property
    def loaded(self) -> list[ListedModel]:
        return list(filter(self.is_loaded, self.listed))

    def is_loaded(self, model: ListedModel) -> bool:
        return model.base in self.residency.residents

    def find_for(self, task: Task, name: str) -> ListedModel:
        """As `find`, for a request that only one kind of model can answer. Without a name, the first of that kind."""
        able = [model for model in self.named if model.description.task == task]
        model = able[0] if able and not name else self.find(name)
        advice = f"; this server has {', '.join(each.name for each in able) or 'none'}"
        require_task(model.name, model.description.task, task, advice)
        return model

    def find(self, name: str) -> ListedModel:
        """The model that a client's name chooses. The name is only compared, and never opened."""
        if not name:
            return self.first
        listed_as = [model for model in self.named if model.name == name]
        for model in listed_as or self.named:
            if name in model.names:
                return model
        alike = [model for model in self.named if model.names.match_in_any_case(name)]
        if len(alike) == 1:
            return alike[0]
        known = ", ".join(model.name for model in self.named)
        raise ApiError(404, f"this server has no model {name!r:.80}; it has {known}", "model", "model_not_found")

    # Serving

    @property
    def is_well(self) -> bool:
        """Whether a request that came now could expect an answer."""
        if self._stopping or self._paused or self.lost.done():
            return False
        return not any(each.model.core.failure or each.stepper.stuck for each in self.residency.residents.values())

    def check_running(self) -> None:
        if self._stopping:
            raise ApiError(503, _STOPPING)

    def check_serving(self, model: ListedModel) -> None:
        """Refuse a new request for a model that is being swapped out, or has been."""
        if model.base not in self.listed:
            raise ApiError(503, "the model has been replaced")
        if model.base is self.first and self._paused:
            raise ApiError(503, self._paused)

    async def unload(self, model: ListedModel) -> None:
        """For a client that is done with a model. One that is in use stays, and so does a server's only model."""
        if self.has_several:
            await asyncio.shield(self.residency.unload_if_idle(model.base))

    # Swapping

    async def swap(self, name: str) -> None:
        """Only to a model that the operator listed. It goes on if the client that asked goes away."""
        names = next((names for names in self.swappable if name in names), None)
        if names is None:
            known = ", ".join(names.listed for names in self.swappable)
            raise ApiError(
                404, f"{name!r:.80} is not one of the models to swap to: {known}", "model", "model_not_found"
            )
        if self._stopping or (self._swap and not self._swap.done()):
            raise ApiError(409, _STOPPING if self._stopping else "another swap is under way")
        self._swap = asyncio.create_task(self._replace_first(names))
        await asyncio.wait([self._swap])  # which, if it is cancelled, does not cancel the swap
        if self._swap.cancelled():
            raise ApiError(503, _STOPPING)
        self._swap.result()

    async def _replace_first(self, names: Names) -> None:
        old = self.first
        try:
            new, prepared = await asyncio.to_thread(_list, names, self.swappable[names])
        except Refused as refusal:
            raise ApiError(400, f"{refusal}\n{old.name} is still serving", "model", "model_refused") from None

        self._paused = f"the model is being replaced by {new.name}"
        self.residency.refuse_waiting(ApiError(503, self._paused), old)
        await self._while_busy(lambda: self.residency.is_in_use(old))
        try:
            await self.residency.replace(old, new, prepared)
        except ApiError as failure:
            self._paused = None
            if self.has_several or self.is_loaded(old):
                raise
            # Its files may have changed. Reading them afresh could give other answers, which nobody has asked for.
            advice = "no model is serving; POST /admin/model loads one from its files as they now are"
            self._paused = f"{failure}\n{advice}"
            raise ApiError(500, self._paused) from None
        self.listed = [new, *self.listed[1:]]
        self.quotas = self._new_quotas()
        self._paused = None
        log.info("now serving %s", new.name)
        await asyncio.to_thread(release_freed_memory)

    # Stopping

    async def _while_busy(self, busy: Callable[[], object]) -> None:
        deadline = asyncio.get_running_loop().time() + self.settings.drain_s
        while busy() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_POLL_S)

    async def drain(self) -> None:
        self._stopping = True
        await self._while_busy(lambda: self.exchanges)

    async def close(self) -> None:
        """Unload the models, without waiting for a load or for a step that does not return. `closed` tells which."""
        self._stopping = True
        was_swapping = self._swap is not None and self._swap.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_STEP_S):
                was_loading = await self.residency.stop(ApiError(503, _STOPPING))
            if not was_swapping and not was_loading:
                for resident in self.residency.residents.values():
                    await asyncio.to_thread(resident.model.close)
                self.closed = True


def _list(names: Names, source: Source) -> tuple[ListedModel, Prepared]:
    prepared = source.admit().download()
    return ListedModel(names, source, prepared), prepared

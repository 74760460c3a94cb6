"""Which models are loaded, and the requests that wait for one that is not.

Models are loaded one at a time, in the order in which they were first waited for. A newcomer is admitted while the
others serve, and only then are the longest idle of them unloaded. One that is in use is never unloaded: it takes no
new request, so that it comes to be idle however busy it is. A load serves everyone who waited for it before the next
one can unload it. So no request waits for ever, neither for a busy model nor for a rare one.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from steelyard.engine.load import Prepared
from steelyard.errors import Refused
from steelyard.server.errors import ApiError, log, ours
from steelyard.server.listing import ListedModel
from steelyard.server.served_model import ServedModel
from steelyard.server.stepper import Stepper
from steelyard.server.tuning import release_freed_memory
from steelyard.spec.program import Space
from steelyard.units import show_bytes


class Resident:
    """A loaded model, and who uses it."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.stepper = Stepper(model.core)
        self.claims: set[Claim] = set()
        self.used_at = time.monotonic()  # when its latest request began, or when it came to be idle
        self.is_leaving = False  # it takes no new request, since another model waits for its memory


class Claim:
    """One request's need of a model. From when it is granted until it is released, the model stays loaded."""

    def __init__(self, listed: ListedModel, release: Callable[["Claim"], None]) -> None:
        self.listed = listed
        self._release = release
        self._answer: Resident | ApiError | None = None
        self._answered = asyncio.Event()

    def answer(self, answer: Resident | ApiError) -> None:
        self._answer = answer
        self._answered.set()

    @property
    def is_answered(self) -> bool:
        return self._answered.is_set()

    async def is_answered_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._answered.wait()
        return self.is_answered

    async def granted(self) -> Resident:
        await self._answered.wait()
        if isinstance(self._answer, ApiError):
            raise self._answer.copy()
        assert self._answer
        return self._answer

    def release(self) -> None:
        self._release(self)


class Residency:
    """Made, and used, on the event loop. `when_lost` is told if a rank of any model dies."""

    def __init__(
        self, loaded: Iterable[tuple[ListedModel, ServedModel]], when_lost: Callable[[Exception], None]
    ) -> None:
        self.residents: dict[ListedModel, Resident] = {}
        self._when_lost = when_lost
        self._waiting: list[Claim] = []  # the oldest first
        self._released = asyncio.Event()
        self._changing = asyncio.Lock()  # held while models are chosen, unloaded and loaded
        self._loader: asyncio.Task[None] | None = None
        self._stopped_by: ApiError | None = None
        for listed, model in loaded:
            self._add(listed, model)

    # Claims

    @contextmanager
    def claiming(self, listed: ListedModel) -> Iterator[Claim]:
        if self._stopped_by:
            raise self._stopped_by.copy()
        claim = Claim(listed, self._release)
        self._waiting.append(claim)
        self._grant()
        if self._waiting and (not self._loader or self._loader.done()):
            self._loader = asyncio.create_task(self._load_for_the_waiting())
        try:
            yield claim
        finally:
            claim.release()

    def is_ready(self, listed: ListedModel) -> bool:
        """Whether a claim would be granted at once."""
        return listed in self.residents and not self.residents[listed].is_leaving

    def is_in_use(self, listed: ListedModel) -> bool:
        return listed in self.residents and bool(self.residents[listed].claims)

    def refuse_waiting(self, error: ApiError, listed: ListedModel | None = None) -> None:
        """Fail the requests that wait for a model, or for any."""
        for claim in [claim for claim in self._waiting if listed in (None, claim.listed)]:
            self._waiting.remove(claim)
            claim.answer(error)
        self._released.set()

    def _grant(self) -> None:
        for claim in list(self._waiting):
            if self.is_ready(claim.listed):
                resident = self.residents[claim.listed]
                self._waiting.remove(claim)
                resident.claims.add(claim)
                resident.used_at = time.monotonic()
                claim.answer(resident)

    def _release(self, claim: Claim) -> None:
        resident = self.residents.get(claim.listed)
        if claim in self._waiting:
            self._waiting.remove(claim)
        elif resident and claim in resident.claims:
            resident.claims.remove(claim)
            if not resident.claims:
                resident.used_at = time.monotonic()
        self._released.set()

    # Loading

    async def _load_for_the_waiting(self) -> None:
        while self._waiting:
            async with self._changing:
                if self._waiting:  # unless they left during a swap
                    await self._load_for(self._waiting[0].listed)
            await asyncio.to_thread(release_freed_memory)

    async def _load_for(self, listed: ListedModel) -> None:
        def is_wanted() -> bool:
            return any(claim.listed is listed for claim in self._waiting)

        try:
            prepared = await asyncio.to_thread(_read_again, listed)
            await self._load(listed, prepared, is_wanted)
        except Exception as error:
            self.refuse_waiting(ours(error), listed)

    async def replace(self, old: ListedModel, new: ListedModel, prepared: Prepared) -> None:
        """Load a model that has been admitted in place of another, whose requests are ended if it still has any."""
        async with self._changing:
            await self._load(new, prepared, lambda: True, instead_of=old)

    async def _load(
        self,
        listed: ListedModel,
        prepared: Prepared,
        is_wanted: Callable[[], bool],
        instead_of: ListedModel | None = None,
    ) -> None:
        try:
            leaving = await self._wait_for_room(listed, is_wanted, instead_of)
            if leaving is None:
                return
            self._keep_all_but(leaving)
            unloaded = {each: await self._unload(each, f"to make room for {listed.name}") for each in leaving}
            try:
                await self._open(listed, prepared)
            except Exception as error:
                outcomes = [f"{listed.name} failed to load: {ours(error)}"]
                outcomes += [await self._restore(*each) for each in unloaded.items()]
                raise ApiError(500, "; ".join(outcomes), "model", "load_failed") from None
        finally:
            self._keep_all_but([])

    def _keep_all_but(self, leaving: Sequence[ListedModel]) -> None:
        for listed, resident in self.residents.items():
            resident.is_leaving = listed in leaving
        self._grant()

    async def _wait_for_room(
        self, newcomer: ListedModel, is_wanted: Callable[[], bool], instead_of: ListedModel | None
    ) -> list[ListedModel] | None:
        """The models to unload, once they are all idle; or None, once nobody wants the newcomer any longer."""
        replaced = [listed for listed in self.residents if listed is instead_of]
        while is_wanted():
            others = sorted((listed for listed in self.residents if listed is not instead_of), key=self._missed)
            leaving = must_leave(newcomer, others)
            for listed in leaving:
                self.residents[listed].is_leaving = True
            if not any(map(self.is_in_use, leaving)):
                return replaced + leaving
            self._released.clear()
            await self._released.wait()
        return None

    def _missed(self, listed: ListedModel) -> tuple[bool, float]:
        """How much a model would be missed, as a key to sort by."""
        return self.is_in_use(listed), self.residents[listed].used_at

    async def _open(self, listed: ListedModel, prepared: Prepared) -> None:
        began = time.monotonic()
        self._add(listed, await asyncio.to_thread(ServedModel, listed.name, prepared))
        log.info("loaded %s, %s, in %.1f s", listed.name, show_bytes(listed.planned_bytes), time.monotonic() - began)
        if note := prepared.admission.offload_note:
            log.info("%s: %s", listed.name, note)

    def _add(self, listed: ListedModel, model: ServedModel) -> None:
        self.residents[listed] = Resident(model)
        loop = asyncio.get_running_loop()
        model.core.when_lost(lambda error: loop.call_soon_threadsafe(self._when_lost, error))

    async def _restore(self, listed: ListedModel, prepared: Prepared) -> str:
        """Load again a model that made room in vain, and say how that went. Files that have changed are refused."""
        try:
            await self._open(listed, prepared)
        except Exception as error:
            return f"and {listed.name} failed to load again: {ours(error)}"
        return f"{listed.name} is serving again"

    # Unloading

    async def _unload(self, listed: ListedModel, why: str) -> Prepared:
        """Gives what would load the very same model again."""
        resident = self.residents[listed]
        resident.is_leaving = True
        # It is still a resident meanwhile, so that /health sees a step that never returns.
        await resident.stepper.stop(ApiError(503, f"the model was unloaded {why}"))
        del self.residents[listed]
        await asyncio.to_thread(resident.model.close)
        log.info("unloaded %s %s", listed.name, why)
        return resident.model.prepared

    async def unload_if_idle(self, listed: ListedModel) -> None:
        async with self._changing:
            if listed not in self.residents or self.is_in_use(listed):
                return
            await self._unload(listed, "as a client asked")
        await asyncio.to_thread(release_freed_memory)

    async def stop(self, error: ApiError) -> bool:
        """End every request, and wait for the steps under way. True if a thread may still be loading a model."""
        self._stopped_by = error
        was_changing = self._changing.locked()
        if self._loader:
            self._loader.cancel()
        self.refuse_waiting(error)
        await asyncio.gather(*(resident.stepper.stop(error) for resident in self.residents.values()))
        return was_changing


def _read_again(listed: ListedModel) -> Prepared:
    """Admit a model from its files as they now are."""
    try:
        prepared = listed.source.admit().download()  # they are all here, so that only checks them
    except Refused as refusal:
        message = f"{listed.name} cannot be loaded now: {refusal}"
        log.error("%s", message)
        raise ApiError(503, message, "model", "model_refused") from None
    listed.describe(prepared)
    return prepared


def must_leave(newcomer: ListedModel, loaded: Sequence[ListedModel]) -> list[ListedModel]:
    """The models to unload so that all plans together stay within the budgets that have just admitted a newcomer.

    `loaded` has first the model that would be missed least.
    """
    if newcomer.source.options.topology.ranks > 1:  # two groups of ranks could each wait in a collective for the other
        return list(loaded)
    needs = _bytes_held(newcomer)
    if len(needs) > 1:  # it is offloaded only because the whole card is too small, so it has all of that
        room = {Space.DEVICE: 0, Space.HOST: newcomer.host_budget - newcomer.host_bytes}
    else:
        room = {space: newcomer.budget - nbytes for space, nbytes in needs.items()}
    leaving = []
    for model in reversed(loaded):
        held = _bytes_held(model)
        left = {space: nbytes - held.get(space, 0) for space, nbytes in room.items()}
        if min(left.values()) >= 0:
            room = left
        else:
            leaving.append(model)
    return leaving


def _bytes_held(model: ListedModel) -> dict[Space, int]:
    if model.source.device.kernels.on_host or model.source.device.is_integrated:
        return {Space.HOST: model.planned_bytes + model.host_bytes}
    return {Space.DEVICE: model.planned_bytes} | ({Space.HOST: model.host_bytes} if model.host_bytes else {})

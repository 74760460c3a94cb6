"""The course of a request to an API's route. Each stage is paid for before it runs, and cheap refusals come first."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from aiohttp import web

from steelyard.server import limits, preparing
from steelyard.server.access import Client
from steelyard.server.apis.api import Call, Get, Job, Post
from steelyard.server.apis.writers import Json, Stream, Whole
from steelyard.server.errors import ApiError, while_preparing
from steelyard.server.exchange import Exchange, answer, response_for, send_frames
from steelyard.server.lanes import LARGE_BYTES, Lanes
from steelyard.server.listing import ListedModel
from steelyard.server.model_manager import ModelManager
from steelyard.server.pooled import PooledJob
from steelyard.server.quota import Ticket
from steelyard.server.reading import parse, receive
from steelyard.server.record import RECORD
from steelyard.server.status import Status

_TINY_BYTES = 4 << 10  # such a body is parsed in less time than it would take to hand it to another thread


class Dispatcher:
    """Made, and used, on the event loop."""

    def __init__(self, host: ModelManager, status: Status, lanes: Lanes) -> None:
        self._host = host
        self._status = status
        self._lanes = lanes

    async def get(self, route: Get, request: web.Request, client: Client) -> web.StreamResponse:
        with Ticket(self._host.quotas, client) as ticket:
            return await answer(request, route.handle(self._call(request, ticket, self._host.first)))

    async def post(self, route: Post[Any], request: web.Request, client: Client) -> web.StreamResponse:
        record = request[RECORD]
        self._host.exchanges += 1
        try:
            with Ticket(self._host.quotas, client) as ticket, ExitStack() as claim:
                return await self._serve(route, request, ticket, claim)
        except asyncio.CancelledError:
            record.outcome = "cancelled"
            raise
        finally:
            self._host.exchanges -= 1
            if route.generates:
                self._status.count(record, client)

    async def _serve(
        self, route: Post[Any], request: web.Request, ticket: Ticket, claim: ExitStack
    ) -> web.StreamResponse:
        """Closing `claim` lets the model be unloaded. That never waits for a client to read what has been generated."""
        host = self._host
        preparation = await self._read(route, request, ticket)
        listed = route.choose(preparation.body, host)
        call = self._call(request, ticket, listed)
        call.record.model = listed.base.name
        host.check_serving(listed)

        need = route.needs(preparation.body)
        if need == "unloaded":
            await host.unload(listed)
        elif need == "loaded" or (route.generates and host.residency.is_ready(listed.base)):
            await self._claim(call, claim)

        begin = partial(preparation.begin, route, call)
        handled = await self._lanes.run(begin, call.client, preparation.size, resumed=True)
        if isinstance(handled, Whole | Stream):
            return await self._generate(request, call, claim, preparation, handled)
        if isinstance(handled, PooledJob):
            assert call.resident
            handled = await handled.run(call.resident, call.record, listed.adapter)
        call.record.outcome = "completed"
        claim.close()
        ticket.set_sequences(0)
        return await answer(request, handled)

    def _call(self, request: web.Request, ticket: Ticket, listed: ListedModel) -> Call:
        return Call(self._host, ticket, request.match_info, request.query, request.headers, request[RECORD], listed)

    async def _read(self, route: Post[Any], request: web.Request, ticket: Ticket) -> "_Preparation":
        data = await receive(request, ticket)
        self._host.check_running()
        ticket.set_sequences(1)
        preparation = _Preparation(ticket, len(data))
        if preparation.size <= _TINY_BYTES:
            preparation.parse(route, data)
        else:
            await self._lanes.run(partial(preparation.parse, route, data), ticket.client, preparation.size)
        return preparation

    async def _generate(
        self, request: web.Request, call: Call, claim: ExitStack, preparation: "_Preparation", writer: Whole | Stream
    ) -> web.StreamResponse:
        response = response_for(writer)

        async def keep_alive() -> None:
            if isinstance(writer, Stream):
                await send_frames(request, response, [writer.awaiting_model()])

        try:
            if not call.resident:
                self._host.check_serving(call.listed)
                await self._claim(call, claim, keep_alive)
            exchange = await self._finish(preparation, call)
        except ApiError as refusal:
            if not (isinstance(writer, Stream) and (response.prepared or writer.tells_in_stream(refusal))):
                raise
            claim.close()
            call.record.error = refusal.copy()
            await send_frames(request, response, [*writer.start(0), *writer.fail(refusal)])
        else:
            await exchange.respond(request, response, finished=claim.close)
        return response

    async def _claim(
        self, call: Call, held: ExitStack, keep_alive: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Wait until the call's model is loaded. It stays so until `held` is closed."""
        claim = held.enter_context(self._host.residency.claiming(call.listed.base))
        must_wait = not claim.is_answered
        try:
            patience = limits.SILENT_WAIT_S
            while keep_alive and not await claim.is_answered_within(patience):
                await keep_alive()
                patience = limits.KEEP_ALIVE_S
            call.resident = await claim.granted()
        finally:
            if must_wait:
                call.record.model_ready = call.record.elapsed

    async def _finish(self, preparation: "_Preparation", call: Call) -> Exchange:
        if not preparation.outcome:
            finish = partial(preparation.finish, call)
            await self._lanes.run(finish, call.client, preparation.size, preparation.compiles, resumed=True)
        if call.model.core.closed:  # a swap has waited for it as long as it may
            raise ApiError(503, "the model has been replaced")
        if isinstance(preparation.outcome, ApiError):
            raise preparation.outcome.copy()
        assert preparation.outcome
        return preparation.outcome


class _Preparation:
    """The work on a request that is done in the lanes."""

    def __init__(self, ticket: Ticket, size: int) -> None:
        self.size = size
        self.compiles = False
        self.body: Any = None  # from `parse` until `begin`
        self.outcome: Exchange | ApiError | None = None  # from `finish` on
        self._job: Job | None = None  # from `begin` until `finish`
        self._ticket = ticket
        self._body_memory = 0

    def parse(self, route: Post[Any], data: bytearray) -> None:
        self.body = parse(data, route.body, self._ticket)
        data.clear()
        self._body_memory = self._ticket.memory

    def begin(self, route: Post[Any], call: Call) -> Whole | Stream | PooledJob | Json:
        """Gives the whole answer, texts to embed or rerank, or else the writer of a job.

        So that bodies do not pile up, the job is finished here too, unless it waits for a model or another lane.
        """
        job = route.handle(self.body, call)
        self.body = None
        if not isinstance(job, Job):
            return job
        self._job = job
        self._ticket.set_sequences(sum(request.n for request in job.requests))
        body_size = self.size
        self.size = max(body_size, *map(preparing.stored_characters, job.requests))
        self.compiles = any(map(preparing.compiles, job.requests))
        changes_lane = self.compiles or body_size <= LARGE_BYTES < self.size
        if call.resident and not changes_lane:
            self.finish(call)
        return job.writer

    def finish(self, call: Call) -> None:
        job = self._job
        self._job = None
        assert job and call.resident
        try:
            choices = preparing.prepare(call.model, job.requests, self._ticket, job.cache_salt, call.listed.adapter)
        except Exception as error:
            self.outcome = while_preparing(error)
            return
        self._ticket.give_back_memory(self._body_memory)
        self.outcome = Exchange(job.writer, self._ticket, choices, job.at_once, call.resident.stepper)

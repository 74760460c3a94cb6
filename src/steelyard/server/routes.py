"""The routes, and who may use them."""

import asyncio
import hmac
import time
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from steelyard.server import bodies, limits
from steelyard.server.chat import chat
from steelyard.server.completions import completion
from steelyard.server.errors import ApiError, as_openai_errors
from steelyard.server.exchange import Exchange, Json
from steelyard.server.host import Host
from steelyard.server.reading import parse, receive
from steelyard.server.resident import Resident
from steelyard.server.status import Status

Body = TypeVar("Body", bound=bodies.Generating)

_SHELL = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def application(host: Host) -> web.Application:
    routes = _Routes(host)
    app = web.Application(middlewares=[as_openai_errors, routes.guard], client_max_size=limits.BODY_BYTES + 1)
    app.add_routes(
        [
            web.post("/v1/chat/completions", partial(routes.generate, bodies.Chat, chat)),
            web.post("/v1/completions", partial(routes.generate, bodies.Completion, completion)),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
            web.get("/plan", routes.plan),
            *([web.post("/admin/model", routes.swap)] if host.settings.swappable else []),
            *(web.get(path, _shell) for path in _SHELL),
        ]
    )
    return app


async def _shell(request: web.Request) -> web.Response:
    name, kind = _SHELL[request.path]
    text = resources.files(__package__).joinpath("page", name).read_text("utf-8")
    return web.Response(text=text, content_type=kind, headers={"Content-Security-Policy": _POLICY})


def _check_name(name: str, resident: Resident) -> None:
    if name and name != resident.name:
        raise ApiError(
            404, f"this server has the model {resident.name!r}, not {name!r:.80}", "model", "model_not_found"
        )


class _Routes:
    def __init__(self, host: Host) -> None:
        self._host, self._status, self._since = host, Status(host), int(time.time())

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or request.path in _SHELL:
            return await handler(request)
        if key := self._host.settings.api_key:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if not hmac.compare_digest(ascii(given.strip()), ascii(key)) or scheme.lower() != "bearer":
                raise ApiError(401, "give this server's key, as 'Authorization: Bearer KEY'", code="invalid_api_key")
        elif request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and request.method == "POST":
            # Any page that the user visits can make their browser post to loopback.
            raise ApiError(403, "without --api-key, the pages of other sites may not use this server")
        return await handler(request)

    async def generate(
        self, kind: type[Body], begin: Callable[[Resident, Body], Exchange], request: web.Request
    ) -> web.StreamResponse:
        def prepare(resident: Resident, data: bytes) -> Exchange:
            body = parse(data, kind)
            _check_name(body.model, resident)
            return begin(resident, body)

        host, status, arrived, outcome = self._host, self._status, time.monotonic(), "refused"
        host.exchanges += 1
        try:
            data = await receive(request)
            with host.preparing() as resident:
                exchange = await asyncio.to_thread(prepare, resident, data)
            if resident.runner.closed:
                raise ApiError(503, host.unavailable or "the model has been replaced")
            outcome = "failed"
            with host.stepper.running([choice.generation for choice in exchange.choices]) as ready:
                response = await exchange.respond(
                    request, ready, lambda: status.first_token.observe(time.monotonic() - arrived)
                )
            outcome = exchange.outcome
            status.duration.observe(time.monotonic() - arrived)
            return response
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            host.exchanges -= 1
            status.requests.labels(outcome).inc()

    def _card(self) -> Json:
        resident = self._host.resident
        card = {"id": resident.name, "object": "model", "created": self._since, "owned_by": "steelyard"}
        return card | {"max_model_len": resident.plan.context}

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: web.Request) -> web.Response:
        _check_name(request.match_info["name"], self._host.resident)
        return web.json_response(self._card())

    async def health(self, request: web.Request) -> web.Response:
        """It needs no key, so it says no more than this."""
        well = not (self._host.unavailable or self._host.resident.runner.failure)
        return web.json_response({"status": "ok" if well else "unavailable"}, status=200 if well else 503)

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._status.exposition(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def plan(self, request: web.Request) -> web.Response:
        resident = self._host.resident
        return web.json_response({"model": resident.name, "plan": resident.plan.as_dict(), "live": self._status.live()})

    async def swap(self, request: web.Request) -> web.Response:
        await self._host.swap(parse(await receive(request), bodies.Swap).model)
        return await self.plan(request)

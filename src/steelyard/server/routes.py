"""The routes, who may use them, and which API's shape their errors take."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from steelyard.server.access import Client
from steelyard.server.apis import anthropic, ollama, openai, responses, retrieval, tokenizer
from steelyard.server.apis.api import Api, Post
from steelyard.server.apis.fields import Fields
from steelyard.server.connections import tell_connection
from steelyard.server.dispatch import Dispatcher
from steelyard.server.errors import ApiError, while_preparing
from steelyard.server.lanes import Lanes
from steelyard.server.listing import ListedModel
from steelyard.server.model_manager import ModelManager
from steelyard.server.page_files import PAGE_FILES, page_file
from steelyard.server.quota import Ticket
from steelyard.server.reading import parse, receive
from steelyard.server.record import RECORD
from steelyard.server.request_log import log_request, note_status
from steelyard.server.status import Status

# The first also shapes the errors of the server's own routes.
APIS: Sequence[Callable[[Collection[Client]], Api]] = [
    openai.api,
    responses.api,
    retrieval.api,
    tokenizer.api,
    anthropic.api,
    ollama.api,
]

_POLLED = ("/health", "/metrics", "/plan")
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class _Swap(Fields):
    model: str


def application(host: ModelManager) -> web.Application:
    routes = _Routes(host)
    app = web.Application(middlewares=[tell_connection, log_request, routes.shape_errors, routes.guard])
    app.on_response_prepare.append(host.settings.access.add_cors_headers)
    app.on_response_prepare.append(note_status)
    routes.add_apis(app.router)
    app.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
            web.get("/plan", routes.plan),
            *(web.get(path, page_file) for path in PAGE_FILES),
            *([web.post("/admin/model", routes.swap)] if host.swappable else []),
        ]
    )
    return app


class _Routes:
    def __init__(self, host: ModelManager) -> None:
        self._host = host
        self._access = host.settings.access
        self._status = Status(host)
        self._lanes = Lanes()
        self._apis = [make(self._access.clients) for make in APIS]
        self._key_headers = [name for api in self._apis for name in api.key_headers]
        self._owners: dict[web.AbstractRoute, Api] = {}

    def add_apis(self, router: web.UrlDispatcher) -> None:
        dispatcher = Dispatcher(self._host, self._status, self._lanes)
        for api in self._apis:
            for route in api.routes:
                if isinstance(route, Post):
                    methods = ["POST"]
                    serve = partial(dispatcher.post, route)
                else:
                    methods = ["GET", "HEAD"] if route.method == "GET" else [route.method]
                    serve = partial(dispatcher.get, route)
                for method in methods:
                    self._owners[router.add_route(method, route.path, partial(self._identified, serve))] = api

    async def _identified(
        self, serve: Callable[[web.Request, Client], Awaitable[web.StreamResponse]], request: web.Request
    ) -> web.StreamResponse:
        return await serve(request, self._client(request))

    def _client(self, request: web.Request) -> Client:
        return self._access.identify(request, self._key_headers)

    @web.middleware
    async def shape_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPError as error:
            failure = ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        except Exception as error:
            failure = while_preparing(error)
        request[RECORD].error = failure
        by_prefix = (api for api in self._apis if request.path.startswith(tuple(api.prefixes)))
        api = self._owners.get(request.match_info.route) or next(by_prefix, self._apis[0])
        return web.json_response(api.error(failure), status=failure.status, headers=_ERROR_HEADERS.get(failure.status))

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[RECORD].is_routine = request.path in _POLLED or request.path in PAGE_FILES
        self._access.check_site(request)
        if (preflight := self._access.preflight(request)) is not None:
            return preflight
        if request.path != "/health" and request.path not in PAGE_FILES:
            self._client(request)
        return await handler(request)

    async def health(self, request: web.Request) -> web.Response:
        """It needs no key, so it says no more than this."""
        well = self._host.is_well
        return web.json_response({"status": "ok" if well else "unavailable"}, status=200 if well else 503)

    async def metrics(self, request: web.Request) -> web.Response:
        exposition = self._status.exposition(self._client(request))
        return web.Response(body=exposition, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def plan(self, request: web.Request) -> web.Response:
        return self._figures(self._host.find(request.query.get("model", "")).base, self._client(request))

    def _figures(self, model: ListedModel, client: Client) -> web.Response:
        loaded = self._host.loaded
        figures = {
            "model": model.name,
            "plan": model.plan,
            "live": self._status.live(client, model),
            "loaded": [each.name for each in loaded],
            "loaded_bytes": sum(each.planned_bytes for each in loaded),
        }
        return web.json_response(figures)

    async def swap(self, request: web.Request) -> web.Response:
        client = self._client(request)
        await self._host.swap(await self._model_asked(request, client))
        return self._figures(self._host.first, client)

    async def _model_asked(self, request: web.Request, client: Client) -> str:
        if not client.is_operator:
            raise ApiError(403, "where there are several keys, only that of --admin-key may swap the model")
        with Ticket(self._host.quotas, client) as ticket:
            data = await receive(request, ticket)
            body = await self._lanes.run(partial(parse, data, _Swap, ticket), client, len(data))
        return body.model

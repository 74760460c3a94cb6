"""The routes of ollama's API."""

from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

from steelyard.chat.request import ChatRequest, CompletionRequest
from steelyard.server.access import Client
from steelyard.server.apis.api import Api, Call, Get, Job, Need, Post, model_to, only_listed
from steelyard.server.apis.ollama import bodies, cards, embeddings
from steelyard.server.apis.ollama.context import Context
from steelyard.server.apis.ollama.errors import error_body
from steelyard.server.apis.ollama.requests import chat_request, generate_request
from steelyard.server.apis.ollama.writers import Reply, StreamedReply, WholeReply
from steelyard.server.apis.writers import Json
from steelyard.server.errors import ApiError
from steelyard.server.listing import ListedModel
from steelyard.server.model_manager import ModelManager

VERSION = "0.15.0"  # of ollama, whose features clients then expect: thinking, logprobs, Responses and Messages

_MANAGES = "this server does not manage models; use `steelyard pull` or `steelyard rm`, and start it again"


def api(clients: Collection[Client]) -> Api:
    manage = partial(_refuse, _MANAGES)
    routes: list[Post[Any] | Get] = [
        Post("/api/chat", bodies.Chat, _chat, needs=_needs),
        Post("/api/generate", bodies.Generate, _generate, choose=_generating, needs=_needs),
        Post("/api/embed", embeddings.Embed, embeddings.embed, choose=model_to("embed")),
        Post("/api/embeddings", embeddings.EmbedOne, embeddings.embed_one, choose=model_to("embed")),
        Post("/api/show", bodies.Show, _show, generates=False, choose=_shown, needs=only_listed),
        Get("/api/tags", lambda call: {"models": list(map(cards.listed, call.models.named))}),
        Get("/api/ps", lambda call: {"models": list(map(cards.running, call.models.loaded))}),
        Get("/api/version", lambda call: {"version": VERSION}),
        *(Get(f"/api/{name}", manage, "POST") for name in ("pull", "push", "create", "copy", "blobs/{digest}")),
        Get("/api/delete", manage, "DELETE"),
    ]
    return Api(routes, error_body, prefixes=["/api/"])


def _generating(body: bodies.Generate, models: ModelManager) -> ListedModel:
    """An empty request loads or unloads a model of any kind."""
    return models.find(body.model) if body.is_empty else models.find_for("generate", body.model)


def _needs(body: bodies.Chat | bodies.Generate) -> Need:
    """A request with nothing to answer loads its model, or is `ollama stop`."""
    if not body.is_empty:
        return "listed"
    return "unloaded" if body.asks_to_unload else "loaded"


def _residence(call: Call) -> Json:
    return {"done": True, "done_reason": "load" if call.models.is_loaded(call.listed) else "unload"}


def _chat(body: bodies.Chat, call: Call) -> Job | Json:
    reply = Reply(body.model or call.listed.name, call, is_chat=True)
    if body.is_empty:
        return reply.part() | _residence(call)
    return _job(chat_request(body), reply, body)


def _generate(body: bodies.Generate, call: Call) -> Job | Json:
    name = body.model or call.listed.name
    if body.is_empty:
        return Reply(name, call, is_chat=False).part() | _residence(call)
    request = generate_request(body)
    context = Context(request.messages, call.ticket) if isinstance(request, ChatRequest) else None
    return _job(request, Reply(name, call, is_chat=False, context=context), body)


def _job(request: ChatRequest | CompletionRequest, reply: Reply, body: bodies.Generating) -> Job:
    return Job(request, StreamedReply(reply) if body.stream else WholeReply(reply), body.cache_salt)


def _shown(body: bodies.Show, models: ModelManager) -> ListedModel:
    return models.find(body.model or body.name)


def _show(body: bodies.Show, call: Call) -> Json:
    return cards.shown(call.listed)


def _refuse(reason: str, call: Call) -> NoReturn:
    raise ApiError(501, reason)

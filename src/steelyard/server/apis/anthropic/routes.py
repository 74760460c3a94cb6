"""The routes of Anthropic's API."""

from collections.abc import Collection

from steelyard.server.access import Client
from steelyard.server.apis.anthropic import bodies
from steelyard.server.apis.anthropic.errors import error_body
from steelyard.server.apis.anthropic.request import chat_request
from steelyard.server.apis.anthropic.writers import StreamedMessage, WholeMessage
from steelyard.server.apis.api import Api, Call, Job, Post, only_listed
from steelyard.server.apis.fields import ignore
from steelyard.server.apis.writers import Json
from steelyard.server.listing import ListedModel
from steelyard.server.model_manager import ModelManager


def api(clients: Collection[Client]) -> Api:
    routes = [
        Post("/v1/messages", bodies.Messages, _create, choose=_choose, needs=only_listed),
        Post("/v1/messages/count_tokens", bodies.Messages, _count_tokens, generates=False, choose=_choose),
    ]
    return Api(routes, error_body, key_headers=["x-api-key"], prefixes=["/v1/messages"])


def _create(body: bodies.Messages, call: Call) -> Job:
    writer = StreamedMessage if body.stream else WholeMessage
    return Job(chat_request(body), writer(call.listed.name, body, call.ticket), body.cache_salt)


def _count_tokens(body: bodies.Messages, call: Call) -> Json:
    return {"input_tokens": len(call.prompt_ids(chat_request(body), body.cache_salt))}


def _choose(body: bodies.Messages, models: ModelManager) -> ListedModel:
    """Agents ask for Anthropic's own models for small tasks and subagents. The reply names the one that answered."""
    if body.model.startswith("claude-") and not any(body.model in model.names for model in models.named):
        ignore("model name", body.model)
        return models.find_for("generate", "")
    return models.find_for("generate", body.model)

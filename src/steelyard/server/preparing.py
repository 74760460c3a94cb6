"""From requests to their choices, by way of the chat layer, with all of the memory paid for before it is used."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from steelyard.chat.choice import Choice
from steelyard.chat.constraints import is_constrained
from steelyard.chat.layer import Meter
from steelyard.chat.request import ChatRequest, CompletionRequest
from steelyard.engine.generation import RequestGroup
from steelyard.engine.sampling import GenerationConfig
from steelyard.server import bounded_json
from steelyard.server.quota import SLOT_BYTES, TOKEN_BYTES, Ticket
from steelyard.server.served_model import ServedModel

Request = ChatRequest | CompletionRequest

_BIAS_BYTES = 100
_CHOICE_BYTES = 16 << 10  # of a choice's own objects, its grammar's mask among them


def compiles(request: Request) -> bool:
    """Whether preparing a request may wait for a grammar."""
    return is_constrained(request) if isinstance(request, ChatRequest) else request.constraint is not None


def stored_characters(request: Request) -> int:
    """The length of a chat's messages, which is more than its body's where an API has stored the earlier turns."""
    messages = request.messages if isinstance(request, ChatRequest) else ()
    arguments = sum(len(call.arguments) for message in messages for call in message.tool_calls)
    return arguments + sum(len(message.content) + len(message.reasoning) for message in messages)


def prepare(
    model: ServedModel, requests: Sequence[Request], ticket: Ticket, cache_salt: str, adapter: int
) -> list[list[Choice]]:
    """The choices of each request. They share one prefix cache, and one turn in the scheduler."""
    sequences = sum(request.n for request in requests)
    group = RequestGroup(sequences, ticket.client, ticket.client.cache_salt(cache_salt), adapter)
    choices = []
    for request in requests:
        meter = _Paying(ticket, request)
        if isinstance(request, ChatRequest):
            _pay_for_tools(request, ticket)
            choices.append(model.chat.chat(model.core, request, group, meter))
        else:
            choices.append(model.chat.complete(model.core, request, group, meter))
    return choices


def prompt_ids(model: ServedModel, request: Request, ticket: Ticket, cache_salt: str, most_tokens: int) -> list[int]:
    with _Paying(ticket, request).rendering():
        ids = model.chat.prompt_ids(request, ticket.client.cache_salt(cache_salt), most_tokens=most_tokens)
    ticket.take_memory(len(ids) * TOKEN_BYTES)
    return ids


def _pay_for_tools(request: ChatRequest, ticket: Ticket) -> None:
    """The parsers of a reply keep the tools' schemas after the rest of the body is gone."""
    census = bounded_json.Census("tools")
    census.add(",".join(json.dumps(tool.parameters) for tool in request.tools))
    ticket.take_memory(census.memory)


class _Paying(Meter):
    def __init__(self, ticket: Ticket, request: Request) -> None:
        self._ticket = ticket
        self._messages = request.messages if isinstance(request, ChatRequest) else ()

    @contextmanager
    def rendering(self) -> Iterator[None]:
        """The arguments of earlier calls are JSON within strings, which the body's own census did not count."""
        census = bounded_json.Census("the text of the tool calls' arguments")
        for message in self._messages:
            for call in message.tool_calls:
                census.add(call.arguments)
        with self._ticket.borrowing():
            self._ticket.take_memory(census.memory)
            yield

    def hold_prompt(self, num_tokens: int, num_choices: int) -> None:
        self._ticket.take_memory(num_tokens * TOKEN_BYTES + num_choices * (num_tokens * SLOT_BYTES + _CHOICE_BYTES))

    def hold_image(self, nbytes: int) -> None:
        self._ticket.take_memory(nbytes)

    def hold_config(self, config: GenerationConfig) -> None:
        self._ticket.take_memory(len(config.logit_bias) * _BIAS_BYTES + sum(map(sys.getsizeof, config.stops)))

    def check_wanted(self) -> None:
        self._ticket.check_wanted()

"""From the bodies of `/api/chat` and `/api/generate` to the chat layer's requests."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence

from steelyard.chat.request import ChatRequest, CompletionRequest, Image, Message, Tool, ToolCall
from steelyard.server import limits
from steelyard.server.apis.fields import ignore, tools_image
from steelyard.server.apis.ollama import bodies
from steelyard.server.apis.ollama.context import messages_of
from steelyard.server.errors import ApiError

_BARE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # the Go template by which clients ask for no template


def chat_request(body: bodies.Chat) -> ChatRequest:
    """A last message of the assistant's is the start of its reply."""
    messages = _conversation(body.messages)
    if messages[-1:] == [Message("assistant")]:
        messages.pop()
    if not messages:
        raise ApiError(400, "messages: they are all empty", "messages")
    if body.system and messages[0].role != "system":
        messages.insert(0, Message("system", body.system))
    return _chat(body, messages, _tools(body.tools))


def generate_request(body: bodies.Generate) -> ChatRequest | CompletionRequest:
    if body.template and not _BARE_PROMPT.fullmatch(body.template):
        advice = "use raw for a prompt that is already formatted, or start the server with --chat-template"
        raise ApiError(400, f"template is not supported, since it is written for Go; {advice}", "template")
    if body.raw or body.template or body.suffix:
        return _completion(body)
    messages = messages_of(body.context, limits.MESSAGES)
    if body.system:
        messages = [Message("system", body.system), *(each for each in messages if each.role != "system")]
    return _chat(body, [*messages, Message.of_parts("user", [*_images(body.images, "images"), body.prompt])], [])


def _images(given: Sequence[object], place: str) -> list[Image]:
    if not all(isinstance(each, str) for each in given):
        raise ApiError(400, f"{place} must be a list of strings in base64", place)
    return [Image.from_base64(str(each), f"{place}[{at}]") for at, each in enumerate(given)]


def _chat(body: bodies.Generating, messages: list[Message], tools: list[Tool]) -> ChatRequest:
    return ChatRequest(
        messages=tuple(messages),
        tools=tuple(tools),
        constraint=body.answer,
        reasoning_effort=body.think,
        continue_last=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        sampling=body.sampling,
        top_logprobs=body.scored,
    )


def _completion(body: bodies.Generate) -> CompletionRequest:
    for name in ("system", "context", "images"):
        if getattr(body, name):
            raise ApiError(400, f"{name} needs the chat template, so it cannot go with raw, template or suffix", name)
    return CompletionRequest(
        prompt=body.prompt,
        suffix=body.suffix,
        constraint=body.answer,
        sampling=body.sampling,
        top_logprobs=body.scored,
    )


def _tools(given: Sequence[bodies.Tool]) -> list[Tool]:
    tools = []
    for at, tool in enumerate(given):
        if function := tool.function:
            tools.append(Tool(function.name, function.description, function.parameters))
        elif tool.type == "function":
            raise ApiError(400, f"tools[{at}] has no function", f"tools[{at}]")
        else:
            ignore("hosted tool", tool.type)
    return tools


class _Unanswered:
    """The calls of one turn that have no result yet. Most clients say which they answer only by its tool's name."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self._answered: set[str] = set()
        self._ids: defaultdict[str, deque[str]] = defaultdict(deque)  # by name, and all of them under ""
        self._all = {call.id for call in calls}
        for call in calls:
            self._ids[call.name].append(call.id)
            self._ids[""].append(call.id)

    def answer(self, call_id: str, name: str) -> str:
        """The id of the call that a result answers: the one that it gives, or else the first that fits."""
        waiting = self._ids[name]
        while waiting and waiting[0] in self._answered:
            waiting.popleft()
        if waiting and call_id not in self._all:
            call_id = waiting[0]
        self._answered.add(call_id)
        return call_id


def _conversation(given: Sequence[bodies.Message]) -> list[Message]:
    messages = []
    unanswered = _Unanswered([])
    thoughts: list[str] = []
    for at, message in enumerate(given):
        if message.role == "tool":
            name = message.tool_name or message.name
            call_id = unanswered.answer(message.tool_call_id, name) or f"call_{at}"
            shown = [tools_image(each, f"messages[{at}].images") for each in message.images]
            parts = [message.content + "\n\n" * bool(message.content and shown), *shown]
            messages.append(Message.of_parts("tool", parts, name=name, tool_call_id=call_id))
        elif message.images:
            role = "assistant" if message.role == "thinking" else message.role
            images = _images(message.images, f"messages[{at}].images")
            messages.append(Message.of_parts(role, [*images, message.content]))
        elif message.role == "thinking":
            thoughts.append(message.content)
        elif message.role == "assistant":
            calls = tuple(_call(call, f"call_{at}_{index}") for index, call in enumerate(message.tool_calls))
            unanswered = _Unanswered(calls)
            reasoning = message.thinking or "".join(thoughts)
            thoughts.clear()
            messages.append(Message("assistant", message.content, reasoning=reasoning, tool_calls=calls))
        else:
            messages.append(Message(message.role, message.content))
    return messages


def _call(call: bodies.ToolCall, id_by_place: str) -> ToolCall:
    """An id by its place in the chat is the same in every turn, which keeps the prompt cached."""
    arguments = json.dumps(call.function.arguments, ensure_ascii=False)
    return ToolCall(call.id or id_by_place, call.function.name, arguments)

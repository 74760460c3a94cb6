"""Has a template write a chat, in the template's own dialect."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Any, NamedTuple

from steelyard.chat.prompt.arrange import arrange
from steelyard.chat.prompt.dialect import Dialect
from steelyard.chat.prompt.pictures import as_parts
from steelyard.chat.prompt.shield import SEAM, Shield
from steelyard.chat.prompt.tools import Json, described, listing, parsed_arguments
from steelyard.chat.request import IMAGE_MARK, Message, Tool, ToolCall
from steelyard.chat.styles import Span, Style, fill
from steelyard.text.limits import Budget
from steelyard.text.template import ChatTemplate

# A call's name carries the number of the text to splice in before it, between two of these.
_SPLICE = f"7{SEAM[::-1]}"


@dataclass(frozen=True)
class Setting:
    """All that a rendering depends on besides the messages. Like them, it is shielded."""

    tools: Sequence[Tool]
    variables: Mapping[str, Any]
    budget: Budget
    now: datetime


class Rendering(NamedTuple):
    text: str
    chat: list[Message]  # as it was arranged for the template


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    style: Style
    dialect: Dialect
    shield: Shield  # for the arguments of calls, which can be shielded only once it is known how they are written

    def render(self, messages: Sequence[Message], setting: Setting) -> Rendering:
        variables: Json = {}
        tools = [described(tool, self.dialect.bare_schemas) for tool in setting.tools]
        if tools and self.dialect.tools.startswith("system"):
            in_text = self.dialect.tools == "system text" and self.style.calls
            messages = with_system_text(messages, listing(tools, in_text) if in_text else "")
        elif tools and self.dialect.tools != "functions":
            variables[self.dialect.tools] = tools
        if self.dialect.tools == "functions":
            variables = {"functions": _functions(tools), "datetime": f"{setting.now:%b %d %Y}"}

        preambles: list[str] = []
        arranged = arrange(self._with_ids(messages), self.dialect)
        chat = [self._message(message, preambles) for message in arranged]
        if tools and self.dialect.tools == "system key":
            chat[0]["tools"] = _functions(tools)
        text = self.template.render(chat, {**variables, **setting.variables}, setting.budget, setting.now)
        return Rendering(self._spliced(text, preambles) if preambles else text, arranged)

    def _with_ids(self, messages: Sequence[Message]) -> list[Message]:
        """Each call has an id of the form that the template wants, and its results have the same."""
        numbers = count()
        ids: dict[str, str] = {}
        chat = []
        for message in messages:
            if message.tool_calls:
                calls = tuple(self._renamed(message.tool_calls, numbers))
                ids = {given.id: call.id for given, call in zip(message.tool_calls, calls, strict=True)}
                if len(ids) < len(calls):  # only their order tells the results apart
                    ids = dict.fromkeys(ids, "")
                chat.append(message if calls == message.tool_calls else replace(message, tool_calls=calls))
            elif (given := message.tool_call_id) and ids.get(given) != given:
                chat.append(replace(message, tool_call_id=ids[given] if given in ids else self._short(given)))
            else:
                chat.append(message)
        return chat

    def _renamed(self, calls: Sequence[ToolCall], numbers: Iterator[int]) -> Iterator[ToolCall]:
        are_distinct = len({call.id for call in calls}) == len(calls)
        for call, number in zip(calls, numbers, strict=False):
            given = call.id if call.id and are_distinct else f"call_{number}"
            id = fill(self.style.prompt_id, id=self._short(given), name=call.name, index=str(number))
            yield ToolCall(id, call.name, call.arguments)

    def _short(self, id: str) -> str:
        if self.style.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", id):
            return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]
        return id

    def _message(self, message: Message, preambles: list[str]) -> Json:
        given: Json = {"role": message.role, "content": message.content}
        if message.name:
            given["name"] = message.name
        if message.tool_calls and not self.dialect.calls and self.style.calls:
            written = self.style.calls.write([self._to_write(call) for call in message.tool_calls])
            given["content"] = self._preamble(message.content, gap="\n") + written
        elif message.tool_calls:
            given["tool_calls"] = [self._call(call) for call in message.tool_calls]
            if self.dialect.preamble == "spliced" and message.content.strip():
                given["tool_calls"][0]["function"]["name"] = (
                    f"{_SPLICE}{len(preambles)}{_SPLICE}{message.tool_calls[0].name}"
                )
                given["content"] = ""
                preambles.append(self._preamble(message.content))
            if self.dialect.null_content:
                given["content"] = given["content"] or None
        if message.role == "assistant":
            given |= self._reasoning(message.reasoning, given["content"])
        if message.tool_call_id:
            given["tool_call_id"] = message.tool_call_id
        if isinstance(content := given["content"], str) and (self.dialect.parts or IMAGE_MARK in content):
            given["content"] = as_parts(content)
        return given

    def _reasoning(self, reasoning: str, content: str | None) -> Json:
        key = self.dialect.reasoning
        if not reasoning:
            return {key: ""} if self.dialect.needs_reasoning else {}
        if key == "parts":
            return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content or ""}]}
        if key == "inline" and (span := self.style.thinking):
            return {"content": f"{span.opening}\n{reasoning.strip()}\n{span.closing}\n{content or ''}"}
        return {key: reasoning}

    def _preamble(self, text: str, gap: str = "") -> str:
        span = self.style.preamble or Span()
        return span.opening + text + (span.closing or gap) if text else ""

    def _call(self, call: ToolCall) -> Json:
        return {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": self._arguments(call)}}

    def _arguments(self, call: ToolCall) -> Json | str:
        if self.dialect.arguments == "text":
            return self.shield.text(call.arguments or "{}")
        parsed = parsed_arguments(call.arguments)
        if parsed is None and self.dialect.broken_arguments:
            return self.shield.text(call.arguments)
        shielded: Json = self.shield.value({"arguments": call.arguments} if parsed is None else parsed)
        return shielded

    def _to_write(self, call: ToolCall) -> ToolCall:
        """A call whose arguments are safe for the style to write. If it writes them as JSON, they are the model's."""
        if self.style.calls and not self.style.calls.parameters:
            return replace(call, arguments=self.shield.text(call.arguments or "{}"))
        parsed = parsed_arguments(call.arguments)
        arguments = self.shield.value({"arguments": call.arguments} if parsed is None else parsed)
        return replace(call, arguments=json.dumps(arguments))

    def _spliced(self, text: str, preambles: list[str]) -> str:
        numbered = rf"{_SPLICE}(\d+?){_SPLICE}"
        text = re.sub(f"({self.dialect.call_lead}){numbered}", lambda found: preambles[int(found[2])] + found[1], text)
        return re.sub(numbered, "", text)  # where a result repeats the name


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    """A chat that starts with a system message, which ends with `text`."""
    if messages[0].role != "system":
        return [Message("system", text), *messages]
    return [replace(messages[0], content="\n\n".join(filter(None, (messages[0].content, text)))), *messages[1:]]


def _functions(tools: Sequence[Json]) -> str:
    return json.dumps([tool["function"] for tool in tools], ensure_ascii=False)

"""From items to a chat's messages. An assistant's reasoning, text and calls are items apart, and one message."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from steelyard.chat.request import Image, Message, ToolCall
from steelyard.server.apis.fields import tools_image
from steelyard.server.apis.openai.custom_tools import custom_arguments
from steelyard.server.apis.responses.items import (
    CallItem,
    CallOutput,
    CustomCall,
    FunctionCall,
    ImagePart,
    Item,
    MessageItem,
    Part,
    ReasoningItem,
    text_of,
)
from steelyard.server.apis.responses.tools import flat_name
from steelyard.server.errors import ApiError


@dataclass
class _Turn:
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


def messages_of(instructions: str, items: Iterable[Item]) -> tuple[Message, ...]:
    chat = _Chat()
    if instructions:
        chat.messages.append(Message("system", instructions))
    for item in items:
        chat.add(item)
    chat.end_turn()
    return tuple(chat.messages)


class _Chat:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._turn = _Turn()
        self._called: dict[str, str] = {}  # the tool's name, by the call's id
        self._cut_off: set[str] = set()  # calls that never ran, which a model must not learn from

    def add(self, item: Item) -> None:
        match item:
            case ReasoningItem():
                self._open_turn().reasoning.append(item.text)
            case MessageItem(role="assistant") if not any(isinstance(part, ImagePart) for part in item.content):
                self._open_turn().texts.append(text_of(item.content))
            case MessageItem():
                self.end_turn()
                parts = _parts(item.content, Image.from_base64)
                self.messages.append(Message.of_parts("system" if item.role == "developer" else item.role, parts))
            case CallItem(status="incomplete"):
                self._cut_off.add(item.call_id)
            case FunctionCall():
                self._add_call(item, item.arguments)
            case CustomCall():
                self._add_call(item, custom_arguments(item.input))
            case CallOutput() if item.call_id not in self._cut_off:
                self.end_turn()
                self.messages.append(self._result(item))

    def end_turn(self) -> None:
        turn = self._turn
        if turn.texts or turn.calls:
            text = "".join(turn.texts)
            reasoning = "".join(turn.reasoning)
            self.messages.append(Message("assistant", text, reasoning=reasoning, tool_calls=tuple(turn.calls)))
        self._turn = _Turn()

    def _open_turn(self) -> _Turn:
        """The turn that more reasoning or text belongs to. One with calls lasts until their results."""
        if self._turn.texts and not self._turn.calls:
            self.end_turn()
        return self._turn

    def _add_call(self, item: CallItem, arguments: str) -> None:
        name = flat_name(item.name, item.namespace)
        self._called[item.call_id] = name
        self._cut_off.discard(item.call_id)
        self._turn.calls.append(ToolCall(item.call_id, name, arguments))

    def _result(self, item: CallOutput) -> Message:
        parts = _parts(item.output, tools_image)
        if item.call_id is None:
            return Message.of_parts("tool", parts, name=flat_name(item.name or "", item.namespace))
        if item.call_id not in self._called:
            message = f"No tool call found for function call output with call_id {item.call_id:.80}."
            raise ApiError(400, message, "input")
        return Message.of_parts("tool", parts, name=self._called[item.call_id], tool_call_id=item.call_id)


def _parts(given: Sequence[Part | ImagePart], read: Callable[[str, str], Image | str]) -> list[Image | str]:
    return [part.text if isinstance(part, Part) else read(part.image_url, "input") for part in given]

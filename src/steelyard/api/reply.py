"""Replies as the Python API gives them: piece by piece, and whole."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from steelyard.chat.choice import Choice
from steelyard.chat.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Text,
    TokenLogprobs,
    Usage,
)
from steelyard.chat.request import Message, ToolCall
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.outputs import DraftStats, RequestOutput


@dataclass(frozen=True)
class Reply:
    """A finished reply. Two are equal if the model wrote the same for the same prompt."""

    text: str | None  # the answer, without reasoning or calls. None without a tokenizer
    token_ids: list[int]  # of all that the model wrote, with the end-of-text token or those of a stop string
    prompt_token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    reasoning: str
    tool_calls: list[ToolCall] = field(compare=False)  # those that the model finished. Their ids are random
    logprobs: list[TokenLogprobs] | None = field(compare=False)
    usage: Usage = field(compare=False)
    message: dict[str, Any] = field(compare=False, repr=False)  # the assistant's turn, for a chat's history
    draft: DraftStats | None = field(compare=False)


class Piece(str):
    """The answer's next text, which is empty while the model reasons or calls a tool."""

    token_ids: list[int]  # since the last piece
    events: list[Event]
    choice: int  # which of `n` replies it belongs to
    finish_reason: str | None  # on a reply's last piece only
    reply: Reply | None  # likewise


class ReplyBuilder:
    """Makes pieces of one choice's outputs, and at the end its whole `reply`, whose message begins with `start`."""

    def __init__(self, loaded: LoadedModel, choice: Choice, index: int, start: Message, is_scored: bool) -> None:
        self.choice = choice
        self.generation = choice.generation
        self.reply: Reply | None = None
        self._loaded = loaded
        self._index = index
        self._is_scored = is_scored
        self._start = start
        self._events: list[Event] = []

    def add(self, events: list[Event]) -> None:
        self._events += events
        if self.choice.finish:
            self.reply = self._whole(self.choice.finish)
            self._events = []

    def piece(self, output: RequestOutput, events: list[Event]) -> Piece:
        """The piece for an output whose events have been added."""
        piece = Piece("".join([event.text for event in events if isinstance(event, Text)]))
        piece.token_ids = [token.id for token in output.tokens]
        piece.events = events
        piece.choice = self._index
        piece.finish_reason = self.reply.finish_reason if self.reply else None
        piece.reply = self.reply
        return piece

    def _whole(self, finish: Finish) -> Reply:
        events = self._events
        text = "".join(event.text for event in events if isinstance(event, Text))
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        calls = _whole_calls(events)
        return Reply(
            text=text if self._loaded.text_processor.tokenizer else None,
            token_ids=self.generation.token_ids[: self.choice.num_tokens],
            prompt_token_ids=self.generation.prompt_token_ids,
            finish_reason=finish.reason,
            reasoning=reasoning,
            tool_calls=calls,
            logprobs=[event for event in events if isinstance(event, TokenLogprobs)] if self._is_scored else None,
            usage=finish.usage,
            message=_message(self._start.content + text, self._start.reasoning + reasoning, calls),
            draft=self.generation.draft_stats if self._loaded.core.speculates else None,
        )


def _whole_calls(events: list[Event]) -> list[ToolCall]:
    starts: dict[int, CallStart] = {}
    arguments: defaultdict[int, list[str]] = defaultdict(list)
    calls = []
    for event in events:
        match event:
            case CallStart(index):
                starts[index] = event
            case CallArguments(index, text):
                arguments[index].append(text)
            case CallEnd(index):
                calls.append(ToolCall(starts[index].id, starts[index].name, "".join(arguments[index])))
    return calls


def _message(content: str, reasoning: str, calls: list[ToolCall]) -> dict[str, Any]:
    """A message in OpenAI's form, which is plain JSON."""
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message

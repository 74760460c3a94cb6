"""From Anthropic's turns of blocks to the chat layer's messages."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, NoReturn

from steelyard.chat.request import Image, Message, ToolCall
from steelyard.server.apis.anthropic import blocks, bodies
from steelyard.server.apis.anthropic.signatures import omitted_reasoning
from steelyard.server.apis.fields import ignore, left_out, tools_image
from steelyard.server.errors import ApiError

# Claude Code starts its system prompt with this line. It can change with each request, so it would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SEPARATOR = "\n\n"


class _Placed(NamedTuple):
    block: blocks.Block
    place: str  # in the body, for a refusal


def conversation(body: bodies.Messages) -> list[Message]:
    """The messages of a body. Turns of one role that follow each other are one turn, as they are for Anthropic."""
    messages = _system(_placed(body.system, "system"))
    for role, run in groupby(_shown(body.messages), lambda shown: shown[1].role):
        turn = [each for at, message in run for each in _placed(message.content, f"messages[{at}].content")]
        messages += _TURNS[role](turn)
    return messages


def _shown(messages: Sequence[bodies.Message]) -> Iterator[tuple[int, bodies.Message]]:
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
    for at, message in enumerate(messages):
        is_cleared = message.role == "system" and message.clear_at == "next_user_message" and at < last_user
        if not is_cleared:
            yield at, message


def _placed(content: Sequence[blocks.Block], place: str) -> list[_Placed]:
    return [_Placed(block, f"{place}[{at}]") for at, block in enumerate(content)]


def _system(turn: list[_Placed]) -> list[Message]:
    texts = (_text(each) for each in turn if not isinstance(each.block, blocks.ToolChange))
    content = _joined(_BILLING_LINE.sub("", text) for text in texts)
    return [Message("system", content)] if content else []


def _user(turn: list[_Placed]) -> list[Message]:
    """A message for each tool's result, and then one for all that is said beside them."""
    results = [_result(block, place) for block, place in turn if isinstance(block, blocks.ToolResult)]
    read = _beside_results if results else _users_part
    said = Message.of_parts(
        "user", (read(it) for it in turn if not isinstance(it.block, blocks.ToolResult)), _SEPARATOR
    )
    return [*results, said] if said.content or not results else results


def _result(result: blocks.ToolResult, place: str) -> Message:
    parts = map(_tools_part, _placed(result.content, f"{place}.content"))
    message = Message.of_parts("tool", parts, _SEPARATOR, tool_call_id=result.tool_use_id)
    has_failed = result.is_error or result.status == "failed"
    if has_failed and message.content[:5].lower() != "error":  # a template has no other way to say so
        return replace(message, content=f"Error: {message.content}")
    return message


def _assistant(turn: list[_Placed]) -> list[Message]:
    """Its blocks are pieces of what a model wrote, so nothing is put between them."""
    texts, thoughts, calls = [], [], []
    for each in turn:
        match block := each.block:
            case blocks.Thinking():
                thoughts.append(block.thinking or omitted_reasoning(block.signature))
            case blocks.ToolUse():
                calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
            case _:
                texts.append(_text(each))
    return [Message("assistant", "".join(texts), reasoning="".join(thoughts), tool_calls=tuple(calls))]


_TURNS = {"system": _system, "user": _user, "assistant": _assistant}


def _text(placed: _Placed) -> str:
    match block := placed.block:
        case blocks.Text():
            return block.text
        case blocks.Compaction():
            return block.content
        case blocks.SearchResult():
            return "\n".join([block.title, block.source, *(part.text for part in block.content)])
        case blocks.ToolReference():
            return f"The tool {block.tool_name} is available."
        case blocks.Opaque():
            ignore("content block", block.type)
            return ""
        case blocks.Attachment():
            _refuse(placed, "is not supported: only text is, and a user's images as base64")
        case _:
            _refuse(placed, "cannot be in this place")


def _users_part(placed: _Placed) -> str | Image:
    block = placed.block
    if isinstance(block, blocks.Attachment) and block.type == "image" and block.base64:
        return Image.from_base64(block.base64, placed.place)
    return _text(placed)


def _tools_part(placed: _Placed) -> str | Image:
    """The model is told of what it cannot read. A refusal would end an agent's session, which resends its history."""
    block = placed.block
    if not isinstance(block, blocks.Attachment):
        return _text(placed)
    return tools_image(block.base64, placed.place) if block.type == "image" else left_out(block.type)


def _beside_results(placed: _Placed) -> str | Image:
    """Claude Code puts a PDF that a tool has read beside the tool's result, or its pages as images."""
    part = _tools_part(placed)
    return replace(part, from_tool=True) if isinstance(part, Image) else part


def _refuse(placed: _Placed, reason: str) -> NoReturn:
    raise ApiError(400, f"{placed.place}: a block of type {placed.block.type} {reason}", placed.place)


def _joined(texts: Iterable[str]) -> str:
    return _SEPARATOR.join(text for text in texts if text)

"""Carries a chat's images through its template.

A message has a mark in its text for each image. Marks are numbered, so that they survive the rearranging of a chat.
The template is given them as parts of a message's content, writes its placeholder for each, and that is then replaced.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from steelyard.chat.prompt.tools import Json
from steelyard.chat.request import IMAGE_MARK, Image, Message
from steelyard.errors import BadUsage

_NUMBERED = re.compile(f"{IMAGE_MARK}([0-9]{{4}})")


def numbered(messages: Sequence[Message]) -> tuple[list[Message], list[Image]]:
    """The chat with each mark numbered, and its images. Those of tools move to a user's turn after the results."""
    numbers = count()
    chat = []
    moved = ""
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        content = message.content
        if message.images:
            content = re.sub(IMAGE_MARK, lambda _: f"{IMAGE_MARK}{next(numbers):04}", content)
        if message.role == "tool":
            moved += "".join(found[0] for found in _NUMBERED.finditer(content))
            content = _NUMBERED.sub("[an image, which follows]", content)
        chat.append(replace(message, content=content, images=()))
        if moved and not (following and following.role == "tool"):
            chat.append(Message("user", moved))
            moved = ""
    return chat, [image for message in messages for image in message.images]


def as_parts(content: str) -> list[Json]:
    pieces = _NUMBERED.split(content)  # text and numbers by turns
    parts = ({"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in enumerate(pieces))
    return [part for part in parts if part.get("text") != ""] or [{"type": "text", "text": ""}]


def shown_order(chat: Sequence[Message]) -> list[int]:
    """The numbers of the images of an arranged chat."""
    return [int(number) for message in chat for number in _NUMBERED.findall(message.content)]


def expanded(text: str, placeholder: str, texts: Sequence[str], positions: Sequence[int]) -> tuple[str, list[int]]:
    """A rendering with each placeholder replaced by its image's text, and where some of its positions then are."""
    starts = [found.start() for found in re.finditer(re.escape(placeholder), text)]
    if len(starts) != len(texts):
        raise BadUsage(f"this model's chat template writes {len(starts)} of the chat's {len(texts)} images")

    def growths(position: int) -> Iterator[int]:
        return (len(new) - len(placeholder) for start, new in zip(starts, texts, strict=True) if start < position)

    between = text.split(placeholder)
    whole = "".join(before + new for before, new in zip(between, [*texts, ""], strict=True))
    return whole, [position + sum(growths(position)) for position in positions]

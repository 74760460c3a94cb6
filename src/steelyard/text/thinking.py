"""Where a reply's reasoning begins and ends."""

from typing import NamedTuple

from steelyard.text.template import ChatTemplate

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
MARKS = tuple(tag for pair in _TAGS for tag in pair)


class Thinking(NamedTuple):
    opening: str  # empty where the prompt has opened it
    closing: str


def thinking_after(prompt: str, template: ChatTemplate) -> Thinking | None:
    """None where the model does not reason, or the prompt has closed its thought for it."""
    end = prompt[-64:].rstrip()
    for opening, closing in _TAGS:
        if template.mentions(opening) or template.mentions(closing):
            return None if end.endswith(closing) else Thinking("" if end.endswith(opening) else opening, closing)
    return None

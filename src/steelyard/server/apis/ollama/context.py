"""The `context` of `/api/generate`: a conversation as a list of integers, which a client sends back unread.

Each message is its role's mark, and then its text's code points. Token ids would not do: the next prompt is rendered
from the messages, so that the template decides what a later turn sees, and what a user wrote stays text.
"""

import sys
from collections.abc import Sequence

from steelyard.chat.request import IMAGE_MARK, Message, Role
from steelyard.server.errors import ApiError
from steelyard.server.quota import Ticket
from steelyard.server.spool import SpooledList

_ROLES: dict[int, Role] = {sys.maxunicode + 1: "system", sys.maxunicode + 2: "user", sys.maxunicode + 3: "assistant"}
_MARKS = {role: mark for mark, role in _ROLES.items()}
_SLICE = 4096  # characters that are encoded at once


class Context(SpooledList):
    """The context that a reply ends with. The reply's text is added as it comes."""

    def __init__(self, messages: Sequence[Message], ticket: Ticket) -> None:
        super().__init__(ticket)
        for message in [*messages, Message("assistant")]:
            self.extend([_MARKS[message.role]])
            self.add_text(message.content.replace(IMAGE_MARK, ""))  # as in ollama, it holds no images

    def add_text(self, text: str) -> None:
        for start in range(0, len(text), _SLICE):
            self.extend(list(map(ord, text[start : start + _SLICE])))


def messages_of(context: Sequence[int], most: int) -> list[Message]:
    """The messages of a context, which is refused if they are more than `most`."""
    if not context:
        return []
    if context[0] not in _ROLES or min(context) < 0 or max(context) > max(_ROLES):
        raise ApiError(400, "context must be one that this server gave with an earlier reply", "context")
    starts = [at for at, value in enumerate(context) if value in _ROLES]
    if len(starts) > most:
        raise ApiError(400, f"context holds {len(starts):,} messages, and the limit is {most:,}", "context")
    spans = zip(starts, [*starts[1:], len(context)], strict=True)
    return [Message(_ROLES[context[start]], "".join(map(chr, context[start + 1 : end]))) for start, end in spans]

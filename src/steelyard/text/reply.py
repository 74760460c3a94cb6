"""Splits a streamed chat reply into reasoning, answer and tool calls. How the text is cut changes nothing."""

import json
import re
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple

from steelyard.text.call_styles import CallStyle, tagged_arguments
from steelyard.text.stops import start_of_partial
from steelyard.text.thinking import Thinking

Kind = Literal["reasoning", "content", "call", "arguments"]
Reading = Generator[None, None, Any]  # yields when it needs more text

_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class Delta(NamedTuple):
    kind: Kind
    text: str  # of a call, the function's name


class ReplyReader:
    """`functions` has each tool's parameters by name. What turns out to be no call is content."""

    def __init__(
        self,
        thinking: Thinking | None = None,
        style: CallStyle | None = None,
        functions: Mapping[str, Mapping[str, Any]] | None = None,
        one_call: bool = False,
        json_answer: bool = False,
    ) -> None:
        self.calls = 0
        self.over = False  # nothing more is wanted of the model
        self._style, self._functions, self._one_call = style, functions or {}, one_call
        self._text, self._ended = "", False
        self._deltas: list[Delta] = []
        self._reading = self._reply(thinking, json_answer)

    def push(self, text: str, last: bool = False) -> list[Delta]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _reply(self, thinking: Thinking | None, json_answer: bool) -> Reading:
        if thinking and (yield from self._starts_with(thinking.opening)):
            yield from self._skip_space()
            yield from self._until(thinking.closing, "reasoning")
            yield from self._skip_space()
        style = self._style
        if json_answer:
            yield from self._skip_space()
            if style and not (yield from self._starts_with(style.marker, consume=False)):
                style = None  # a marker in one of its strings is text
        if style and style.marker:
            while (space := (yield from self._until(style.marker, "content"))) is not None:
                yield from self._calls(style, space + style.marker)
        elif style and (yield from self._starts_with("{", consume=False)):
            yield from self._calls(style, "")
        while True:
            self._emit("content", self._take(len(self._text)))
            yield

    def _calls(self, style: CallStyle, marker: str) -> Reading:
        """After a marker: one call, or as many as follow each other without one."""
        if not (yield from self._call(style)):
            return self._emit("content", marker)
        while True:
            self.over = self._one_call
            while self.over:
                yield
            # What follows a call is held until the next one, since only then is its end certain.
            following = style.marker if style.marker and not style.around else "{"
            while following not in self._text and not self._ended:
                yield
            tail = re.match(style.tail_pattern, self._text)
            self._text = self._text[tail.end() if tail else 0 :].lstrip()
            if following != "{" or not (yield from self._call(style)):
                return None

    def _call(self, style: CallStyle) -> Reading:
        """False, with nothing consumed, if the text is no call."""
        nesting = _Nesting()
        while not (head := re.match(style.head_pattern, self._text)):
            if self._ended or (not style.tagged and nesting.end_in(self._text)):
                return self._call_in_any_order(style)
            yield
        if not style.marker and head[1] not in self._functions:
            return False
        self._take(head.end())
        self._open(head[1])
        if style.tagged:
            while "</function>" not in self._text and not self._ended:
                yield
            body, _, self._text = self._text.partition("</function>")
            self._emit("arguments", tagged_arguments(body, self._functions.get(head[1], {})))
            return True
        nesting, sent = _Nesting(), 0
        while not (end := nesting.end_in(self._text)) and not self._ended:
            self._emit("arguments", self._text[sent:])
            sent = len(self._text)
            yield
        self._emit("arguments", self._take(end or len(self._text))[sent:])
        return True

    def _call_in_any_order(self, style: CallStyle) -> bool:
        """A whole object, whose keys were not in the order that lets a call be streamed."""
        try:
            call, end = json.JSONDecoder().raw_decode(self._text, len(self._text) - len(self._text.lstrip("[ \n")))
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        if not isinstance(name, str) or not (style.marker or name in self._functions):
            return False
        self._take(end)
        self._open(name)
        self._emit("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        return True

    def _open(self, name: str) -> None:
        self.calls += 1
        self._deltas.append(Delta("call", name))

    def _until(self, mark: str, kind: Kind) -> Reading:
        """Emit up to `mark`, and consume it. Returns the space before it, which is not emitted; or None at the end."""
        while (found := self._text.find(mark)) < 0:
            if self._ended:
                return self._emit(kind, self._take(len(self._text)))
            self._emit(kind, self._take(len(self._text[: start_of_partial(self._text, mark)].rstrip())))
            yield
        before = self._take(found + len(mark))[:found]
        self._emit(kind, before.rstrip())
        return before[len(before.rstrip()) :]

    def _starts_with(self, mark: str, consume: bool = True) -> Reading:
        while len(text := self._text.lstrip()) < len(mark) and mark.startswith(text) and not self._ended:
            yield
        if consume and text.startswith(mark):
            self._text = text[len(mark) :]
        return text.startswith(mark)

    def _skip_space(self) -> Reading:
        while not self._text.strip() and not self._ended:
            yield
        self._text = self._text.lstrip()

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._deltas.append(Delta(kind, text))


class _Nesting:
    """Finds where the first JSON object of a growing text ends, reading each character once."""

    def __init__(self) -> None:
        self._read, self._depth, self._quoted = 0, 0, False

    def end_in(self, text: str) -> int | None:
        start, self._read = self._read, len(text)
        for found in _JSON_SYNTAX.finditer(text, start):
            if found[0] == "\\":  # what it escapes is still to come
                self._read = found.start()
            elif found[0] == '"':
                self._quoted = not self._quoted
            elif found[0] in "{}" and not self._quoted:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return found.end()
        return None

"""Finds a template's dialect by having it write small chats, once."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from steelyard.chat.prompt.marks import Marks
from steelyard.chat.prompt.prefixes import shared_start
from steelyard.chat.prompt.renderer import Renderer, Setting
from steelyard.chat.request import Message, Tool, ToolCall
from steelyard.errors import Refused
from steelyard.text.limits import Budget
from steelyard.text.template import Stopped

SECONDS = 2.0  # of CPU time, for all the probes of one kind

SYSTEM = Message("system", "x")
USER = Message("user", "x")
REPLY = Message("assistant", "x")
CALL = Message("assistant", tool_calls=(ToolCall("call00001", "tool", "{}"),))
RESULT = Message("tool", "x", tool_call_id="call00001")
_KEY = {"type": "string", "description": "A key."}
TOOL = Tool("qtoolxqz", "A tool.", {"type": "object", "properties": {"key": _KEY}, "required": ["key"]})

_THOUGHT = "qthoughtxqz"
_NAME = "qnamexqz"
_TWO_CALLS = replace(CALL, tool_calls=(*CALL.tool_calls, ToolCall("call00002", "tool", "{}")))
_BROKEN_CALL = replace(CALL, tool_calls=(ToolCall("call00001", "tool", "x"),))
_LOOP = (USER, CALL, RESULT, CALL, RESULT, REPLY, USER)
_BARE_TOOLS = (
    replace(TOOL, parameters={}),
    replace(
        TOOL, parameters={"type": "object", "properties": {"a": {}, "b": {"type": "array"}, "c": {"type": "object"}}}
    ),
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "think", "tool_plan")


def probed(renderer: Renderer, has_tools: bool) -> Renderer:
    """A renderer with the dialect of its template. Each question builds on the answers before it."""
    probe = _Probe(renderer, has_tools)
    probe.ask([USER], {"tools": "functions"}, {"parts": True}, with_tools=False)
    probe.ask([USER, REPLY, USER], {"needs_reasoning": True}, with_tools=False)
    probe.ask([SYSTEM, USER], {"system": False}, with_tools=False)
    if has_tools:
        probe.ask([USER], *({"tools": place} for place in ("xml_tools", "system key", "system text")))
        probe.ask_about_schemas()
    probe.ask([USER, USER, REPLY, REPLY, USER], {"repeats": False})
    probe.ask([SYSTEM, SYSTEM, USER], {"several_systems": False})
    probe.ask([SYSTEM], {"lone_system": False})
    probe.ask([SYSTEM, USER, REPLY, SYSTEM, USER, REPLY, USER, SYSTEM], {"later_system": False})
    probe.ask([REPLY, USER], {"assistant_first": False})
    probe.ask([USER, Message("assistant"), USER], {"empty_reply": False})
    probe.ask([replace(SYSTEM, name=_NAME), USER], {"system_name": False}, shows=_NAME)
    probe.ask([replace(USER, name=_NAME)], {"user_name": False}, shows=_NAME)
    probe.ask(
        [USER, replace(REPLY, name="x"), USER, replace(REPLY, name=_NAME), USER], {"assistant_name": False}, shows=_NAME
    )

    forms: list[dict[str, Any]] = [{}, {"arguments": "text"}, {"null_content": True}, {"calls": False}]
    probe.ask(_LOOP, *forms[1:], *(form | {"results": False} for form in forms))
    probe.ask_about_later_calls()
    if has_tools:
        probe.ask([SYSTEM, USER, CALL, RESULT], {"system": False})
    probe.ask([USER, _TWO_CALLS, RESULT, replace(RESULT, tool_call_id="call00002")], {"parallel_calls": False})
    probe.ask([USER, _BROKEN_CALL, RESULT], {"broken_arguments": False})
    probe.ask([USER, CALL, RESULT, USER], {"user_after_result": False})
    probe.ask([USER, REPLY, RESULT], {"lone_results": False})
    probe.ask([USER, CALL, RESULT, SYSTEM], {"later_system": False})
    probe.ask_about_preambles()
    probe.ask_about_reasoning()
    return probe.renderer


def try_to_render(renderer: Renderer, messages: list[Message], setting: Setting) -> str | None:
    try:
        return renderer.render(messages, setting).text
    except Stopped:
        raise
    except Refused:
        return None


class _Probe:
    def __init__(self, renderer: Renderer, has_tools: bool) -> None:
        self.renderer = renderer
        self._setting = Setting([TOOL] if has_tools else [], {}, Budget(SECONDS), datetime.now())

    def ask(self, chat: Sequence[Message], *changes: dict[str, Any], shows: str = "", with_tools: bool = True) -> bool:
        """Adopt the first of some changes with which a chat is written in full, unless it already is."""
        setting = self._setting if with_tools else replace(self._setting, tools=[])
        for change in ({}, *changes):
            renderer = replace(self.renderer, dialect=replace(self.renderer.dialect, **change))
            marks = Marks()
            text = try_to_render(renderer, marks.chat(chat), setting)
            if text is None or marks.first_lost(text) or not marks.are_in_order(text):
                continue
            is_python = "{'key': 'q" in text  # the template expected text, and printed an object
            if shows in text and all(tool.name in text for tool in setting.tools) and not is_python:
                self.renderer = renderer
                return True
        return False

    def ask_about_schemas(self) -> None:
        if try_to_render(self.renderer, [USER], replace(self._setting, tools=_BARE_TOOLS)) is None:
            self._adopt(bare_schemas=False)

    def _adopt(self, **change: Any) -> None:
        self.renderer = replace(self.renderer, dialect=replace(self.renderer.dialect, **change))

    def ask_about_later_calls(self) -> None:
        """DeepSeek's templates open only the first call of a chat, and write any later one as if it were part of it."""
        calls = self.renderer.style.calls
        if calls is None or not calls.marker:
            return
        texts = (try_to_render(self.renderer, [USER, *[CALL, RESULT] * steps], self._setting) for steps in range(3))
        none, one, two = ((text or "").count(calls.marker) for text in texts)
        if none < one == two:
            self._adopt(calls=False)

    def ask_about_preambles(self) -> None:
        chat = [USER, *[replace(CALL, content="x"), RESULT] * 2, REPLY, USER]
        changes: list[dict[str, Any]] = [{"preamble": "turn"}]
        style = self.renderer.style
        if (lead := self._call_lead()) and style.preamble and style.calls and style.calls.marker:
            changes.insert(0, {"preamble": "spliced", "call_lead": lead})
        self.ask(chat, *changes)

    def _call_lead(self) -> str:
        call = replace(CALL, tool_calls=(ToolCall("call00001", _NAME, "{}"),))
        calling = try_to_render(self.renderer, [USER, call, RESULT], self._setting) or ""
        answering = try_to_render(self.renderer, [USER, REPLY], self._setting) or ""
        lead, name, _ = calling[len(shared_start(calling, answering)) :].partition(_NAME)
        return re.escape(lead).replace("call00001", r"[^\n]{1,256}?") if name else ""

    def ask_about_reasoning(self) -> None:
        """Most templates keep reasoning only within a loop of calls, and some only in the last message."""
        strings = self.renderer.template.compiled(bool(self._setting.tools)).strings
        self._setting = replace(self._setting, variables={"enable_thinking": True})
        places = [*_REASONING_KEYS, *["parts"] * ("thinking" in strings), *["inline"] * self._repeats_thoughts()]
        changes = [{"reasoning": place} for place in places]
        if not self.ask([USER, replace(CALL, reasoning=_THOUGHT), RESULT], *changes, shows=_THOUGHT):
            self.ask([USER, replace(REPLY, reasoning=_THOUGHT), USER], *changes, shows=_THOUGHT)

    def _repeats_thoughts(self) -> bool:
        """Whether a past reply with a thought in its content is written just as the model wrote it."""
        thinking = self.renderer.style.thinking
        if thinking is None:
            return False
        reply = f"{thinking.opening}\n{_THOUGHT}\n{thinking.closing}\nx"
        prompt = try_to_render(self.renderer, [USER], self._setting) or ""
        later = try_to_render(self.renderer, [USER, replace(REPLY, content=reply), USER], self._setting) or ""
        return later.startswith(prompt + reply)

"""Builds the prompts of one model.

request -> shield its text -> arrange it for the template -> render -> check for losses -> tokenize
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from steelyard.chat.images import ImageProcessor
from steelyard.chat.prompt.clock import Clock
from steelyard.chat.prompt.effort import Asking
from steelyard.chat.prompt.encoder import Encoder
from steelyard.chat.prompt.losses import first_lost
from steelyard.chat.prompt.pictures import expanded, numbered, shown_order
from steelyard.chat.prompt.prefill import continued
from steelyard.chat.prompt.profile import Profile
from steelyard.chat.prompt.renderer import Renderer, Rendering, Setting
from steelyard.chat.prompt.replay import shielded_message, shielded_tool
from steelyard.chat.prompt.shield import Shield, without_seams
from steelyard.chat.request import ChatRequest, Image, Message, Tool
from steelyard.chat.styles import Style, style_of
from steelyard.errors import BadUsage
from steelyard.models.vision.common import Frame
from steelyard.text.template import budget_for
from steelyard.text.tokenizer import Tokenizer

_TAIL_CHARACTERS = 256


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # The end of its text, which tells a parser where the reply starts: in a thought, say. It holds all of a message
    # that is continued. A marker that the request only spelled is broken up here, so that no parser takes it for one.
    tail: str
    branch_points: tuple[int, ...] = ()  # lengths of the prefixes at which later turns are likely to part from it
    images: tuple[tuple[Image, Frame], ...] = ()  # in the order in which it shows them


class PromptBuilder:
    """Turns chat requests into prompts. Any thread may use it. The first chat has the template probed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._clock = Clock()
        self._profiles: dict[bool, Profile] = {}
        self._probing = threading.Lock()

    @cached_property
    def style(self) -> Style:
        return style_of(self._tokenizer.template)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._tokenizer)

    def build(
        self,
        request: ChatRequest,
        context: int | None = None,
        cache_salt: bytes = b"",
        processor: ImageProcessor | None = None,
    ) -> Prompt:
        """A prompt longer than `context` is refused. Only requests with one `cache_salt` share tokenized text.

        A chat with images needs a `processor`.
        """
        _check(request)
        images: list[Image] = []
        if processor:
            chat, images = numbered(request.messages)
            request = replace(request, messages=tuple(chat))
        tools = self._shown_tools(request)
        profile = self._profile(bool(tools))
        shield = profile.renderer.shield.for_request()
        renderer = replace(profile.renderer, shield=shield)
        asking = profile.asking(request.reasoning_effort)
        variables = {**asking.variables, **shield.variables(request.template_variables)}
        now = self._clock.time_for(request.messages, cache_salt, datetime.now())
        setting = Setting([shielded_tool(tool, shield) for tool in tools], variables, budget_for(request.messages), now)
        messages = self._shielded(request, shield)
        start = messages.pop() if request.continue_last else None

        renderer, rendering = _render_whole(renderer, messages, setting, asking)
        text = rendering.text
        tail_start = len(text) - _TAIL_CHARACTERS
        if start and (start.content or start.reasoning):
            text = continued(text, renderer, messages, start, setting)
            tail_start = len(text) - len(start.content) - len(start.reasoning) - _TAIL_CHARACTERS

        branches = profile.branches(request.reasoning_effort, request.template_variables, cache_salt)
        positions = sorted(branches.positions(text, messages, rendering.chat))
        tail = text[max(0, tail_start) :]
        shown: tuple[tuple[Image, Frame], ...] = ()
        if processor:
            shown = tuple((images[number], processor.frame(images[number])) for number in shown_order(rendering.chat))
            text, positions = expanded(text, processor.placeholder, [frame.text for _, frame in shown], positions)
        ids, points = self.encoder.encode(text, context, cache_salt, positions)
        if not ids:
            raise BadUsage("the prompt is empty")
        return Prompt(ids, tail, tuple(sorted(set(points) - {0})), shown)

    def _shown_tools(self, request: ChatRequest) -> Sequence[Tool]:
        if self.style.calls or not request.tools:
            return request.tools
        if request.tool_choice.mode == "none":
            return ()
        raise BadUsage(
            "tools are not supported: this model's chat template has no known way to call one", field="tools"
        )

    def _shielded(self, request: ChatRequest, shield: Shield) -> list[Message]:
        # With tools, a call that the model wrote came back as a call, so a tag in the content is only text.
        may_call_in_text = [not request.tools] * len(request.messages)
        may_call_in_text[-1] |= request.continue_last
        thinking = None if self.style.channels else self.style.thinking  # no client ever sees a channel's tokens
        return [
            shielded_message(message, shield, thinking, may_call)
            for message, may_call in zip(request.messages, may_call_in_text, strict=True)
        ]

    def _profile(self, has_tools: bool) -> Profile:
        with self._probing:
            if has_tools not in self._profiles:
                self._profiles[has_tools] = Profile(self._tokenizer, self.style, has_tools)
            return self._profiles[has_tools]


def _check(request: ChatRequest) -> None:
    if not request.messages:
        raise BadUsage("a chat must have at least one message")
    if taken := request.template_variables.keys() & {"messages", "tools"}:
        raise BadUsage(f"a template's variables cannot set {min(taken)}", field="template_variables")
    if request.continue_last:
        last = request.messages[-1]
        if last.role != "assistant" or last.tool_calls or len(request.messages) == 1:
            raise BadUsage("to be continued, the last message must be the assistant's, follow another and make no call")


def _render_whole(
    renderer: Renderer, messages: list[Message], setting: Setting, asking: Asking
) -> tuple[Renderer, Rendering]:
    """A chat's rendering and its renderer, which is one that asks less of the template if the first loses text."""
    plainest = replace(renderer.dialect, system=False, repeats=False, parallel_calls=False, lone_results=False)
    reasons = []
    for each in (renderer, replace(renderer, dialect=plainest)):
        try:
            rendering = asking.render(each, messages, setting)
            lost = first_lost(rendering, each, messages, setting)
        except BadUsage as error:
            reasons.append(without_seams(str(error)))  # a template may quote the chat
            continue
        if lost is None:
            return each, rendering
        reasons.append(f"this model's chat template would drop {lost}")
    raise BadUsage(reasons[0])

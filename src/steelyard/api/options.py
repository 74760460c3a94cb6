"""The keywords of `generate` and `stream`, and the request that they make of a prompt."""

import os
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Literal, cast, get_args

from steelyard.api.messages import is_message, read_messages, read_schema, read_tool_choice, read_tools
from steelyard.backends.step import MAX_TOP_LOGPROBS
from steelyard.chat.request import (
    ChatRequest,
    CompletionRequest,
    Constraint,
    Effort,
    Grammar,
    JsonSchema,
    OneOf,
    Regex,
)
from steelyard.engine.sampling import SamplingOptions
from steelyard.errors import BadUsage

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_MOST_CHOICES = 4096
_CONSTRAINTS = ("schema", "regex", "one_of", "grammar")
_EFFORT_OF_SWITCH: dict[bool | None, Effort | None] = {None: None, False: "none", True: "medium"}
_OTHER_NAMES = {
    "response_format": "schema",
    "enable_thinking": "thinking",
    "chat_template_kwargs": "template_variables",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}


AdapterChoice = str | os.PathLike[str] | Literal[False] | None  # one that `load` was given; False for the base model


class ChatOptions(SamplingOptions, total=False):
    """The keywords of `generate` and `stream`, but for `n`. None always means the default."""

    schema: Any  # a JSON Schema, or a pydantic class
    regex: str | None
    one_of: Sequence[str] | None
    grammar: str | None  # in GBNF or Lark
    logprobs: bool | None
    top_logprobs: int | None
    adapter: AdapterChoice

    suffix: str | None  # for a raw prompt only

    # For chat messages only
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: Effort | None
    template_variables: Mapping[str, Any] | None
    continue_final_message: bool | None


_KEYWORDS = list(ChatOptions.__annotations__)
_CHAT_ONLY = _KEYWORDS[_KEYWORDS.index("tools") :]


class UnknownKeyword(BadUsage, TypeError):
    """A keyword that `generate` and `stream` do not have."""


def read_request(prompt: Any, options: Mapping[str, Any], n: int | None = None) -> ChatRequest | CompletionRequest:
    """The request for a chat if the prompt is a list of messages, and else for a raw completion."""
    _check_keywords(options)
    given = {name: value for name, value in options.items() if value is not None}
    sampling = cast(SamplingOptions, {name: given[name] for name in SamplingOptions.__annotations__ if name in given})
    num_choices = 1 if n is None else _count("n", n, 1, _MOST_CHOICES)
    if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping):
        prompt = list(prompt)

    if not (isinstance(prompt, list) and prompt and is_message(prompt[0])):
        if unused := [name for name in _CHAT_ONLY if name in given]:
            raise BadUsage(f"{unused[0]} needs chat messages, such as [{{'role': 'user', 'content': ...}}]")
        return CompletionRequest(
            prompt,
            suffix=_typed(given, "suffix", str, ""),
            constraint=_constraint(given),
            sampling=sampling,
            n=num_choices,
            top_logprobs=_top_logprobs(given),
        )
    if "suffix" in given:
        raise BadUsage("suffix needs a text prompt, and not chat messages")
    return ChatRequest(
        read_messages(prompt),
        tools=read_tools(given.get("tools")),
        tool_choice=read_tool_choice(given.get("tool_choice"), _typed(given, "parallel_tool_calls", bool, True)),
        constraint=_constraint(given),
        reasoning_effort=_effort(given),
        continue_last=_typed(given, "continue_final_message", bool, False),
        template_variables=_template_variables(given),
        sampling=sampling,
        n=num_choices,
        top_logprobs=_top_logprobs(given),
    )


def adapter_number(choice: AdapterChoice, loaded: Sequence[str]) -> int | None:
    """As `RequestGroup` has it."""
    if choice is None:
        return None
    if choice is False:
        return 0
    if not isinstance(choice, str | os.PathLike) or os.fspath(choice) not in loaded:
        known = ", ".join(loaded) or "none"
        raise BadUsage(f"adapter is {choice!r:.200}; it must be False, or one of those that were loaded: {known}")
    return 1 + loaded.index(os.fspath(choice))


def _check_keywords(options: Iterable[str]) -> None:
    for name in options:
        if name not in _KEYWORDS:
            meant = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name, _KEYWORDS, 1)
            advice = f"; did you mean {meant[0]!r}?" if meant else ""
            raise UnknownKeyword(f"unexpected keyword argument {name!r}{advice}")


def _constraint(given: Mapping[str, Any]) -> Constraint | None:
    names = [name for name in _CONSTRAINTS if name in given]
    if len(names) > 1:
        raise BadUsage(f"give only one of {' and '.join(names)}")
    if "schema" in given:
        return JsonSchema(read_schema(given["schema"], "schema"))
    if "regex" in given:
        return Regex(_typed(given, "regex", str))
    if "grammar" in given:
        return Grammar(_typed(given, "grammar", str))
    if "one_of" in given:
        texts = given["one_of"]
        if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
            raise BadUsage(f"one_of is {texts!r:.60}; it must be a list of one or more strings")
        return OneOf(tuple(texts))
    return None


def _effort(given: Mapping[str, Any]) -> Effort | None:
    thinking = _typed(given, "thinking", bool)
    effort: Effort | None = given.get("reasoning_effort")
    if effort is None:
        return _EFFORT_OF_SWITCH[thinking]
    if effort not in get_args(Effort):
        raise BadUsage(f"reasoning_effort is {effort!r:.40}; it must be one of {', '.join(get_args(Effort))}")
    if thinking == (effort == "none"):
        raise BadUsage(f"thinking is {'on' if thinking else 'off'}, and the reasoning effort is {effort!r}")
    return effort


def _template_variables(given: Mapping[str, Any]) -> Mapping[str, Any]:
    variables: Mapping[str, Any] = _typed(given, "template_variables", Mapping, {})
    if not all(isinstance(name, str) for name in variables):
        raise BadUsage("the keys of template_variables must be the variables' names")
    return variables


def _top_logprobs(given: Mapping[str, Any]) -> int | None:
    logprobs = _typed(given, "logprobs", bool)
    if "top_logprobs" not in given:
        return 0 if logprobs else None
    if logprobs is False:
        raise BadUsage("top_logprobs does not go with logprobs=False")
    return _count("top_logprobs", given["top_logprobs"], 0, MAX_TOP_LOGPROBS)


def _typed(given: Mapping[str, Any], name: str, kind: type, default: object = None) -> Any:
    if name in given and not isinstance(given[name], kind):
        raise BadUsage(f"{name} is {given[name]!r:.60}; it must be a {kind.__name__}")
    return given.get(name, default)


def _count(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise BadUsage(f"{name} is {value!r:.40}; it must be a whole number from {least} to {most:,}")
    return int(value)

"""A chat request in no API's words. Each wire format, `run` and the Python API translate into it."""

import base64
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from steelyard.engine.sampling import SamplingOptions
from steelyard.errors import BadUsage

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

IMAGE_MARK = f"6{secrets.randbelow(10**18):018}5"  # stands for an image in a text; random, so that no text holds it

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_ELSEWHERE = re.compile(r"[^.:]{0,255}[.:]")  # a URL or a file's name; base64 has neither mark


@dataclass(frozen=True)
class Image:
    """The bytes of an image's file."""

    data: bytes = field(repr=False)
    place: str  # where the request has it, for a refusal
    from_tool: bool = False  # though it is in a user's message

    @classmethod
    def from_base64(cls, text: str, place: str) -> Self:
        """Read a data URL, or bare base64. Any other URL is refused: nothing is ever fetched."""
        prefix = _DATA_URL.match(text)
        if not prefix and _ELSEWHERE.match(text):
            raise cls(b"", place).refusal(
                "no URL is fetched and no path is read; send its bytes, as data:image/png;base64,..."
            )
        try:
            return cls(base64.b64decode(text[prefix.end() if prefix else 0 :] + "=="), place)  # padding may be absent
        except ValueError:
            raise cls(b"", place).refusal("it is not base64") from None

    def refusal(self, reason: str) -> BadUsage:
        return BadUsage(f"{self.place}: the image cannot be used: {reason}", field=self.place)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    name: str = ""  # of the speaker, or of the tool that gave this result
    reasoning: str = ""  # an assistant's
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    tool_call_id: str = ""  # the call that a tool's message answers
    images: tuple[Image, ...] = ()  # one for each `IMAGE_MARK` in the content

    @classmethod
    def of_parts(cls, role: Role, parts: Iterable[str | Image], separator: str = "", **others: Any) -> Self:
        """A message of texts and images. `separator` goes between neighbouring texts."""
        pieces: list[str] = []
        images = []
        for part in filter(None, parts):
            if isinstance(part, Image):
                images.append(part)
            elif pieces and pieces[-1] != IMAGE_MARK:
                pieces.append(separator)
            pieces.append(IMAGE_MARK if isinstance(part, Image) else part)
        return cls(role, "".join(pieces), images=tuple(images), **others)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False  # whether a grammar holds its arguments to `parameters`


@dataclass(frozen=True)
class ToolChoice:
    """What a reply may call. The prompt shows every tool whatever this says, so that it stays cached."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # None is all of the tools
    parallel: bool = True  # whether one reply may make several calls


@dataclass(frozen=True)
class JsonSchema:
    schema: Mapping[str, Any]


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class OneOf:
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Grammar:
    source: str  # in GBNF or Lark


Constraint = JsonSchema | Regex | OneOf | Grammar


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    constraint: Constraint | None = None  # on the answer; reasoning stays free
    reasoning_effort: Effort | None = None  # None is the template's default
    continue_last: bool = False  # the last message is the start of the assistant's reply
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions())
    ignore_eos: bool = False
    n: int = 1
    top_logprobs: int | None = None  # 0 gives each token's own log-probability alone, and None gives none


@dataclass(frozen=True)
class CompletionRequest:
    """A raw prompt, which no chat template touches."""

    prompt: str | Sequence[int]
    suffix: str = ""  # the text after the reply, for a model that fills in the middle
    constraint: Constraint | None = None
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions())
    ignore_eos: bool = False
    n: int = 1
    top_logprobs: int | None = None
    prompt_logprobs: bool = False  # score the prompt's tokens too, in `Generation.prompt_logprobs`

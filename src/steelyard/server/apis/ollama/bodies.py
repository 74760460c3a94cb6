"""The bodies of requests to ollama's API."""

import re
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field

from steelyard.chat.request import Constraint, Effort, JsonSchema, Role
from steelyard.engine.sampling import SamplingOptions
from steelyard.server import limits
from steelyard.server.apis.fields import Fields, List, SchemaSized, ToolsSized
from steelyard.server.apis.openai.bodies import Name, Scored
from steelyard.server.apis.sampling import Constraining, Sampling

_NO_TIME = re.compile(r"0(\.0)?[smh]?")


def _as_effort(think: Any) -> Any:
    if isinstance(think, bool):
        return "medium" if think else "none"
    return think


def _as_role(given: Any) -> Any:
    role = given.lower() if isinstance(given, str) else given
    return "system" if role == "developer" else role


def _as_schema(given: Any) -> Any:
    if given == "json":
        return {"type": "object"}
    if isinstance(given, str) and given:
        raise ValueError('it must be "json" or a schema')
    return None if given == "" else given


class Options(Sampling):
    """Those that say how to load a model, or what to drop when its context is full, are inert."""

    inert = frozenset({"num_ctx", "num_gqa", "draft_num_predict", "logits_all", "vocab_only", "embedding_only"})


class Generating(Constraining):
    """The other APIs' sampling fields are honoured beside `options` too, where some clients put them."""

    inert = frozenset({"runner", "shift", "truncate"})
    refused = {"_debug_render_only": [False]}

    model: str = ""
    stream: bool = True
    format: Annotated[dict[str, Any] | None, BeforeValidator(_as_schema), SchemaSized] = None
    own_options: Options | None = Field(None, alias="options")
    think: Annotated[Effort | None, BeforeValidator(_as_effort)] = None
    logprobs: bool = False
    top_logprobs: Scored = 0
    keep_alive: Any = None  # seconds, or a duration such as "5m"

    # Beyond ollama's.
    cache_salt: str = Field("", max_length=limits.SALT_CHARACTERS)

    @property
    def sampling(self) -> SamplingOptions:
        own = self.own_options.options() if self.own_options else {}
        return self.options() | cast(SamplingOptions, {name: value for name, value in own.items() if value is not None})

    @property
    def answer(self) -> Constraint | None:
        return self.constraint(None if self.format is None else JsonSchema(self.format))

    @property
    def asks_to_unload(self) -> bool:
        return isinstance(self.keep_alive, int | float | str) and bool(_NO_TIME.fullmatch(str(self.keep_alive)))

    @property
    def scored(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Generate(Generating):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: List[int] = []
    raw: bool = False
    images: List[Any] = []

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)


class Called(Fields):
    inert = frozenset({"index"})
    name: str
    arguments: dict[str, Any] = {}


class ToolCall(Fields):
    inert = frozenset({"index", "type"})
    id: str = ""
    function: Called


class Message(Fields):
    # Continue sends a turn's reasoning before it, in the role "thinking".
    role: Annotated[Literal[Role, "thinking"], BeforeValidator(_as_role)]
    content: str = ""
    thinking: str = ""
    images: List[Any] = []
    tool_calls: List[ToolCall] = []
    tool_name: str = ""
    name: str = ""  # which older clients send for `tool_name`
    tool_call_id: str = ""


class Function(Fields):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Fields):
    type: str = "function"
    function: Function | None = None


class Chat(Generating):
    refused = {"images": [[]]}  # they belong in a message

    messages: Annotated[List[Message], Field(max_length=limits.MESSAGES)] = []
    tools: Annotated[List[Tool], Field(max_length=limits.TOOLS), ToolsSized] = []
    system: str = ""  # Open WebUI's, for a chat that does not start with one

    @property
    def is_empty(self) -> bool:
        return not self.messages


class Show(Fields):
    inert = frozenset({"options", "runner", "system", "template", "verbose"})
    model: str = ""
    name: str = ""  # which older clients send for `model`

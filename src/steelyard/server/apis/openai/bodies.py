"""The bodies of OpenAI's requests, with what vLLM, llama.cpp and the gateways add to them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from steelyard.backends.step import MAX_TOP_LOGPROBS
from steelyard.chat import request
from steelyard.chat.styles import NAME
from steelyard.server import limits
from steelyard.server.apis.fields import Count, Fields, List, SchemaSized, ToolsSized, ignore, text_as
from steelyard.server.apis.sampling import Constraining

Scored = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Name = Annotated[str, Field(pattern=f"^{NAME}$")]

_MEDIA = ("image", "audio", "video", "file", "document")


class JsonSchema(Fields):
    inert = frozenset({"name", "description", "strict"})  # a schema is always enforced, and never shown to the model
    json_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if self.json_schema and (self.type != "json_schema" or self.bare_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and with nothing else")
        if self.type == "json_schema" and not self.json_schema and self.bare_schema is None:
            raise ValueError("the type json_schema needs a json_schema")
        if self.type == "text" and self.bare_schema is not None:
            raise ValueError("the type text has no schema")
        return self

    @property
    def constraint(self) -> request.JsonSchema | None:
        if self.type == "text":
            return None
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        return request.JsonSchema({"type": "object"} if schema is None else schema)


class StreamOptions(Fields):
    inert = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Generating(Constraining):
    inert = frozenset({"user"})
    refused = {"return_token_ids": [False], "return_tokens_as_token_ids": [False]}

    model: str = ""
    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_progress: bool = False  # llama.cpp's
    response_format: Annotated[ResponseFormat | None, SchemaSized] = None
    temperature: float | None = Field(None, ge=0, le=2)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    cache_salt: str = Field("", max_length=limits.SALT_CHARACTERS)

    @model_validator(mode="after")
    def _every_choice_is_returned(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ValueError("a best_of other than n is not supported")
        return self

    @property
    def answer(self) -> request.Constraint | None:
        return self.constraint(self.response_format.constraint if self.response_format else None)


def _as_prompts(given: Any) -> list[Any]:
    one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    prompts = [given] if one else given
    if isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts)):
        return prompts
    raise ValueError("it must be text, a list of token ids, or a list of those")


def _is_prompt(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, list) and all(type(token) is int for token in given))


class Completion(Generating):
    refused = {"add_special_tokens": [True], "prompt_embeds": [], "image_data": [[]]}

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    suffix: str = ""
    echo: bool = False
    logprobs: Scored | None = None

    @model_validator(mode="after")
    def _choices_are_within_reach(self) -> Self:
        if (choices := len(self.prompt) * self.n) > limits.CHOICES:
            raise ValueError(f"the prompts times n are {choices:,} choices, and the limit is {limits.CHOICES}")
        if self.echo and self.suffix:
            raise ValueError("echo with a suffix is not supported")
        return self


class ImageUrl(Fields):
    inert = frozenset({"detail"})
    url: str


class Part(Fields):
    inert = frozenset({"prompt_cache_breakpoint", "cache_control", "annotations", "id", "index"})
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    image_url: Annotated[ImageUrl, text_as(lambda url: {"url": url})] | None = None
    refusal: str = ""

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> Self:
        if self.type not in self.model_fields_set:
            raise ValueError(f"it needs {self.type}")
        return self


def _kind(given: Any) -> str | None:
    """The `type` of an object that has not been validated."""
    kind = given.get("type") if isinstance(given, dict) else None
    return kind if isinstance(kind, str) else None


def _is_readable(part: Any, role: Any) -> bool:
    """Clients replay an assistant's turn with whatever another provider put in it. What a user sent is never lost."""
    kind = _kind(part)
    if kind is None or kind in ("text", "refusal", "image_url"):
        return True
    if role != "assistant" or any(medium in kind for medium in _MEDIA):
        raise ValueError(f"content of the type {kind!r:.80} is not supported; only text and image_url are")
    ignore("replayed content", kind)
    return False


class Called(Fields):
    inert = frozenset({"parsed_arguments"})
    name: str
    arguments: Annotated[
        str, BeforeValidator(lambda given: json.dumps(given) if isinstance(given, dict) else given)
    ] = ""


class CalledCustom(Fields):
    name: str
    input: str


class ToolCall(Fields):
    inert = frozenset({"index", "type"})
    id: str
    function: Called | None = None
    custom: CalledCustom | None = None

    @model_validator(mode="after")
    def _calls_something(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("it needs a function")
        return self


class Message(Fields):
    inert = frozenset({"annotations", "parsed", "cache_control", "reasoning_details"})
    refused = {"audio": [], "images": [[]], "function_call": [], "prefix": [False], "partial": [False]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[List[Part], text_as(lambda text: [{"type": "text", "text": text}])] | None = None
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_is_not_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(parts := given.get("content"), list):
            given = given | {"content": [part for part in parts if _is_readable(part, given.get("role"))]}
        if isinstance(given, dict) and not isinstance(given.get("reasoning"), str | None):
            ignore("replayed field", "reasoning")
            given = given | {"reasoning": None}
        return given

    @model_validator(mode="after")
    def _fields_suit_the_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content or self.reasoning):
            raise ValueError("only an assistant's message has tool_calls or reasoning_content")
        if self.role not in ("assistant", "tool") and self.content is None:
            raise ValueError("it needs content")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool's message needs a tool_call_id")
        return self


class Function(Fields):
    name: Name
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class CustomGrammar(Fields):
    syntax: str
    definition: str


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class Custom(Fields):
    name: Name
    description: str = ""
    format: CustomFormat | None = None


class Tool(Fields):
    inert = frozenset({"cache_control"})
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> Self:
        if [name for name in ("function", "custom") if getattr(self, name)] != [self.type]:
            raise ValueError(f"with the type {self.type}, it must hold {self.type} and nothing else")
        return self

    @property
    def name(self) -> str:
        named = self.function or self.custom
        assert named
        return named.name


def _without_hosted(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    ours = []
    for tool in tools:
        kind = _kind(tool)
        if kind is None or kind in ("function", "custom"):
            ours.append(tool)
        else:
            ignore("hosted tool", kind)
    return ours


Tools = Annotated[List[Tool], Field(max_length=limits.TOOLS), BeforeValidator(_without_hosted), ToolsSized]


class Allowed(Fields):
    mode: Literal["none", "auto", "required"]
    tools: Tools | None = None  # None is all


class ToolChoice(Fields):
    """Any form of `tool_choice`, as the tools that it allows."""

    type: Literal["function", "custom", "allowed_tools"]
    allowed_tools: Allowed


def _as_allowed_tools(given: Any) -> Any:
    if isinstance(given, str):
        if given not in ("none", "auto", "required"):
            raise ValueError("it must be none, auto, required or an object")
        return {"type": "allowed_tools", "allowed_tools": {"mode": given}}
    kind = _kind(given)
    if kind in ("function", "custom"):
        return {"type": kind, "allowed_tools": {"mode": "required", "tools": [given]}}
    if kind not in (None, "allowed_tools"):
        raise ValueError(f"the hosted tool {kind!r:.80} is not supported, so it cannot be forced")
    return given


class Reasoning(Fields):
    """OpenRouter's `reasoning`."""

    inert = frozenset({"summary"})
    refused = {"max_tokens": []}
    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False


class Thinking(Fields):
    """The `thinking` of DeepSeek's, Z.ai's and Anthropic's APIs. Anthropic's budget is a target, not a limit."""

    type: str


class Conversation(Fields):
    """The fields that make a chat's prompt."""

    refused = {
        "functions": [[]],
        "function_call": ["none"],
        "chat_template": [],
        "documents": [[]],
        "add_special_tokens": [False],
    }

    messages: List[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | None = None

    @model_validator(mode="after")
    def _prompt_ends_in_the_assistants_turn(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be false with continue_final_message, and true without it")
        return self


class Chat(Generating, Conversation):
    inert = frozenset(
        {
            *("metadata", "prediction", "safety_identifier", "service_tier", "store"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        }
    )
    refused = {
        "audio": [],
        "modalities": [[], ["text"]],
        "echo": [False],
        "reasoning_format": ["auto", "deepseek", "parsed"],
    }

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Scored = 0
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_allowed_tools)] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _top_logprobs_go_with_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

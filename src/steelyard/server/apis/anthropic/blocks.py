"""The content blocks of Anthropic's messages, and the tools that they may define."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Tag, model_validator

from steelyard.server.apis.fields import Fields, List, text_as
from steelyard.server.apis.openai.bodies import Name


class Tool(Fields):
    inert = frozenset({"allowed_callers", "cache_control", "defer_loading", "eager_input_streaming"})

    type: str = "custom"  # any other is a tool that Anthropic hosts, or whose schema only its own models know
    name: Name = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: List[dict[str, Any]] = []
    strict: bool = False

    @model_validator(mode="after")
    def _custom_is_described(self) -> Self:
        if self.type == "custom" and (not self.name or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        return self


class _Block(Fields):
    inert = frozenset({"cache_control", "caller", "citations", "toolset_name", "parsed_output"})
    type: str


class Text(_Block):
    text: str


class Thinking(_Block):
    thinking: str = ""
    signature: str = ""


class ToolUse(_Block):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(_Block):
    tool_use_id: str
    content: "Content" = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolReference(_Block):
    tool_name: str


class SearchResult(_Block):
    source: str
    title: str
    content: List[Text]


class Compaction(_Block):
    """The summary that stands for the start of a conversation."""

    inert = frozenset({"encrypted_content", "signature"})
    content: str = ""


class ChangedTool(Fields):
    type: str
    name: str = ""
    definition: Tool | None = None


class ToolChange(_Block):
    """A tool that a system message adds or removes."""

    tool: ChangedTool


class Attachment(_Block):
    """An image, a document or a file. A model can read only the first."""

    inert = frozenset({"title", "context", "file_id", "transformations"})
    source: Any = None

    @property
    def base64(self) -> str | None:
        data = self.source.get("data") if isinstance(self.source, dict) else None
        return data if isinstance(data, str) else None


class Opaque(_Block):
    """A block that only Anthropic's servers can read, such as redacted thinking or a hosted tool's call."""

    inert = frozenset({"data", "id", "name", "input", "tool_use_id", "content"})


_KINDS = {
    "text": "text",
    "thinking": "thinking",
    "tool_use": "tool_use",
    "tool_result": "tool_result",
    "tool_reference": "tool_reference",
    "search_result": "search_result",
    "compaction": "compaction",
    "tool_addition": "tool_change",
    "tool_removal": "tool_change",
    "image": "attachment",
    "document": "attachment",
    "container_upload": "attachment",
}


def _kind(given: Any) -> str:
    named = given.get("type") if isinstance(given, dict) else None
    return _KINDS.get(named, "block") if isinstance(named, str) else "block"


Block = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[Compaction, Tag("compaction")]
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Attachment, Tag("attachment")]
    | Annotated[Opaque, Tag("block")],
    Discriminator(_kind),
]
Content = Annotated[List[Block], text_as(lambda text: [{"type": "text", "text": text}])]

ToolResult.model_rebuild()

"""The items of a conversation, as a client sends them and as the store keeps them."""

import base64
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, PlainValidator

from steelyard.chat.request import Effort
from steelyard.server.apis.fields import Fields, List, left_out, text_as
from steelyard.server.apis.responses.tools import Tools, without_hosted
from steelyard.server.apis.responses.typed import Typed, validate_by_type
from steelyard.server.apis.writers import Json

_TEXT_TYPES = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_SEAL = "steelyard:"  # tells our `encrypted_content` from another server's


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def seal(reasoning: str) -> str:
    """The `encrypted_content` of reasoning. It is only encoded: the client is shown the same text in the clear."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str) -> str:
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL), validate=True).decode() if sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


class Part(Typed):
    inert = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})
    text: str


def _only_text(given: Any) -> Any:
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "refusal":
        return {"type": "output_text", "text": given.get("refusal")}
    if isinstance(kind, str) and kind not in _TEXT_TYPES:
        raise ValueError(f"{kind:.80} is not supported, only text")
    return given


Parts = List[Annotated[Part, BeforeValidator(_only_text)]]


class ImagePart(Typed):
    inert = frozenset({"prompt_cache_breakpoint"})
    image_url: str
    detail: str = "auto"


def _has_bytes(image: Json) -> bool:
    url = image.get("image_url")
    return isinstance(url, str) and url.startswith("data:") and ";base64," in url[:128]


def _text_or_image(given: Any) -> Part | ImagePart:
    is_image = isinstance(given, dict) and given.get("type") == "input_image"
    if is_image and not _has_bytes(given):
        raise ValueError("an input_image needs its bytes, as a data URL in image_url; no URL is fetched")
    return ImagePart.model_validate(given) if is_image else Part.model_validate(_only_text(given))


_Shown = Annotated[Part | ImagePart, PlainValidator(_text_or_image)]
Content = Annotated[List[_Shown], text_as(lambda text: [{"type": "input_text", "text": text}])]


def _note_attachment(given: Any) -> Any:
    """Tell the model of what it cannot read. A refusal would end an agent's session, which resends its history."""
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "input_file" or (kind == "input_image" and not _has_bytes(given)):
        return {"type": "input_text", "text": left_out(kind.removeprefix("input_"))}
    return given


ToolOutput = Annotated[
    List[Annotated[_Shown, BeforeValidator(_note_attachment)]],
    text_as(lambda text: [{"type": "input_text", "text": text}]),
]


def text_of(parts: Sequence[Part | ImagePart]) -> str:
    return "".join(part.text for part in parts if isinstance(part, Part))


def _json_parts(parts: Sequence[Part | ImagePart], of_text: Json) -> list[Json]:
    return [of_text | {"text": part.text} if isinstance(part, Part) else part.json_value() for part in parts]


class Item(Typed):
    inert = frozenset({"phase", "caller", "created_by", "parsed_arguments"})
    id_prefix: ClassVar[str] = "item"
    id: str = ""
    status: str = "completed"


class MessageItem(Item):
    id_prefix = "msg"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def json_value(self) -> Json:
        kind = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return super().json_value() | {"content": _json_parts(self.content, kind)}


class ReasoningItem(Item):
    id_prefix = "rs"
    summary: Parts = []
    content: Parts | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """The fullest form of the reasoning that the client has kept."""
        whole = text_of(self.content or []) or _unseal(self.encrypted_content or "")
        return whole or "\n\n".join(part.text for part in self.summary)


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(CallItem):
    id_prefix = "fc"
    arguments: str


class CustomCall(CallItem):
    id_prefix = "ctc"
    input: str


class CallOutput(Item):
    id_prefix = "fco"
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: ToolOutput

    def json_value(self) -> Json:
        has_images = any(isinstance(part, ImagePart) for part in self.output)
        output = _json_parts(self.output, {"type": "input_text"}) if has_images else text_of(self.output)
        return super().json_value() | {"output": output}


class AddedTools(Item):
    """Tools that join those of the request: `additional_tools`, or what a search for tools found."""

    inert = frozenset({"role", "call_id", "execution"})
    id_prefix = "at"
    tools: Tools

    def json_value(self) -> Json:
        return {"id": self.id, "type": "additional_tools", "role": "developer", "tools": without_hosted(self.tools)}


class ReasoningOptions(Fields):
    inert = frozenset({"context", "generate_summary", "mode"})
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ConfigurationUpdate(Item):
    """A change of the reasoning effort, from this item on."""

    refused = {"text": [], "tools": []}
    reasoning: ReasoningOptions = ReasoningOptions()


class Reference(Item):
    id: str


_ITEMS: dict[str, type[Typed]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "additional_tools": AddedTools,
    "tool_search_output": AddedTools,
    "configuration_update": ConfigurationUpdate,
    "item_reference": Reference,
}


def validate_item(given: Any) -> Typed:
    """An item of any type. A message and a reference may leave theirs out."""
    if isinstance(given, dict):
        kind = given.get("type") or ("item_reference" if given.keys() - {"type"} == {"id"} else "message")
        if kind in ("compaction", "compaction_trigger"):  # to ignore one would be to forget the conversation
            raise ValueError(f"{kind} is not supported")
        given = given | {"type": kind}
    return validate_by_type(given, _ITEMS)


AnyItem = Annotated[Typed, PlainValidator(validate_item)]

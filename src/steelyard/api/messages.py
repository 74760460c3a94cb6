"""Messages and tools as people write them for OpenAI's API and for `transformers`, in the chat layer's types."""

import io
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from steelyard.chat.request import Image, Message, Role, Tool, ToolCall, ToolChoice
from steelyard.chat.styles import NAME
from steelyard.checkpoint.files import reading
from steelyard.errors import BadUsage
from steelyard.units import show_bytes

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "ipython": "tool",  # Llama's name
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "content", "refusal", "name", "tool_calls", "tool_call_id", *_REASONING_KEYS)
_TEXT_PARTS = ("text", "input_text", "output_text")
_SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_LARGEST_FILE = 256 << 20
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def read_messages(given: object) -> tuple[Message, ...]:
    return tuple(_message(each, f"messages[{index}]") for index, each in enumerate(_list(given, "messages")))


def read_tools(given: object) -> tuple[Tool, ...]:
    return tuple(_tool(each, f"tools[{index}]") for index, each in enumerate(_list(given, "tools")))


def read_tool_choice(given: object, parallel: bool) -> ToolChoice:
    """One of OpenAI's modes, or one tool. As in that API, a named tool is called exactly once."""
    match given:
        case None | "auto":
            return ToolChoice("auto", None, parallel)
        case "none":
            return ToolChoice("none", None, parallel)
        case "required":
            return ToolChoice("required", None, parallel)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return ToolChoice("required", (name,), parallel=False)
    raise BadUsage(f"tool_choice is {given!r:.80}; it must be 'auto', 'none', 'required' or a tool's name")


def read_schema(given: Any, where: str) -> Mapping[str, Any]:
    """A JSON Schema: as it is, from a pydantic class, or out of the wrappers in which OpenAI's API takes one.

    A wrapper, or an example of the answer, is itself a valid schema: one that allows anything.
    """
    match given:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"json_schema": inner} | {"response_format": inner}:
            return read_schema(inner, where)
        case {"schema": inner} if given.get("type", "json_schema") == "json_schema":
            return read_schema(inner, where)
    schema = _schema(given, where)
    if schema and not schema.keys() & _SHAPING_KEYWORDS:
        raise BadUsage(f"{where} has no 'type' or 'properties'; give a JSON Schema, and not an example of the answer")
    return schema


def _schema(given: Any, where: str) -> Mapping[str, Any]:
    """A copy that holds only JSON's own types."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    schema: Mapping[str, Any] = json.loads(_json(_mapping(given, where), where))
    return schema


def _message(given: object, where: str) -> Message:
    fields = _mapping(given, where, _MESSAGE_KEYS)
    role = _text(fields, "role", where)
    if role not in _ROLES:
        raise BadUsage(f"the role of {where} is {role!r:.40}; it must be one of {', '.join(_ROLES)}")
    if fields.get("content") is None and role != "assistant":
        raise BadUsage(f"{where} has no 'content'")
    calls = _list(fields.get("tool_calls"), f"{where}.tool_calls")
    if calls and role != "assistant":
        raise BadUsage(f"{where} has tool_calls, which only an assistant makes")
    thoughts = [_text(fields, key, where) for key in _REASONING_KEYS]
    parts = _content(fields.get("content"), f"{where}.content")
    return Message.of_parts(
        _ROLES[role],
        parts if any(parts) else [_text(fields, "refusal", where)],
        name=_text(fields, "name", where),
        reasoning=next(filter(None, thoughts), ""),
        tool_calls=tuple(_call(each, f"{where}.tool_calls[{index}]") for index, each in enumerate(calls)),
        tool_call_id=_text(fields, "tool_call_id", where),
    )


def _content(given: object, where: str) -> list[str | Image]:
    if isinstance(given, str):
        return [given]
    if given is not None and not isinstance(given, list | tuple):
        raise BadUsage(f"{where} is {given!r:.40}; it must be text or a list of parts, so give data as JSON text")
    return [_part(each, f"{where}[{index}]") for index, each in enumerate(given or ())]


def _part(given: Any, where: str) -> str | Image:
    match given:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"text": str(text)} if given.get("type", "text") in _TEXT_PARTS:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return Image.from_base64(url, where)
        case {"type": "image", "image": source} | {"type": "image", "path": source} | {"type": "image", "url": source}:
            return read_image(source, where)
    examples = "{'type': 'text', 'text': '...'} and {'type': 'image', 'image': ...}"
    raise BadUsage(f"{where} is {given!r:.60}; only parts such as {examples} are supported")


def read_image(source: Any, where: str) -> Image:
    """An image from a file's bytes, a `Path`, a data URL or Pillow. A string is never a path, as it may be a user's."""
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes | bytearray):
        return Image(bytes(source), where)
    if isinstance(source, os.PathLike):
        with reading(str(source)), Path(source).open("rb") as file:
            image = Image(file.read(_LARGEST_FILE + 1), str(source))
        if len(image.data) > _LARGEST_FILE:
            raise image.refusal(f"its file is larger than the limit of {show_bytes(_LARGEST_FILE)}")
        return image
    if hasattr(source, "getexif"):
        saved = io.BytesIO()
        picture = source if source.mode in _PNG_MODES else source.convert("RGB")
        picture.save(saved, "PNG", compress_level=0, exif=source.getexif())
        return Image(saved.getvalue(), where)
    if isinstance(source, str) and source.startswith("data:"):
        return Image.from_base64(source, where)
    wanted = "a pathlib.Path, a file's bytes, a data URL or a Pillow image; no URL is fetched"
    raise BadUsage(f"the image of {where} is {source!r:.60}; it must be {wanted}")


def _call(given: object, where: str) -> ToolCall:
    if isinstance(given, ToolCall):
        return given
    call = _mapping(given, where)
    function = _mapping(call.get("function", call), where, ("name", "arguments", "id", "type", "parsed_arguments"))
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        where_arguments = f"the arguments of {where}"
        arguments = _json(_mapping(arguments, where_arguments), where_arguments)
    return ToolCall(_text(call, "id", where), _name(function, where), arguments)


def _tool(given: object, where: str) -> Tool:
    tool = _mapping(given, where)
    if tool.get("type", "function") != "function":
        raise BadUsage(f"the type of {where} is {tool['type']!r:.40}; only functions are supported")
    # `transformers.utils.get_json_schema` adds "return", which OpenAI's API has no place for.
    keys = ("type", "name", "description", "parameters", "strict", "return")
    function = _mapping(tool.get("function", tool), where, keys)
    name = _name(function, where)
    if not re.fullmatch(NAME, name):
        raise BadUsage(f"the name of {where} is {name!r:.60}; it must match {NAME}")
    parameters = function.get("parameters")
    return Tool(
        name=name,
        description=_text(function, "description", where),
        parameters=_NO_PARAMETERS if parameters is None else _schema(parameters, f"the parameters of {where}"),
        strict=bool(function.get("strict")),
    )


def _mapping(given: Any, where: str, keys: Collection[str] | None = None) -> Mapping[str, Any]:
    """A dict, or the fields of an SDK's object. A key that is not in `keys` is refused unless its value is empty."""
    if hasattr(given, "model_dump") and not isinstance(given, type):
        given = given.model_dump(exclude_none=True)
    if not isinstance(given, Mapping):
        raise BadUsage(f"{where} must be a dict, and is {given!r:.60}")
    for key, value in given.items():
        if keys is not None and key not in keys and value:
            raise BadUsage(f"{where} has {key!r:.40}, which would be lost; it may have {', '.join(keys)}")
    return given


def _list(given: object, where: str) -> Sequence[object]:
    if given is not None and not isinstance(given, list | tuple):
        raise BadUsage(f"{where} must be a list, and is {given!r:.60}")
    return given or ()


def _text(fields: Mapping[str, Any], key: str, where: str) -> str:
    value = fields.get(key)
    if value is not None and not isinstance(value, str):
        raise BadUsage(f"the {key} of {where} must be text, and is {value!r:.40}")
    return value or ""


def _name(function: Mapping[str, Any], where: str) -> str:
    if name := _text(function, "name", where):
        return name
    raise BadUsage(f"{where} has no 'name'")


def _json(value: Mapping[str, Any], where: str) -> str:
    try:
        return json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadUsage(f"{where} cannot be written as JSON: {error}") from None

"""The policy on a body's fields, for every API.

A field that would change the answer is honoured or refused by name. Any other is ignored, because clients add new ones
weekly and do not retry. One that we have never heard of is logged once.
"""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from steelyard.chat.request import Image
from steelyard.errors import BadUsage
from steelyard.server import limits
from steelyard.server.errors import log

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # an error for each bad item would take a kilobyte

_WHOLE_BELOW = 2**53  # where floats hold every integer
_NAME_CHARACTERS = 80
_compact = json.JSONEncoder(separators=(",", ":")).encode
_logged: set[tuple[str, str]] = set()


def ignore(kind: str, name: str) -> None:
    """Log that something is being ignored, unless that has been said. `kind` is such as "field" or "hosted tool"."""
    entry = (kind, name[:_NAME_CHARACTERS])
    if len(_logged) < limits.IGNORED_NAMES and entry not in _logged:
        _logged.add(entry)
        log.warning("ignoring the %s %a", *entry)
        if len(_logged) == limits.IGNORED_NAMES:
            log.warning("that makes %d ignored names; no more are logged", limits.IGNORED_NAMES)


def unsupported(name: str, advice: str = "") -> NoReturn:
    """From a validator, refuse the field `name` of the object that is being validated."""
    raise PydanticCustomError("unsupported", "it is not supported", {"name": name, "advice": advice})


class Fields(BaseModel):
    """A JSON object of a request. A null is a field left out, and 10.0 is 10."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)

    inert: ClassVar[frozenset[str]] = frozenset()  # known not to change the answer, so not worth a line of the log
    refused: ClassVar[Mapping[str, Collection[Any]]] = {}  # each with the values at which it does nothing
    _declared: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        """A subclass adds to the `inert` and `refused` of its bases, and honours those of them that it declares."""
        cls._declared = frozenset(field.alias or name for name, field in cls.model_fields.items())
        lineage = [each for each in reversed(cls.__mro__) if issubclass(each, Fields)]
        cls.inert = frozenset(name for each in lineage for name in each.inert)
        cls.refused = {name: values for each in lineage for name, values in each.refused.items()}

    @model_validator(mode="before")
    @classmethod
    def _apply_policy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        declared = cls._declared
        fields = {}
        for name, value in given.items():
            if value is None:
                continue
            if name in declared:
                is_whole = type(value) is float and abs(value) < _WHOLE_BELOW and value.is_integer()
                fields[name] = int(value) if is_whole else value
            elif name in cls.refused:
                if value not in cls.refused[name]:
                    unsupported(name)
            elif name not in cls.inert:
                ignore("field", name)
        return fields


def text_as(wrap: Callable[[str], object]) -> BeforeValidator:
    """For a field with a short form. A union would report the failure of each of its members."""
    return BeforeValidator(lambda given: wrap(given) if isinstance(given, str) else given)


def _within(limit: int) -> BeforeValidator:
    def check(given: Any) -> Any:
        items = given if isinstance(given, list) else [given]  # one at a time, so that other threads run between them
        if (size := sum(len(_compact(item)) for item in items)) > limit:
            raise ValueError(f"it has {size:,} bytes, and the limit is {limit:,}")
        return given

    return BeforeValidator(check)


Count = Annotated[int, Field(ge=0)]
SchemaSized = _within(limits.SCHEMA_BYTES)  # annotates a field that holds a schema or a grammar for the answer
ToolsSized = _within(limits.TOOLS_BYTES)  # annotates the list of tools


def tools_image(text: Any, place: str) -> Image | str:
    """An image in a tool's result, or else a note on it. A refusal would end a session that resends its history."""
    with suppress(BadUsage):
        if isinstance(text, str):
            return Image.from_base64(text, place)
    return left_out("image")


def left_out(kind: str) -> str:
    """The text that stands for an image or a file in a tool's result."""
    return f"[The tool's {kind} is left out, because you can read only text.]"

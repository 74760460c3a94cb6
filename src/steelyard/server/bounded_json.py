"""JSON whose cost is known before it is parsed. A byte of it can become a hundred bytes of Python's objects."""

import json
import math
import re
from array import array
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import Any, NoReturn

from steelyard.server import limits
from steelyard.server.errors import ApiError

# Bytes of memory, once parsed and validated.
_TEXT_COPIES = 3  # as parsed, and twice more while a template writes it into a prompt
_WIDEST_CHARACTER = 4  # one such character widens its whole string
_VALUE_BYTES = 40
_STRING_BYTES = 56
_CONTAINER_BYTES = 512

_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")
_LONG_BASE64 = re.compile(
    r'"(?:data:[^",]{0,100},)?(?=[A-Za-z0-9+/\\]{1024})(?:[A-Za-z0-9+/=]++|\\[/nr]|\\u00(?:2b|2B|3d|3D))++"'
)
_WHOLE_FROM = 2**53  # where floats stop holding every integer


@dataclass
class Census:
    """A count of what JSON texts hold, which refuses them once they pass a limit together."""

    subject: str
    text_bytes: int = 0
    base64_bytes: int = 0  # of long strings, such as images
    values: int = 0
    strings: int = 0
    containers: int = 0

    @property
    def memory(self) -> int:
        """An estimate of the bytes that the texts take when parsed."""
        return (
            self.text_bytes * _TEXT_COPIES
            + self.values * _VALUE_BYTES
            + self.strings * _STRING_BYTES
            + self.containers * _CONTAINER_BYTES
        )

    def add(self, text: str) -> None:
        """Count a text by its punctuation. Where it is not JSON, the counts cover what a parser reads of it."""
        is_narrow = text.isascii() and "\\u" not in text
        base64_bytes = sum(found.end() - found.start() for found in _LONG_BASE64.finditer(text))
        self.base64_bytes += base64_bytes
        self.text_bytes += (len(text) - base64_bytes) * (1 if is_narrow else _WIDEST_CHARACTER)
        self.text_bytes += base64_bytes * (1 if text.isascii() else 2)  # it is wide only until it is parsed
        unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
        self.strings += unescaped.count(b'"') // 2
        self._check(self.strings, limits.JSON_STRINGS, "strings")

        outside_strings = b"".join(unescaped.split(b'"')[::2])
        steps = outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        depth = max(accumulate(array("b", steps[: 2 * limits.JSON_CONTAINERS])), default=0)
        if depth > limits.NESTING:
            raise ApiError(400, f"{self.subject} is nested deeper than the limit of {limits.NESTING} levels")

        containers = steps.count(1)
        self.containers += containers
        self._check(self.containers, limits.JSON_CONTAINERS, "objects and arrays")
        self.values += 1 + containers + outside_strings.count(b",")
        self._check(self.values, limits.JSON_VALUES, "values")

    def _check(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise ApiError(400, f"{self.subject} has {count:,} JSON {things}, and the limit is {limit:,}")


def loads(text: str) -> Any:
    """Parse a text that a `Census` has taken. Raises ValueError.

    Numbers and objects go through Python functions, which also lets other threads run during a long text.
    """
    return json.loads(text, object_hook=_object, parse_int=_integer, parse_float=_real, parse_constant=_refuse_constant)


def _object(members: dict[str, Any]) -> dict[str, Any]:
    return members


def _integer(written: str) -> int:
    if len(written) > limits.NUMBER_CHARACTERS:
        _refuse_long_number()
    return int(written)


def _real(written: str) -> float | int:
    """A number with a point or an exponent. A whole one that a float would change is kept as an integer."""
    if len(written) > limits.NUMBER_CHARACTERS:
        _refuse_long_number()
    number = float(written)
    if _WHOLE_FROM <= abs(number) < math.inf:
        exact = Decimal(written)
        if exact != Decimal(repr(number)) and exact == int(exact):
            return int(exact)
    return number


def _refuse_long_number() -> NoReturn:
    raise ValueError(f"a number is longer than the limit of {limits.NUMBER_CHARACTERS:,} characters")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")

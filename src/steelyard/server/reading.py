"""From a request's bytes to a checked body."""

import asyncio
import json
from typing import Any, NoReturn, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from steelyard.server import limits
from steelyard.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)


async def receive(request: web.Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than the limit of {limits.BODY_BYTES:,} bytes")
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(limits.STALL_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {limits.STALL_S:.0f} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "the body was cut short or badly framed") from None


def parse(data: bytes, kind: type[Body]) -> Body:
    too_deep = ApiError(400, f"the body is nested deeper than the limit of {limits.NESTING} levels")
    try:
        value = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    if _depth(value) > limits.NESTING:
        raise too_deep
    try:
        return kind.model_validate(value)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in first["loc"])[1:]
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported", param, "unsupported_parameter") from None
        given = f" is {first['input']!r:.60}" if isinstance(first["input"], str | int | float) else ""
        reason = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param}{given}: {reason}" if param else reason, param or None) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level:
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    return depth

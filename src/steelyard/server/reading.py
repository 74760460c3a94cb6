"""From a request's bytes to a checked body."""

import asyncio
import json
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from steelyard.server import bounded_json, limits
from steelyard.server.errors import ApiError
from steelyard.server.quota import Ticket

Body = TypeVar("Body", bound=BaseModel)


async def receive(request: web.Request, ticket: Ticket) -> bytearray:
    """The body's bytes. Each is paid for as it arrives, so announcing a large body reserves nothing."""
    _check_length(request.content_length or 0, ticket.body_bytes)
    data = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_S):
            async for piece in request.content.iter_any():
                _check_length(len(data) + len(piece), ticket.body_bytes)
                ticket.take_memory(2 * len(piece))  # as bytes, and later as text
                data += piece
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {limits.STALL_S:.0f} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "the body was cut short or badly framed") from None
    return data


def _check_length(nbytes: int, limit: int, what: str = "the body") -> None:
    if nbytes > limit:
        raise ApiError(413, f"{what} is larger than the limit of {limit:,} bytes")


def parse(data: bytes | bytearray, kind: type[Body], ticket: Ticket) -> Body:
    census = bounded_json.Census("the body")
    try:
        text = data.decode(json.detect_encoding(data))
        census.add(text)
        _check_length(len(data) - census.base64_bytes, limits.BODY_BYTES, "the body without its images")
        ticket.take_memory(census.memory)
        value = bounded_json.loads(text)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    ticket.check_wanted()
    try:
        return kind.model_validate(value, context=ticket)
    except ValidationError as invalid:
        raise _first_fault(invalid) from None


def _first_fault(invalid: ValidationError) -> ApiError:
    first = invalid.errors()[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in first["loc"])[1:]
    if first["type"] == "unsupported":
        param = ".".join(filter(None, [param, first["ctx"]["name"]]))
        message = "; ".join(filter(None, [f"{param} is not supported", first["ctx"]["advice"]]))
        return ApiError(400, message, param, "unsupported_parameter")
    given = f" is {first['input']!r:.60}" if isinstance(first["input"], str | int | float) else ""
    reason = first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}{given}: {reason}" if param else reason, param or None)

"""Every failure, in the shape of OpenAI's errors."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from steelyard.engine.generation import TooLong
from steelyard.errors import Refused

log = logging.getLogger("steelyard.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def ours(error: Exception) -> ApiError:
    """For a failure that is not the request's fault. What was not foreseen goes to the log, not to the client."""
    if isinstance(error, ApiError):
        return error
    log.error("a request failed: %s", error, exc_info=None if isinstance(error, Refused) else error)
    return ApiError(500, str(error) if isinstance(error, Refused) else "the server failed; its log has the cause")


@web.middleware
async def as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        failure = ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
    except Refused as refusal:
        failure = ApiError(400, str(refusal), code="context_length_exceeded" if isinstance(refusal, TooLong) else None)
    except Exception as error:
        failure = ours(error)
    return web.json_response(failure.body, status=failure.status, headers=_HEADERS.get(failure.status))

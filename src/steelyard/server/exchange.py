"""Runs the choices of one request, and writes them whole or as server-sent events. Both come from the same deltas."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from steelyard.engine.generation import Generation, Part
from steelyard.server import limits
from steelyard.server.bodies import Generating
from steelyard.server.errors import ours

Json = dict[str, Any]

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_LEAST_SCORE = -9999.0  # the API's stand-in for minus infinity


def finite(score: float) -> float:
    return max(score, _LEAST_SCORE)


def token_text(spelling: bytes) -> str:
    """A token that is not whole characters is shown as the API shows it."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Choice(ABC):
    def __init__(self, index: int, generation: Generation) -> None:
        self.index, self.generation = index, generation
        self.tokens = 0
        self.finish_reason: str | None = None

    @abstractmethod
    def read(self, part: Part) -> list[Json]:
        """What it adds, as the choices of chunks. Sets `finish_reason` with the last."""

    @abstractmethod
    def whole(self, chunks: Sequence[Json]) -> Json:
        """From all that `read` gave."""


@dataclass
class Exchange:
    kinds: tuple[str, str, str]  # the id's prefix, and the `object` of a whole reply and of a chunk
    model: str
    body: Generating
    choices: Sequence[Choice]
    created: int = field(default_factory=lambda: int(time.time()))
    outcome: str = "completed"

    async def respond(
        self, request: web.Request, ready: asyncio.Event, started: Callable[[], None]
    ) -> web.StreamResponse:
        """`ready` is set whenever a choice has more to say; `started` is called at the first that does."""
        prefix, whole, chunk = self.kinds
        kind = chunk if self.body.stream else whole
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": self.created, "model": self.model}
        if self.body.stream:
            return await self._stream(request, head, self._chunks(ready, started))
        chunks: list[list[Json]] = [[] for _ in self.choices]
        async for some in self._chunks(ready, started):
            for each in some:
                chunks[each["index"]].append(each)
        choices = [choice.whole(own) for choice, own in zip(self.choices, chunks, strict=True)]
        return web.json_response(head | {"choices": choices, "usage": self._usage()}, dumps=_dumps)

    async def _chunks(self, ready: asyncio.Event, started: Callable[[], None] | None) -> AsyncIterator[list[Json]]:
        unfinished = list(self.choices)
        while unfinished:
            await ready.wait()
            ready.clear()
            chunks = []
            try:
                for choice in unfinished:
                    while not choice.finish_reason and (part := choice.generation.take()):
                        choice.tokens += len(part.tokens)
                        chunks += choice.read(part)
            except Exception as error:
                raise ours(error) from None
            unfinished = [choice for choice in unfinished if not choice.finish_reason]
            if started:
                started = started()
            yield chunks

    async def _stream(self, request: web.Request, head: Json, chunks: AsyncIterator[list[Json]]) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with_usage = self.body.stream_options and self.body.stream_options.include_usage
        opening = "data: " + _dumps(head | ({"usage": None} if with_usage else {}))[:-1] + ',"choices":['

        async def send(events: str) -> None:
            async with asyncio.timeout(limits.STALL_S):
                await response.write(events.encode())

        try:
            await response.prepare(request)
            try:
                async for some in chunks:
                    if some:
                        await send("".join(f"{opening}{_dumps(chunk)}]}}\n\n" for chunk in some))
                last = head | {"choices": [], "usage": self._usage()} if with_usage else None
            except (TimeoutError, ConnectionError):
                raise
            except Exception as error:
                self.outcome, last = "failed", ours(error).body
            await send((f"data: {_dumps(last)}\n\n" if last else "") + "data: [DONE]\n\n")
        except (TimeoutError, ConnectionError):
            self.outcome = "cancelled"
            if request.transport:
                request.transport.abort()
        return response

    def _usage(self) -> Json:
        prompts = [choice.generation.request for choice in self.choices[:: self.body.n]]
        prompt, completion = sum(each.prompt_length for each in prompts), sum(each.tokens for each in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in prompts)},
        }

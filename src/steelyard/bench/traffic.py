"""A load generator for any server of OpenAI's API: clients that each stream one completion after another."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import quote

import aiohttp
import numpy as np

from steelyard.bench.measure import Workload
from steelyard.errors import BadUsage, Refused, Unreadable

_TOKENS = range(40, 90)  # in every vocabulary, and letters in most
_ARRIVAL_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)

_Reads = list[tuple[float, bytes]]  # the pieces of a stream, each with the seconds since its request was sent


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread | None":
        return cls(*np.percentile(samples, [50, 99]).tolist()) if samples else None


@dataclass(frozen=True)
class Traffic:
    url: str
    model: str
    clients: int
    requests: int
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int
    seconds: float
    tok_s: float  # completion tokens over all of the time, that of reading prompts included
    ceiling_tok_s: float | None  # of decoding, where the server gives one
    first_token_s: Spread | None
    between_tokens_s: Spread | None
    arrivals: int  # prompts that were sent beside the clients' requests. No other figure counts them
    arrival_s: Spread | None  # until each of those was answered


@dataclass(frozen=True)
class _Streamed:
    times: list[float]  # of each event that held a token, since the request was sent
    usage: Mapping[str, Any]

    @classmethod
    def parse(cls, reads: _Reads) -> "_Streamed":
        times = []
        usage = None
        unfinished = b""
        for seconds, data in reads:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                if "error" in event:
                    raise Refused(f"the server failed in a stream: {event['error']!r:.300}")
                usage = event.get("usage") or usage
                if any(choice.get("text") or choice.get("token_ids") for choice in event["choices"]):
                    times.append(seconds)
        if not usage:
            raise Refused("a stream ended without its usage, so its tokens cannot be counted")
        return cls(times, usage)


class _Server:
    def __init__(self, session: aiohttp.ClientSession, root: str, fields: Mapping[str, Any]) -> None:
        self._session = session
        self._root = root
        self.fields = dict(fields)

    async def get(self, path: str) -> Any:
        async with self._session.get(self._root + path) as response:
            await _check(response)
            return await response.json(content_type=None)

    async def ceiling(self) -> float | None:
        with suppress(Refused, aiohttp.ClientError, ValueError, LookupError, TypeError):
            figures = await self.get(f"/plan?model={quote(self.fields['model'])}")
            return float(figures["live"]["ceiling_tok_s"])
        return None

    async def complete(self, prompt: list[int], tokens: int, halfway: Callable[[], object] | None = None) -> _Reads:
        """Stream a completion. It is parsed later: one process could not parse a GPU's tokens as fast as they come."""
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
        reads = []
        events = 0
        start = time.perf_counter()
        async with self._session.post(f"{self._root}/v1/completions", json=self.fields | body) as response:
            await _check(response)
            while data := await response.content.readany():
                reads.append((time.perf_counter() - start, data))
                if halfway and (events := events + data.count(b"data: {")) > tokens // 2 > 0:
                    halfway()
                    halfway = None
        if halfway and tokens > 1:  # the server joined its events
            halfway()
        return reads


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Refused(f"{response.url} answered {response.status}: {await response.text(errors='replace')!r:.300}")


async def _drive(url: str, server: _Server, clients: int, workload: Workload, arriving: int) -> Traffic:
    if not server.fields["model"]:
        server.fields["model"] = (await server.get("/v1/models"))["data"][0]["id"]
    rng = random.Random()  # unseeded, or a second run would find its prompts cached
    prefixes = [rng.choices(_TOKENS, k=workload.depth) for _ in range(clients)]
    ceilings: list[asyncio.Task[float | None]] = []

    def ask_for_the_ceiling() -> None:
        if not ceilings:
            ceilings.append(asyncio.create_task(server.ceiling()))

    async def client(prefix: list[int], requests: int, read: int, generate: int) -> list[_Reads]:
        prompts = (prefix + rng.choices(_TOKENS, k=max(read, 1)) for _ in range(requests))
        return [await server.complete(prompt, max(generate, 1), ask_for_the_ceiling) for prompt in prompts]

    for (reads,) in await asyncio.gather(*(client(prefix, 1, 1, 1) for prefix in prefixes)):
        _Streamed.parse(reads)  # each has connected, and cached its prefix

    async def timed() -> tuple[list[list[_Reads]], float]:
        start = time.perf_counter()
        each = (client(prefix, workload.repeats, workload.prompt, workload.generate) for prefix in prefixes)
        return await asyncio.gather(*each), time.perf_counter() - start

    running = asyncio.create_task(timed())
    arrivals = []
    while arriving and not running.done():
        arrivals.append(asyncio.create_task(server.complete(rng.choices(_TOKENS, k=arriving), 1)))
        await asyncio.wait([running], timeout=_ARRIVAL_S)
    runs, seconds = await running
    answers = await asyncio.gather(*arrivals)
    for reads in answers:
        _Streamed.parse(reads)
    streams = [_Streamed.parse(reads) for run in runs for reads in run]
    generated = sum(stream.usage["completion_tokens"] for stream in streams)
    cached: list[Any] = [(stream.usage.get("prompt_tokens_details") or {}).get("cached_tokens") for stream in streams]
    return Traffic(
        url=url,
        model=server.fields["model"],
        clients=clients,
        requests=len(streams),
        prompt_tokens=sum(stream.usage["prompt_tokens"] for stream in streams),
        cached_tokens=None if None in cached else sum(cached),
        completion_tokens=generated,
        seconds=seconds,
        tok_s=generated / seconds,
        ceiling_tok_s=await ceilings[0] if ceilings else None,
        first_token_s=Spread.of([stream.times[0] for stream in streams if stream.times]),
        between_tokens_s=Spread.of([later - earlier for each in streams for earlier, later in pairwise(each.times)]),
        arrivals=len(answers),
        arrival_s=Spread.of([reads[-1][0] for reads in answers]),
    )


def generate_traffic(
    url: str,
    model: str | None,
    api_key: str | None,
    clients: int,
    workload: Workload,
    sampling: Mapping[str, Any],
    arriving: int = 0,
) -> Traffic:
    """Load a server. Each client caches a prefix of `workload.depth`, then sends `workload.repeats` requests.

    With `arriving`, a prompt of so many tokens is sent every second meanwhile, and asks for one token.
    """
    if not url.startswith(("http://", "https://")):
        raise BadUsage(f"--url is {url!r:.80}; give one such as http://127.0.0.1:8000")
    fields = {"model": model, "ignore_eos": True, "temperature": 0}
    fields |= {key: value for key, value in sampling.items() if value is not None}
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def run() -> Traffic:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT) as session:
            return await _drive(
                url, _Server(session, url.rstrip("/").removesuffix("/v1"), fields), clients, workload, arriving
            )

    try:
        return asyncio.run(run())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unreadable(f"{url} cannot be reached, or broke off: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable(f"{url} does not speak OpenAI's API: {type(error).__name__}: {error}") from None

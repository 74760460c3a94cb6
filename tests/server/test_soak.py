"""2,000 mixed requests, a fifth of them cancelled, on a cache so small that they pre-empt each other."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest

from support import chat, tiny
from support.serving import serve_command, until

REQUESTS, CLIENTS, KINDS = 2000, 16, 60
SCHEMA = {"type": "json_schema", "json_schema": {"schema": chat.WEATHER}}


def kind(rng):
    body = {"max_tokens": rng.choice([1, 8, 24, 48]), "seed": rng.randrange(99), "temperature": rng.choice([0, 1])}
    body |= rng.choice([{}, {}, {"n": 2}, {"presence_penalty": 1}, {"stop": ["e", "t"]}, {"response_format": SCHEMA}])
    if rng.random() < 0.5:
        messages = [{"role": "user", "content": "Once upon a time, " * rng.randrange(1, 6)}]
        return "/v1/chat/completions", body | {"messages": messages, "logprobs": True}
    prompt = tiny.tokens(120, rng.randrange(3))[: rng.randrange(1, 120)]
    return "/v1/completions", body | {"prompt": prompt, "logprobs": 0, "echo": rng.random() < 0.2}


def said(choices):
    """Each choice's text, scores and end, from a whole reply's choices or from a stream's."""
    replies = {}
    for choice in choices:
        text, scores, _ = replies.get(choice["index"], ("", [], None))
        message, logprobs = choice.get("message") or choice.get("delta") or {}, choice["logprobs"] or {}
        scores += logprobs.get("token_logprobs") or [each["logprob"] for each in logprobs.get("content", ())]
        text += choice.get("text") or message.get("content") or ""
        replies[choice["index"]] = text, scores, choice["finish_reason"]
    return replies


async def soak(url, expected, rng, count):
    async def one(session, path, body, answer, stream, cancel):
        async with session.post(path, json=body | {"stream": stream or cancel}) as response:
            assert response.status == 200
            if cancel:
                for _ in range(rng.randrange(4)):
                    await response.content.readany()
                return response.close()
            text = await response.text()
        events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]] if stream else [text]
        assert said(choice for event in events for choice in json.loads(event)["choices"]) == answer

    async def client(session, work):
        for each in work:
            await one(session, *each)

    work = iter([(*rng.choice(expected), rng.random() < 0.5, index % 5 == 0) for index in range(count)])
    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(*(client(session, work) for _ in range(CLIENTS)))


@pytest.mark.slow
@pytest.mark.nightly
def test_no_wrong_answer_no_lost_page_and_flat_memory(chatty):
    rng, resident = random.Random(0), []
    with serve_command(chatty, "--device=cpu", "--context=256", "--batch=8", "--cache-tokens=512") as server:
        kinds = [kind(rng) for _ in range(KINDS)]
        alone = [(path, body, said(server.http.post(path, json=body).json()["choices"])) for path, body in kinds]
        for _ in range(4):
            asyncio.run(soak(server.url, alone, rng, REQUESTS // 4))
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
        until(lambda: not server.live()["running"])
        status = server.http.get("/plan").json()
    live = status["live"]
    assert (live["pages"]["held"], live["pages"]["cached"] + live["pages"]["free"], live["waiting"]) == (0, 16, 0)
    assert live["preemptions"] and live["reused_tokens"]
    assert resident[-1] - resident[0] < 4 << 20
    assert max(resident) <= status["plan"]["ranks"][0]["total"]

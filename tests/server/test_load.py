"""Limits, and clients that go away, dawdle or fail."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from steelyard.server import limits
from support import chat, tiny
from support.command import steelyard
from support.serving import serve_command, serving, until

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 1000, "ignore_eos": True}
STEADY = {"prompt": tiny.tokens(40), "max_tokens": 20, "temperature": 0}


LARGE_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"title": "x" * limits.SCHEMA_BYTES}}}
MANY = {"name": "f", "arguments": json.dumps([{}] * 40_000)}
CALL_OF_MANY = {"role": "assistant", "tool_calls": [{"id": "1", "function": MANY}]}
BAD_BODIES = {
    "large": (b" " * (limits.BODY_BYTES + 1), 413, "4,194,304 bytes"),
    "large, in chunks": ([b" " * (1 << 20)] * 5, 413, "4,194,304 bytes"),
    "deep": (HELLO | {"metadata": json.loads("[" * 64 + "]" * 64)}, 400, "64 levels"),
    "very deep": (b"[" * 1_000_000, 400, "64 levels"),
    "many objects": ({"messages": [{"role": "user", "content": [{}] * 70_000}]}, 400, "limit is 65,536"),
    "many strings": (HELLO | {"stop": [""] * 300_000}, 400, "limit is 262,144"),
    "many values": (b'{"metadata": [%s1]}' % (b"1," * 2_000_000), 400, "limit is 1,048,576"),
    "long number": (b'{"seed": %s}' % (b"9" * 4000), 400, "1,024 characters"),
    "many objects in a call": (HELLO | {"messages": [CALL_OF_MANY] * 2}, 400, "limit is 65,536"),
    "many log-probabilities": (
        HELLO | {"n": 128, "max_tokens": 999, "logprobs": True, "top_logprobs": 20},
        400,
        "2,097,152",
    ),
    "many choices": (HELLO | {"n": 129}, 400, "n is 129"),
    "large schema": (HELLO | {"response_format": LARGE_SCHEMA}, 400, "262,144"),
    "many tools": (HELLO | {"tools": chat.TOOLS * 1025}, 400, "at most 2048"),
    "large tools": (HELLO | {"tools": [{"function": {"description": "x" * limits.TOOLS_BYTES}}]}, 400, "2,097,152"),
    "long prompt": (
        {"messages": [{"role": "user", "content": "x" * 2000}]},
        400,
        "maximum context length is 1024 tokens. However, your messages resulted in 2018 tokens",
    ),
    "huge prompt": ({"messages": [{"role": "user", "content": "x" * 4_000_000}]}, 400, "context length is 1024"),
    "not JSON": (b"{'a': 1}", 400, "not JSON"),
    "not UTF-8": (b'{"model": "\xff"}', 400, "not JSON"),
    "NaN": (b'{"temperature": NaN}', 400, "NaN"),
    "a list": (b"[]", 400, "object"),
    "half a character": ({"messages": [{"role": "user", "content": "\ud83d"}]}, 400, "surrogate"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused_in_the_apis_shape(server, case):
    body, status, named = BAD_BODIES[case]
    response = server.http.post("/v1/chat/completions", content=json.dumps(body) if isinstance(body, dict) else body)
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert named in error["message"]


def test_a_body_with_a_byte_order_mark_is_read(server):
    assert server.http.post("/v1/chat/completions", content=json.dumps(HELLO).encode("utf-8-sig")).status_code == 200


def test_a_full_queue_gives_429_until_there_is_room(chatty):
    with serving(chatty, batch=1, max_queue=1) as server:
        with server.gated(), server.posted(ENDLESS), server.posted(ENDLESS):
            until(lambda: len(server.scheduler.running) + server.scheduler.num_waiting == 2)
            with pytest.raises(openai.RateLimitError, match="limit of 1 waiting"):
                server.complete()
        assert server.complete().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_pages_within_a_step(server, stream):
    scheduler = server.scheduler
    with server.gated() as gate:
        with server.posted(ENDLESS | {"stream": stream}):
            (request,) = until(scheduler.running.copy)
            gate.release(5)
            until(lambda: len(request.tokens) == 3 + 5)
        until(lambda: request.cancelled)
        gate.release()
        until(lambda: request.finish_reason)
        assert not scheduler.cache.pool.holders


@pytest.mark.slow
def test_a_reader_that_stalls_holds_up_no_one_and_is_dropped(server, monkeypatch):
    expected, counts = server.complete(**STEADY).choices, server.scheduler.counts
    everything = counts.generated_tokens + 16 * 1000
    with server.posted(ENDLESS | {"stream": True, "logprobs": 20, "n": 16}):  # 12 MB, more than sockets buffer
        until(lambda: counts.generated_tokens == everything)
        assert server.complete(**STEADY).choices == expected
        assert server.host.exchanges  # still stalled
    until(lambda: not server.host.exchanges)
    monkeypatch.setattr(limits, "STALL_S", 0.2)
    with server.posted(ENDLESS | {"stream": True, "logprobs": 20, "n": 16}):
        until(lambda: server.scheduler.running)
        until(lambda: not server.host.exchanges and not server.scheduler.cache.pool.holders)


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_one_request_ends_only_that_one(server, stream):
    def spoiling(launch, step):
        results = launch(step)()
        return lambda: [
            sampled._replace(token=-1) if output.params.bias and len(results) > 1 else sampled
            for output, sampled in zip(step.outputs, results, strict=True)
        ]

    def doomed():
        reply = server.complete(max_tokens=1000, logit_bias={"5": 100}, stream=stream)
        return list(reply)

    expected = server.complete(**STEADY).choices
    with ThreadPoolExecutor() as pool, server.around_steps(spoiling):
        with server.gated():
            futures = [pool.submit(doomed), pool.submit(server.complete, **STEADY)]
            until(lambda: len(server.scheduler.running) + server.scheduler.num_waiting == 2)
        with pytest.raises(openai.APIError, match="not finite"):
            futures[0].result()
        assert futures[1].result().choices == expected
    assert server.http.get("/health").json() == {"status": "ok"}


def test_sigterm_lets_replies_finish_and_takes_no_more(chatty):
    with serve_command(chatty, "--device=cpu", "--context=4096") as server:
        stream = server.complete([1], max_tokens=2000, n=4, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.http.get("/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete()
        assert [reason for chunk in stream if (reason := chunk.choices[0].finish_reason)] == ["length"] * 4
        assert server.process.wait(30) == 0
        assert "warning" not in server.process.stderr.read()


@pytest.mark.slow
def test_an_open_address_without_a_key_is_warned_of_before_the_load(tmp_path):
    for key, warned in (([], True), (["--api-key=sesame"], False)):
        result = steelyard("serve", tmp_path, "--host=0.0.0.0", "--port=0", *key, status=2)  # so it never listens
        assert ("set --api-key" in result.stderr) == warned


def test_a_port_in_use_is_named(server, chatty):
    port = server.url.rpartition(":")[2]
    assert f"port {port}" in steelyard("serve", chatty, f"--port={port}", status=2).stderr


@pytest.mark.slow
def test_the_load_generator_counts_what_the_server_did(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.001)  # which it must skip
    before = server.scheduler.counts.generated_tokens
    flags = ["--batch=3", "--repeats=2", "--depth=64", "--prompt=5", "--generate=40", "--json"]
    traffic = steelyard("bench", "--url", server.url, *flags).json
    assert (traffic["requests"], traffic["prompt_tokens"], traffic["cached_tokens"]) == (6, 6 * 69, 6 * 64)
    assert traffic["completion_tokens"] == 240 == server.scheduler.counts.generated_tokens - before - 3
    for spread in (traffic["first_token_s"], traffic["between_tokens_s"]):
        assert 0 <= spread["median"] <= spread["p99"] < traffic["seconds"]
    before = server.scheduler.counts.generated_tokens
    traffic = steelyard("bench", "--url", server.url, "--arrivals=90", *flags).json
    assert traffic["arrivals"] == server.scheduler.counts.generated_tokens - before - 243 > 0
    assert traffic["completion_tokens"] == 240 and traffic["arrival_s"]["median"] > 0
    assert "404" in steelyard("bench", "other", "--url", server.url, status=1).stderr

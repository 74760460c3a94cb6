"""Requests through the scheduler: batches, stale memory, cancelling and failing."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import steelyard
from steelyard.backends.layout import Holds
from steelyard.backends.registry import REGISTRIES
from steelyard.engine.sampling import GenerationConfig
from support import tiny
from support.inside import executor_of, make_lag, scheduler_of


def free_pages(engine):
    pool = scheduler_of(engine).cache.pool
    return pool.free == pool.capacity


def assert_greedy_but_for_near_ties(engine, prompt, reply):
    rows = engine.logits(prompt + reply)[len(prompt) - 1 : -1]
    assert (rows.max(1) - rows[np.arange(len(reply)), reply]).max() < 0.03


@pytest.mark.parametrize("overlap", [False, True])
def test_staggered_requests_over_reused_slots_get_what_they_get_alone(device, overlap, tiny_folder):
    prompts = [tiny.tokens(37, seed) for seed in range(16)]
    with steelyard.load(tiny_folder, device=device, context=80, batch=4) as engine:
        if device != "cuda":
            make_lag(engine)
        executor_of(engine).overlaps = overlap
        streams, replies = [], [[] for _ in prompts]
        for turn in range(60):
            if turn < 16:
                streams.append(engine.stream(prompts[turn], max_tokens=10 + turn * 7 % 13))
            for stream, reply in zip(streams, replies, strict=False):
                reply += getattr(next(stream, None), "token_ids", [])
        assert [len(reply) for reply in replies] == [10 + index * 7 % 13 for index in range(16)]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_greedy_but_for_near_ties(engine, prompt, reply)
            if device == "cpu":
                assert reply == engine.generate(prompt, max_tokens=len(reply)).token_ids
        assert free_pages(engine)


def test_seventy_sequences_that_end_at_different_times(fast_device, tiny_folder):
    with steelyard.load(tiny_folder, device=fast_device, context=48, batch=70) as engine:
        prompts = [tiny.tokens(3 + seed % 30, seed) for seed in range(70)]
        requests = [
            engine.core.prepare(prompt, GenerationConfig(4 + index % 9)) for index, prompt in enumerate(prompts)
        ]
        with engine.core.running(*requests):
            for request in requests:
                engine.core.wait(request)
        for prompt, request in zip(prompts, requests, strict=True):
            assert_greedy_but_for_near_ties(engine, prompt, request.token_ids)


def test_threads_share_an_engine(fast_device, tiny_folder):
    prompts = [tiny.tokens(20, seed) for seed in range(8)]
    with steelyard.load(tiny_folder, device=fast_device, context=64, batch=3) as engine, ThreadPoolExecutor(8) as pool:
        for prompt, reply in zip(
            prompts, pool.map(lambda ids: engine.generate(ids, max_tokens=20), prompts), strict=True
        ):
            assert_greedy_but_for_near_ties(engine, prompt, reply.token_ids)


@pytest.mark.parametrize("format", ["BF16", "Q8_0", "Q4_K"])
def test_on_a_cpu_logits_are_the_same_bits_alone_in_a_batch_and_in_any_chunks(format, tmp_path, monkeypatch):
    path = tiny.save_gguf(tiny.build("qwen3", **tiny.WIDE), tmp_path / "m.gguf", format)
    prompt = tiny.tokens(150)
    with steelyard.load(path, device="cpu", context=256, threads=1) as engine:
        alone = engine.logits(prompt)
        np.testing.assert_array_equal(engine.logits(prompt), alone)
    for chunk in (1, 7, 64, 512):
        monkeypatch.setattr(type(REGISTRIES["cpu"]), "chunk", chunk)
        with steelyard.load(path, device="cpu", context=256, batch=1 if chunk == 1 else 12, threads=3) as engine:
            others = [
                engine.core.prepare(tiny.tokens(5 + seed, seed), GenerationConfig(100))
                for seed in range(11 * (chunk > 1))
            ]
            with engine.core.running(*others):
                np.testing.assert_array_equal(engine.logits(prompt), alone)


@pytest.mark.parametrize("garbage", [0xFFFFFFFF, 1_206_993_233])
def test_garbage_in_free_pages_and_the_workspace_changes_nothing(device, garbage, tmp_path, monkeypatch):
    path = tiny.save_gguf(tiny.build("qwen3", **tiny.WIDE), tmp_path / "m.gguf", "Q4_K")
    prompt = tiny.tokens(300)
    with steelyard.load(path, device=device, context=320, batch=2) as engine:
        expected = engine.generate(prompt, max_tokens=6, temperature=1, top_p=0.9, seed=1).token_ids
        backend = executor_of(engine)

        def spoil(holds):
            backend.fill(*backend.layout.spans(holds), garbage)

        launch = backend.launch
        monkeypatch.setattr(backend, "launch", lambda step: (spoil(Holds.SCRATCH), launch(step))[1])
        engine.core.reset_prefix_cache()
        spoil(Holds.CACHE)
        assert engine.generate(prompt, max_tokens=6, temperature=1, top_p=0.9, seed=1).token_ids == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_prefill_that_is_cut_short_does_not_poison_the_prefix_cache(device, error, tiny_folder, monkeypatch):
    monkeypatch.setattr(type(REGISTRIES[device]), "chunk", 32)
    prompt = tiny.tokens(128)
    with steelyard.load(tiny_folder, device=device, context=160) as engine:
        backend, scheduler = executor_of(engine), scheduler_of(engine)
        expected = engine.generate(prompt, max_tokens=8).token_ids
        scheduler.cache.forget_prefixes()
        backend.fill(*backend.layout.spans(Holds.CACHE), 0xFFFFFFFF)
        launch = backend.launch

        def fail():
            raise error

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(backend, "launch", lambda step: fail if step.spans[0].start else launch(step))
            engine.generate(prompt)
        assert free_pages(engine)
        assert engine.generate(prompt, max_tokens=8).token_ids == expected
        assert scheduler.counts.reused_tokens == 32


def test_a_list_of_prompts_shares_steps_and_a_small_cache(device, tiny_folder):
    prompts = [tiny.tokens(40) + tiny.tokens(seed, seed) for seed in range(7)]
    with steelyard.load(tiny_folder, device=device, context=128, batch=4, cache_tokens=224) as engine:
        replies, counts = engine.generate(prompts, max_tokens=70), scheduler_of(engine).counts
        assert counts.steps < 7 * 70 / 1.5 and counts.preemptions and counts.reused_tokens
        for prompt, reply in zip(prompts, replies, strict=True):
            assert (reply.prompt_token_ids, len(reply.token_ids)) == (prompt, 70)
            assert_greedy_but_for_near_ties(engine, prompt, reply.token_ids)


def test_on_a_cpu_a_cache_hit_changes_no_bit(tiny_folder):
    with steelyard.load(tiny_folder, device="cpu", context=128) as engine:
        backend, rows = executor_of(engine), []
        for _ in range(2):
            engine.generate(tiny.tokens(100), max_tokens=1)
            rows.append(backend.read(backend.program.trace.model.outputs["logits"], 1))
        assert scheduler_of(engine).counts.reused_tokens == 96
        np.testing.assert_array_equal(*rows)


def test_one_threads_long_reply_does_not_starve_anothers_stream(tiny_folder, monkeypatch):
    with ThreadPoolExecutor(1) as pool, steelyard.load(tiny_folder, device="cpu", context=4000, batch=2) as engine:
        launch, stepping = executor_of(engine).launch, threading.Event()
        monkeypatch.setattr(
            executor_of(engine), "launch", lambda step: (stepping.set(), time.sleep(0.005), launch(step))[2]
        )
        long = pool.submit(engine.generate, [1], max_tokens=3999)
        stepping.wait()
        assert len(list(engine.stream([2], max_tokens=5))) == 5
        assert not long.done()
    assert "closed" in str(long.exception())


def test_a_dropped_stream_frees_its_slot(tiny_folder):
    with steelyard.load(tiny_folder, device="cpu", context=64) as engine:
        stream = engine.stream([1, 2, 3])
        next(stream)
        assert not free_pages(engine)
        del stream
        assert free_pages(engine)


@pytest.mark.parametrize("word", ["step", "owner"])
def test_a_token_with_another_stamp_is_never_used(word, tiny_folder, monkeypatch):
    with steelyard.load(tiny_folder, device="reference", context=64) as engine:
        run = executor_of(engine).run

        def stale(step):
            return [sampled._replace(**{word: getattr(sampled, word) - 1}) for sampled in run(step)]

        monkeypatch.setattr(executor_of(engine), "run", stale)
        with pytest.raises(RuntimeError, match="stamped"):
            next(engine.stream([1, 2, 3]))
        assert free_pages(engine)


def test_a_reply_ends_at_the_context_and_a_full_prompt_is_refused(device, tiny_folder):
    with steelyard.load(tiny_folder, device=device, context=40) as engine:
        reply = engine.generate(tiny.tokens(35), max_tokens=100)
        assert (len(reply.token_ids), reply.finish_reason, reply.text) == (5, "length", None)
        assert engine.logits(tiny.tokens(40)).shape == (40, 301)
        with pytest.raises(steelyard.Refused, match="40 tokens and the context holds 40"):
            engine.generate(tiny.tokens(40))
    with pytest.raises(steelyard.Refused, match="closed"):
        engine.generate([1])


@pytest.mark.parametrize("prompt", [[], [301], [-1], [1.5], "text", [{"role": "user", "content": "hi"}], None])
def test_a_bad_prompt_is_refused(prompt, tiny_folder):
    with steelyard.load(tiny_folder, device="reference", context=8) as engine, pytest.raises(steelyard.Refused):
        engine.generate(prompt)


def test_seeds_repeat_and_differ(device, tiny_folder):
    with steelyard.load(tiny_folder, device=device, context=64) as engine:
        replies = [
            engine.generate([1], max_tokens=20, temperature=1, seed=seed).token_ids for seed in (0, 0, 1, None, None)
        ]
    assert replies[0] == replies[1]
    assert len({tuple(reply) for reply in replies}) == 4


def test_penalties_follow_their_definitions(device, tiny_folder):
    prompt = tiny.tokens(30)
    with steelyard.load(tiny_folder, device=device, context=128) as engine:
        choices = {"repetition_penalty": 1.2, "frequency_penalty": -0.5, "presence_penalty": -0.8}
        reply = engine.generate(prompt, max_tokens=40, **choices).token_ids
        rows = engine.logits(prompt + reply)[len(prompt) - 1 : -1]
    assert len(set(reply)) < len(reply)
    for index, row in enumerate(rows):
        seen, counts = np.unique(prompt + reply[:index]), np.bincount(reply[:index], minlength=301)
        row[seen] = np.where(row[seen] > 0, row[seen] / 1.2, row[seen] * 1.2)
        row += 0.5 * counts + 0.8 * (counts > 0)
        assert row.max() - row[reply[index]] < 0.03


def test_defaults_and_every_end_id_come_from_the_checkpoint(folder):
    def generate(**choices):
        with steelyard.load(folder, device="reference", context=64) as engine:
            return engine.generate([5, 6], max_tokens=12, seed=3, **choices)

    greedy, sampled = generate().token_ids, generate(temperature=2.0, top_k=7).token_ids
    assert greedy != sampled
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 7}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert generate().token_ids == sampled
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": [300, greedy[3]]}))
    reply = generate(temperature=0)
    assert (reply.token_ids, reply.finish_reason) == (greedy[: greedy.index(greedy[3]) + 1], "stop")


def test_text_chat_and_stop_strings(smollm):
    with steelyard.load(smollm, device="cpu", context=256) as engine:
        whole = engine.generate("1, 2, 3, 4,", max_tokens=12)
        assert whole.text.startswith(" 5, 6, 7")
        stopped = engine.generate("1, 2, 3, 4,", max_tokens=12, stop=["nowhere", ", 7"])
        assert (stopped.text, stopped.finish_reason) == (" 5, 6", "stop")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = engine.generate(messages)
        assert ("Paris" in reply.text, "<|im_end|>" in reply.text, reply.finish_reason) == (True, False, "stop")
        assert "".join(engine.stream(messages)) == reply.text

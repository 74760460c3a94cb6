"""A draft changes no token."""

import json
from collections import Counter

import numpy as np
import pytest

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.engine import verify
from steelyard.spec.program import DRAFT
from support import dflash, tiny
from support.inside import scheduler_of
from support.oracle import BOUNDS, assert_engine_matches
from support.serving import serving
from support.tiers import slow_unless

pytestmark = pytest.mark.usefixtures("insisting")

FAMILIES = ["qwen3", "gemma2", "qwen3_5_moe_text"]  # paged, windowed, recurrent
DRAFTS = ["ngram", "model", "block"]
PROMPTS = [tiny.tokens(70), tiny.tokens(12) * 9, [5]]
FEW = dict.fromkeys(range(4), 12)  # leaves so few likely tokens that the text repeats
CHOICES = [
    {},
    {"logit_bias": FEW},
    {"temperature": 0.9, "top_p": 0.9, "seed": 3},
    {"temperature": 1.0, "seed": 4, "logit_bias": FEW, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
]


@pytest.mark.sweep
@pytest.mark.parametrize("draft", slow_unless(lambda draft: draft == "ngram", DRAFTS))
@pytest.mark.parametrize("family", slow_unless(lambda family: family == "qwen3_5_moe_text", FAMILIES))
def test_replies_are_the_plain_ones_alone_batched_and_from_the_prefix_cache(pairs, family, draft, monkeypatch):
    monkeypatch.setattr(CpuRegistry, "chunk", 64)  # so that windows roll
    pair, asked = pairs(family), {"device": "cpu", "context": 256, "batch": 3, "threads": 1}
    with (
        steelyard.load(pair.path, **asked) as plain,
        steelyard.load(pair.path, draft=pair.drafts[draft], **asked) as engine,
    ):
        for choices in CHOICES:
            expected = plain.generate(PROMPTS, max_tokens=70, **choices)
            assert engine.generate(PROMPTS[0], max_tokens=70, **choices) == expected[0]
            assert engine.generate(PROMPTS, max_tokens=70, **choices) == expected
            longer = PROMPTS[1] + expected[1].token_ids
            assert engine.generate(longer, max_tokens=9, **choices) == plain.generate(longer, max_tokens=9, **choices)
        scheduler = scheduler_of(engine)
        assert 0 < engine.core.stats().draft.accepted < engine.core.stats().draft.proposed
        assert scheduler.counts.reused_tokens and not any(pool.holders for pool in scheduler.cache.pools)


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_oracles_on_every_back_end(device, pairs, family, draft):
    pair, cache = pairs(family), {"kv_dtype": "f32"} if device == "reference" else {}
    with steelyard.load(pair.path, device=device, context=160, draft=pair.drafts[draft], **cache) as engine:
        assert_engine_matches(engine, lambda ids: tiny.logits(pair.model, ids), BOUNDS[device], PROMPTS[1], 30)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_drafts_for_itself_is_always_right(pairs, family):
    """So its own cache and state are exact too: after a prefix hit, a pre-emption and a rejection."""
    path = pairs(family).path
    with steelyard.load(path, device="cpu", context=192, batch=3, cache_tokens=256, draft=path) as engine:
        engine.generate(PROMPTS[0], max_tokens=60, logit_bias=FEW)  # which the draft does not know of
        for _ in range(2):
            for reply in engine.generate(PROMPTS, max_tokens=80, temperature=1.0, seed=1):
                assert reply.draft.accepted == reply.draft.proposed > 0
        assert scheduler_of(engine).counts.preemptions


@pytest.mark.parametrize(("length", "window"), [(5, None), (300, None), (70, 12)])
def test_a_block_drafts_guesses_are_those_of_a_plain_implementation(
    device, pairs, length, window, tmp_path, monkeypatch
):
    pair, seen = pairs("qwen3"), []
    sliding = {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]} if window else {}
    dflash.save(tmp_path / "block", pair.model, **sliding)
    with steelyard.load(pair.path, device=device, context=400, draft=tmp_path / "block") as engine:
        backend, run = engine.core.local_backend, engine.core.local_backend.run

        def watched(step):
            results = run(step)
            if step.pass_name == DRAFT:
                logits = backend.read(backend.program.trace.ops[-1].logits, len(results))
                seen.append((list(scheduler_of(engine).running[0].tokens), logits))
            return results

        monkeypatch.setattr(backend, "run", watched)
        for _ in range(2):  # the second from the prefix cache
            engine.generate(tiny.tokens(length), max_tokens=12, logit_bias={dflash.MASK: 3})
    assert {len(logits) + 1 for _, logits in seen} >= {8, 2}  # the block shrinks near the end
    for tokens, logits in seen:
        expected = dflash.block_logits(pair.weights, pair.model, tokens, block=len(logits) + 1, window=window)
        assert tiny.mean_kl(expected, logits) < BOUNDS[device] / 10


@pytest.mark.parametrize("draft", DRAFTS)
def test_a_request_that_ends_within_a_block_of_the_context(pairs, draft):
    pair, asked = pairs("qwen3"), {"device": "cpu", "context": 64}
    with (
        steelyard.load(pair.path, **asked) as plain,
        steelyard.load(pair.path, draft=pair.drafts[draft], **asked) as engine,
    ):
        for length in (44, 48, 56, 61, 62, 63):
            for most in (None, 64 - length, 63 - length):
                choices = {"max_tokens": most, "logit_bias": {1: 100}}
                assert engine.generate([1] * length, **choices) == plain.generate([1] * length, **choices)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_stop_strings_and_grammars_through_the_server(smollm, draft):
    schema = {"type": "object", "properties": {"words": {"type": "array", "items": {"type": "string"}}}}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
    messages = [{"role": "user", "content": "Repeat this: red green blue pink grey, red green blue pink grey."}]
    replies = []
    for asked in ({}, {"draft": smollm if draft == "itself" else draft}):
        with serving(smollm, device="cpu", context=256, batch=2, **asked) as server:
            for extra in ({"stop": "pink"}, formatted):
                reply = server.client.chat.completions.create(
                    model=server.resident.name, messages=messages, max_tokens=20, temperature=0, **extra
                )
                replies.append(
                    (reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.total_tokens)
                )
            metrics = dict(
                line.split()
                for line in server.http.get("/metrics").text.splitlines()
                if "draft" in line and line[0] != "#"
            )
    assert replies[:2] == replies[2:]
    assert replies[0][1] == "stop" and json.dumps(replies[1][0]).startswith('"{')
    assert (
        0
        < float(metrics["steelyard_draft_accepted_tokens_total"])
        <= float(metrics["steelyard_draft_proposed_tokens_total"])
    )


def chi_square_of_second_tokens(pair):
    """Over 600 seeds, against the target's own distribution; with three likely first tokens and three second ones."""
    prompt, expected = tiny.tokens(6), {}

    def top_logprobs(ids):
        logits = tiny.logits(pair.model, ids)[-1].astype(np.float64)
        best = np.argsort(-logits)[:3]
        return dict(zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True))

    for first, chance in top_logprobs(prompt).items():
        expected |= {(first, second): 600 * chance * then for second, then in top_logprobs([*prompt, first]).items()}
    with steelyard.load(pair.path, device="cpu", context=16, threads=1, draft=pair.drafts["model"]) as engine:
        replies = [engine.generate(prompt, max_tokens=3, temperature=1.0, top_k=3, seed=seed) for seed in range(600)]
    assert sum(reply.draft.proposed for reply in replies) == 600
    found = Counter(tuple(reply.token_ids[:2]) for reply in replies)
    return sum((found[each] - expected.get(each, 0)) ** 2 / expected.get(each, 0.5) for each in {*found, *expected})


def test_sampled_tokens_have_the_targets_distribution_and_a_biased_rule_does_not(pairs, monkeypatch):
    beyond_chance = 26.1  # with 8 degrees of freedom, one time in a thousand
    assert chi_square_of_second_tokens(pairs("qwen3")) < beyond_chance
    monkeypatch.setattr(verify, "accepts", lambda sampled, proposed: proposed <= sampled or proposed % 2 == 0)
    assert chi_square_of_second_tokens(pairs("qwen3")) > beyond_chance

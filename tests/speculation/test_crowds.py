"""A crowd costs no more with a draft than without, and drafting comes back after it."""

import pytest

import steelyard
from steelyard.engine.sampling import GenerationConfig
from support import tiny
from support.inside import make_lag

pytestmark = pytest.mark.usefixtures("insisting")

ASKED = {"device": "cpu", "context": 192, "batch": 3, "threads": 1}
SAMPLED = {"temperature": 1.0, "seed": 1}
PROMPTS = [tiny.tokens(70, seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def three_is_a_crowd(monkeypatch):
    monkeypatch.setattr("steelyard.scheduler.scheduler.CROWD", 3)
    monkeypatch.setattr("steelyard.scheduler.scheduler.CALM_STEPS", 10)


def run_together(engine, lengths):
    """The replies of these lengths, and what the device was given for them."""
    device, steps = make_lag(engine), []
    launch = device.launch

    def watched(step):
        spans = [(span.start, len(span.tokens), bool(span.carry)) for span in step.spans]
        steps.append((step.pass_name, spans, len(step.outputs)))
        return launch(step)

    device.launch = watched
    core = engine.core
    configs = [GenerationConfig().with_options(SAMPLED | {"max_tokens": length}) for length in lengths]
    generations = [core.prepare(prompt, config) for prompt, config in zip(PROMPTS, configs, strict=True)]
    with core.running(*generations):
        for generation in generations:
            core.wait(generation)
    return generations, steps


@pytest.mark.parametrize(
    ("family", "draft"), [("qwen3", "ngram"), ("qwen3", "model"), ("qwen3", "block"), ("qwen3_5_moe_text", "model")]
)
def test_a_crowd_runs_the_plain_steps_to_its_last_token(pairs, family, draft):
    pair, lengths = pairs(family), (30, 33, 36)
    with steelyard.load(pair.path, **ASKED) as plain:
        expected, plain_steps = run_together(plain, lengths)
    with steelyard.load(pair.path, draft=pair.drafts[draft], **ASKED) as engine:
        replies, steps = run_together(engine, lengths)
    assert steps == plain_steps
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]


def test_a_small_model_makes_up_for_the_pages_that_it_skipped(pairs):
    """It drafts for itself, so it is right only if its cache is whole."""
    path = pairs("qwen3").path
    with steelyard.load(path, draft=path, **ASKED) as engine:
        (_, short, long), _ = run_together(engine, (40, 40, 70))
        assert 0 < long.draft_stats.accepted == long.draft_stats.proposed <= 70 - 40 - 10
        later = engine.generate(PROMPTS[1] + short.token_ids, max_tokens=30, **SAMPLED)
        assert later.usage.cached_tokens == 96 and later.draft.accepted == later.draft.proposed > 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_a_draft_that_cannot_catch_up_reads_no_gap_and_has_the_prefix_computed_again(pairs, family):
    pair = pairs(family)
    recurrent = family != "qwen3"
    with steelyard.load(pair.path, draft=pair.path if recurrent else pair.drafts["block"], **ASKED) as engine:
        (_, _, long), _ = run_together(engine, (5, 5, 30))
        first, second, third = (engine.generate(PROMPTS[0], max_tokens=12, **SAMPLED) for _ in range(3))
    assert [reply.usage.cached_tokens for reply in (first, second, third)] == [64, 0, 64]
    assert long.draft_stats.proposed == first.draft.proposed == 0
    for reply in (second, third):
        assert reply.token_ids == first.token_ids and reply.draft.proposed
        assert reply.draft.accepted == reply.draft.proposed or not recurrent

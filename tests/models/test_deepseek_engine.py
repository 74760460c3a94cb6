"""Latent and compressed caches under each thing that the scheduler does, against `transformers`.

The cache is float32, since rounding it may tip a near tie in an indexer or a router, which no bound on KL allows for.
"""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from models.deepseek_cases import tiny_model

import steelyard
from steelyard.backends.reference.registry import ReferenceRegistry
from support import dflash, tiny
from support.oracle import BOUNDS, QUANTIZED_BOUND

BOUND = BOUNDS["reference"]
KINDS_OF_CACHE = ["v32", "v4", "v4-odd-ratios"]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def saved(name, **changes):
        model = tiny_model(name, **changes)
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return SimpleNamespace(model=model, folder=folder)

    return saved


def load(path, context, **options):
    return steelyard.load(path, device="reference", context=context, **{"kv_dtype": "f32"} | options)


def assert_logits_match(engine, model, tokens):
    assert tiny.mean_kl(tiny.logits(model, tokens), engine.logits(tokens)) <= BOUND


def assert_greedy(model, *replies):
    """Every token is the one that `transformers` ranks first, after the tokens before it."""
    for reply in replies:
        logits = tiny.logits(model, reply.prompt_token_ids + reply.token_ids)[len(reply.prompt_token_ids) - 1 : -1]
        sampled = logits[np.arange(len(logits)), reply.token_ids]
        assert (logits.max(1) - sampled).max() < 1e-3


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 37])
@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_chunks_may_end_anywhere(case, name, chunk, monkeypatch):
    """Chunks of one token are decode steps. Windows roll, since they are much shorter than the context."""
    monkeypatch.setattr(ReferenceRegistry, "chunk", chunk)
    with load(case(name).folder, 300) as engine:
        assert_logits_match(engine, case(name).model, tiny.tokens(140 if chunk == 1 else 270))


@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_a_batch_that_is_preempted(case, name):
    prompts = [tiny.tokens(length, seed=length) for length in (125, 58, 3)]
    with load(case(name).folder, 192, batch=3, cache_tokens=224) as engine:
        assert_greedy(case(name).model, *engine.generate(prompts, max_tokens=40, temperature=0))
        assert engine.core.stats().preemptions


@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_prompts_that_share_a_prefix_and_part_inside_a_run(case, name):
    """Each finishes the second run of 128 in its own way, after pages and a snapshot that all of them share."""
    prefix = tiny.tokens(170)
    prompts = [prefix + tiny.tokens(95, seed=seed) for seed in (1, 2, 3)]
    with load(case(name).folder, 1024, batch=2) as engine:
        for prompt in (*prompts, prompts[1]):
            assert_greedy(case(name).model, engine.generate(prompt, max_tokens=6, temperature=0))
        assert engine.core.stats().reused_tokens >= 160 + 256


@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_rejected_draft_tokens_leave_no_trace(case, name, monkeypatch):
    """The prompt holds every token that the bias allows, in many orders, so a look-up guesses often and badly."""
    monkeypatch.setattr("steelyard.engine.speculation.speculator.Speculator.verifies_all", True)
    prompt = tiny.tokens(110, vocabulary=3)
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 0, "logit_bias": dict.fromkeys(range(3), 100)}
    with load(case(name).folder, 256) as plain, load(case(name).folder, 256, draft="ngram") as drafting:
        reply = drafting.generate(prompt, **options)
        assert reply == plain.generate(prompt, **options)
    assert 0 < reply.draft.accepted < reply.draft.proposed


def test_a_draft_that_reads_hidden_states_is_refused_by_several_streams(case, tmp_path):
    dflash.save(tmp_path / "draft", case("v4").model, taps=(0,))
    with pytest.raises(steelyard.Refused, match="several residual streams"):
        load(case("v4").folder, 64, draft=tmp_path / "draft")


@pytest.mark.parametrize(("kv_dtype", "bound"), [("f16", BOUND), ("int8", 0.005)])
@pytest.mark.parametrize("name", ["v2-lite", "v4"])
def test_narrower_caches(case, name, kv_dtype, bound):
    """Every expert and every entry is chosen, so that there is no tie to tip."""
    dense = case(name, num_experts_per_tok=12, index_topk=64)
    tokens = tiny.tokens(140)
    with load(dense.folder, 256, kv_dtype=kv_dtype) as engine:
        assert tiny.mean_kl(tiny.logits(dense.model, tokens), engine.logits(tokens)) <= bound


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_an_indexer_that_skips_most_entries_of_an_8_bit_cache(case, name, fast_device):
    """No near tie is avoided. It chooses enough entries that none of them decides a row, as released models do."""
    sparse = case(name, index_topk=256 if name == "v32" else 64)  # V4's entries each stand for 4 tokens
    tokens = tiny.tokens(1000)
    with steelyard.load(sparse.folder, device=fast_device, context=1024, kv_dtype="int8") as engine:
        assert tiny.mean_kl(tiny.logits(sparse.model, tokens), engine.logits(tokens)) <= QUANTIZED_BOUND


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("name", ["v2-biases", "v32", "v4-odd-ratios"])
def test_ranks(case, name, layout):
    with load(case(name).folder, 128, **layout) as engine:
        assert_logits_match(engine, case(name).model, tiny.tokens(90))
        assert_greedy(case(name).model, engine.generate(tiny.tokens(78), max_tokens=6, temperature=0))

"""Whole models whose experts are in host memory, against `transformers`. On `cpu` its own arena plays the card."""

from contextlib import nullcontext

import psutil
import pytest
from models import major_cases

import steelyard
from steelyard.backends.offload import experts
from steelyard.backends.offload.expert_cache import ExpertCache
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.engine.speculation.speculator import Speculator
from steelyard.spec.program import Offload
from support import tiny
from support.inside import executor_of, scheduler_of
from support.oracle import BOUNDS, assert_replies

IDS = tiny.tokens(170, vocabulary=100)
# The bias makes replies repeat themselves, so that drafts are accepted.
GREEDY = {"max_tokens": 30, "temperature": 0, "logprobs": True, "logit_bias": dict.fromkeys(range(3), 12)}
ONE_SLOT = {"context": 256, "threads": 2, "offload": Offload(expert_slots=1)}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(experts, "MOST_IN_BATCH", 2)


@pytest.mark.parametrize("case", ["gemma4-experts", "nemotron-latent", "v3", "v4"])
def test_a_streamed_prompt_and_a_reply_that_the_cpu_shares(case, fast_device, tmp_path):
    model = major_cases.saved(case, tmp_path)
    with steelyard.load(tmp_path, device=fast_device, **ONE_SLOT) as engine:
        cache = executor_of(engine).expert_cache
        cache.link_share = 0.5  # so that a GPU takes guests, whatever it measured
        assert cache.streams(len(IDS))
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= BOUNDS[fast_device]
        assert_replies(model, [IDS[:9]], [engine.generate(IDS[:9], **GREEDY)])
        assert cache.hits and cache.misses


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    return major_cases.saved("gpt-oss", folder), folder


@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_a_batch_with_the_prefix_cache_and_a_draft(draft, gpt_oss, fast_device, monkeypatch):
    monkeypatch.setattr(Speculator, "verifies_all", True)
    model, folder = gpt_oss
    prompts = [IDS[:70], IDS[:12] * 6, [5]]
    draft = folder if draft == "itself" else draft
    with steelyard.load(folder, device=fast_device, batch=3, draft=draft, **ONE_SLOT) as engine:
        for _ in range(2):
            assert_replies(model, prompts, engine.generate(prompts, **GREEDY))
        assert engine.core.stats().draft.proposed
        assert scheduler_of(engine).counts.reused_tokens


def test_a_transfer_that_is_interrupted_leaves_no_slot_to_be_trusted(gpt_oss, fast_device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, folder = gpt_oss
    with steelyard.load(folder, device=fast_device, **ONE_SLOT) as engine:
        engine.logits(IDS)  # which borrows the slots, so that the next step must fill them
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ExpertCache, "_send", interrupt)
            engine.generate(IDS[:9], **GREEDY)
        assert_replies(model, [IDS[:9]], [engine.generate(IDS[:9], **GREEDY)])


@pytest.mark.parametrize("fails", [False, True], ids=["closed", "failed"])
def test_no_thread_outlives_the_engine(fails, gpt_oss, monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def fail(*_):
        raise MemoryError

    before = threads()
    if fails:
        monkeypatch.setattr(ExpertCache, "reset", fail)
        with pytest.raises(MemoryError):
            steelyard.load(gpt_oss[1], device="cpu", **ONE_SLOT)
    else:
        with steelyard.load(gpt_oss[1], device="cpu", **ONE_SLOT):
            assert threads() - before
    assert not threads() - before


@pytest.mark.cuda
def test_a_host_that_cannot_pin_memory(gpt_oss, monkeypatch):
    from steelyard.backends.cuda.driver import cu

    monkeypatch.setattr(cu, "cuMemHostRegister", lambda *_: (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
    model, folder = gpt_oss
    with pytest.warns(UserWarning, match="cannot pin"), steelyard.load(folder, device="cuda", **ONE_SLOT) as engine:
        assert_replies(model, [IDS], [engine.generate(IDS, **GREEDY)])


@pytest.mark.cuda
def test_a_step_ends_without_a_token_once_the_worker_has_gone(gpt_oss, monkeypatch):
    """Which is what happens to the steps that are in flight as an engine closes."""
    serve = HostExperts.serve

    def serve_nothing(*arguments, **keywords):
        with serve(*arguments, **keywords):
            return nullcontext(lambda: None)

    monkeypatch.setattr(HostExperts, "serve", serve_nothing)
    with steelyard.load(gpt_oss[1], device="cuda", **ONE_SLOT) as engine:
        step = Step(1, [Span([5], 0, [0], window_table=[0])], [Output(0, 1, SamplingParams())])
        assert executor_of(engine).run(step)[0].token < 0

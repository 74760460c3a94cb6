"""Whole models against `transformers`: each kind of family, with batches, drafts and parts in host memory."""

import pytest
import transformers

import steelyard
from support import tiny, zoo
from support.command import steelyard as command
from support.oracle import BOUNDS, assert_engine_matches, assert_matches, assert_replies
from support.vulkan_products import only_buckets_of

pytestmark = [pytest.mark.vulkan, pytest.mark.filterwarnings("ignore:.*is no GPU but software")]

BOUND = BOUNDS["vulkan"]


def test_a_llama(tiny_folder):
    """Lavapipe takes seconds to build each shader of a large step, so the other tests here are left to the night."""
    with only_buckets_of([1, 16]):
        assert_matches(tiny_folder, tiny.build(), "vulkan", BOUND, tiny.tokens(12), generate=4)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_each_family(family, saved):
    assert_matches(saved[family], zoo.build(family), "vulkan", BOUND, tiny.tokens(70), generate=4)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"kv_dtype": "int8"}), ("qwen3_5_text", {"draft": "ngram"}), ("gemma2", {"draft": "ngram"})],
)
def test_a_batch(family, settings, saved):
    prompts = [tiny.tokens(8, seed) * repeats for seed, repeats in enumerate((1, 5, 3))]
    with steelyard.load(saved[family], device="vulkan", context=64, batch=3, **settings) as engine:
        replies = engine.generate(prompts, max_tokens=12, temperature=0, logprobs=True)
    assert_replies(zoo.build(family), prompts, replies)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "share", "split"),
    [("qwen3_moe", 0.4, "the experts are in host memory"), ("llama", 0.3, "the CPU runs")],
)
def test_a_model_that_does_not_fit(family, share, split, saved, monkeypatch):
    from steelyard.planner import host
    from steelyard.planner.peaks import Peaks

    monkeypatch.setattr(host, "cached_peaks", lambda name: Peaks(10e9, {}, "measured"))
    settings = {"device": "vulkan", "context": 64, "host_memory": "8GiB"}
    (rank,) = steelyard.plan(saved[family], **settings).ranks
    memory = rank.total - int(share * rank.weights)
    model = zoo.build(family)
    with pytest.warns(UserWarning, match=split), steelyard.load(saved[family], memory=memory, **settings) as engine:
        assert_engine_matches(engine, lambda ids: tiny.logits(model, ids), BOUND, tiny.tokens(40), generate=4)


@pytest.mark.slow
@pytest.mark.nightly
def test_smollm2(smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    with steelyard.load(smollm, device="vulkan", context=64) as engine:
        prompt = engine.tokenizer.encode("A steelyard is a balance with arms of unequal length. To weigh a load, you")
        assert_engine_matches(engine, lambda ids: tiny.logits(model, ids), BOUND, prompt, generate=4)


@pytest.mark.slow
@pytest.mark.nightly
def test_an_audit_is_clean_and_ops_are_timed(tiny_folder):
    report = command("audit", tiny_folder, "--device", "vulkan", "--context", "16", "--json").json
    assert report["findings"] == []
    assert report["measured_bytes"] >= sum(line["planned_bytes"] for line in report["lines"][:4])
    sizes = ("--prompt", "8", "--generate", "2", "--repeats", "1")
    timed = command("bench", tiny_folder, "--device", "vulkan", *sizes, "--ops", "--json").json
    assert all(op["seconds"] > 0 for op in timed["ops"]["decode"])

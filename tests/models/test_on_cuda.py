"""Families on a GPU. tests/engine/test_families.py has the zoo's, and test_relatives.py its own."""

import pytest
from models import attention_cases, hybrid_cases, inkling_cases, qwen4_cases, tail_cases

import steelyard
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.engine.speculation.speculator import Speculator
from steelyard.spec.program import Offload, Space
from support import command, tiny, zoo
from support.described import save_described
from support.families import TINY, skip_unless_transformers_has, transformers_has
from support.inside import scheduler_of
from support.oracle import BOUNDS, QUANTIZED_BOUND, assert_replies

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:backends/bounds.py")]

IDS = tiny.tokens(170, vocabulary=100)
# The bias makes replies repeat themselves, so that drafts are accepted.
GREEDY = {"max_tokens": 40, "temperature": 0, "logprobs": True, "logit_bias": dict.fromkeys(range(3), 12)}
MODULES = {
    case: module
    for module in (attention_cases, hybrid_cases, qwen4_cases, inkling_cases, tail_cases)
    for case, (family, _) in module.CASES.items()
    if family not in zoo.FAMILIES
}
# Between them they have every op and field that the zoo lacks.
RICHEST = ["gemma4-small", "gemma4-experts", "gpt-oss", "glm-groups", "minimax", "nemotron-latent", "granite4"]
RICHEST += ["llama4", "lfm2-moe", "cohere2", "flex-olmo"]
RICHEST += ["glm5-next", "mimo", "minimax-m3", "flash-next", "inkling-odd"]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that a short sequence takes a large step and a small one, and windows roll."""
    monkeypatch.setattr(CudaRegistry, "chunk", 128)


def saved(case, folder):
    model_type, options = MODULES[case].CASES[case]
    if not transformers_has(model_type):
        return save_described(TINY | options | {"model_type": model_type}, folder)
    skip_unless_transformers_has(model_type)
    model = MODULES[case].tiny_model(case)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", MODULES)
def test_logits_are_those_of_transformers(case, tmp_path):
    model = saved(case, tmp_path)
    with steelyard.load(tmp_path, device="cuda", context=256) as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= BOUNDS["cuda"]
        reply = engine.generate(IDS[:40], **GREEDY)
    assert_replies(model, [IDS[:40]], [reply])


@pytest.mark.parametrize("case", RICHEST)
def test_an_8_bit_cache(case, tmp_path):
    model = saved(case, tmp_path)
    with steelyard.load(tmp_path, device="cuda", context=256, kv_dtype="int8") as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= QUANTIZED_BOUND


@pytest.mark.parametrize("case", RICHEST)
def test_a_batch_with_the_prefix_cache_and_a_draft(case, tmp_path, monkeypatch):
    monkeypatch.setattr(Speculator, "verifies_all", True)
    model = saved(case, tmp_path)
    prompts = [IDS[:70], IDS[:12] * 6, [5]]
    with steelyard.load(tmp_path, device="cuda", context=256, batch=3, draft="ngram") as engine:
        for _ in range(2):
            assert_replies(model, prompts, engine.generate(prompts, **GREEDY))
        assert engine.core.stats().draft.accepted
        assert scheduler_of(engine).counts.reused_tokens


@pytest.mark.parametrize("case", RICHEST)
def test_preemption(case, tmp_path):
    model = saved(case, tmp_path)
    prompts = [tiny.tokens(length, seed=length, vocabulary=100) for length in (125, 58, 3)]
    with steelyard.load(tmp_path, device="cuda", context=192, batch=3, cache_tokens=224) as engine:
        assert_replies(model, prompts, engine.generate(prompts, **GREEDY))
        assert engine.core.stats().preemptions


@pytest.mark.parametrize("case", ["flash-next", "inkling-odd", "glm5-next", "mimo", "minimax-m3"])
def test_experts_and_tables_in_host_memory(case, tmp_path):
    """The first has a table of n-grams, and the second runs the same experts in several passes."""
    model = saved(case, tmp_path)
    offload = Offload(expert_slots=3, tables=Space.HOST)
    with steelyard.load(tmp_path, device="cuda", context=256, threads=2, offload=offload) as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= BOUNDS["cuda"]
        reply = engine.generate(IDS[:40], **GREEDY)
    assert_replies(model, [IDS[:40]], [reply])


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    "case", ["gemma4-small", "nemotron-latent", "glm5-next", "minimax-m3", "flash-next", "inkling"]
)
def test_the_audit_is_clean(case, tmp_path):
    saved(case, tmp_path)
    audit = command.steelyard("audit", tmp_path, "--device", "cuda", "--context", "600", "--batch", "2", "--json")
    assert audit.json["ok"]

"""The families with latent or compressed attention on a GPU, against `transformers`."""

import pytest
import transformers
from models import deepseek_cases
from models.test_deepseek_formats import LATENT_FP8, V4_FP8, redraw_experts_in_fp4

import steelyard
from steelyard.backends.cuda.registry import CudaRegistry
from steelyard.engine.speculation.speculator import Speculator
from support import command, tiny
from support.headers import edit_config, edit_tensors
from support.oracle import BOUNDS, QUANTIZED_BOUND, assert_replies
from support.packed_folder import pack_folder

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:backends/bounds.py")]

IDS = tiny.tokens(170, vocabulary=100)
# The bias makes replies repeat themselves, so that drafts are accepted.
GREEDY = {"max_tokens": 40, "temperature": 0, "logprobs": True, "logit_bias": dict.fromkeys(range(3), 12)}
# V3.2 chooses every entry here. In replies that repeat themselves, up to a third of its choices can tip.
KINDS_OF_CACHE = {"v3": {}, "v32": {"index_topk": 256}, "v4": {}, "v4-odd-ratios": {}}

WIDE = {"hidden_size": 256, "moe_intermediate_size": 128, "q_lora_rank": 128, "qk_rope_head_dim": 64}
WIDE |= {"num_experts_per_tok": 12, "index_head_dim": 128, "index_topk": 256}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 256}
RELEASED = {
    "v32": (_LATENT | {"n_group": 1, "topk_group": 1}, LATENT_FP8),
    "v4": ({"head_dim": 512, "o_lora_rank": 128}, V4_FP8),
}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that a short sequence takes a large step and a small one, and windows roll."""
    monkeypatch.setattr(CudaRegistry, "chunk", 128)


def saved(case, folder, **changes):
    model = deepseek_cases.tiny_model(case, **changes)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", deepseek_cases.CASES)
def test_logits_are_those_of_transformers(case, tmp_path):
    model = saved(case, tmp_path)
    ids = deepseek_cases.without_near_ties(model, IDS) if case == "v32" else IDS
    with steelyard.load(tmp_path, device="cuda", context=256) as engine:
        assert tiny.mean_kl(tiny.logits(model, ids), engine.logits(ids)) <= BOUNDS["cuda"]


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
@pytest.mark.parametrize("case", ["v2-lite", "v32", "v4"])
def test_an_8_bit_cache(case, kv_dtype, tmp_path):
    """Every expert and every entry is chosen, so that there is no tie to tip."""
    model = saved(case, tmp_path, num_experts_per_tok=12, n_group=1, topk_group=1, index_topk=len(IDS))
    with steelyard.load(tmp_path, device="cuda", context=256, kv_dtype=kv_dtype) as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= QUANTIZED_BOUND


@pytest.mark.parametrize("case", ["v32", "v4"])
def test_fp8_in_blocks_of_128_as_released(case, tmp_path):
    """Attention has its real widths. Every expert and entry is chosen, so that there is no tie to tip."""
    sizes, modules = RELEASED[case]
    saved(case, tmp_path / "source", **WIDE | sizes)
    if case == "v4":
        edit_tensors(tmp_path / "source", deepseek_cases.release_v4)
    pack_folder(tmp_path / "source", "FP8", tmp_path / "packed", tmp_path / "plain", modules)
    if case == "v4":
        redraw_experts_in_fp4(tmp_path / "plain", tmp_path / "packed")
        edit_config(tmp_path / "packed", expert_dtype="fp4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    with steelyard.load(tmp_path / "packed", device="cuda", context=256) as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= QUANTIZED_BOUND


@pytest.mark.parametrize("case", KINDS_OF_CACHE)
def test_a_batch_with_the_prefix_cache_and_a_draft(case, tmp_path, monkeypatch):
    monkeypatch.setattr(Speculator, "verifies_all", True)
    model = saved(case, tmp_path, **KINDS_OF_CACHE[case])
    prompts = [IDS[:140], IDS[:12] * 6, IDS[100:140]]
    with steelyard.load(tmp_path, device="cuda", context=256, batch=3, draft="ngram") as engine:
        for _ in range(2):
            assert_replies(model, prompts, engine.generate(prompts, **GREEDY))
        assert engine.core.stats().draft.accepted
        assert engine.core.stats().reused_tokens


@pytest.mark.parametrize("case", KINDS_OF_CACHE)
def test_preemption(case, tmp_path):
    model = saved(case, tmp_path, **KINDS_OF_CACHE[case])
    prompts = [tiny.tokens(length, seed=length, vocabulary=100) for length in (110, 58, 33)]
    with steelyard.load(tmp_path, device="cuda", context=192, batch=3, cache_tokens=256) as engine:
        assert_replies(model, prompts, engine.generate(prompts, **GREEDY))
        assert engine.core.stats().preemptions


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
@pytest.mark.filterwarnings("ignore:.*share each GPU")
@pytest.mark.parametrize(("case", "layout"), [("v32-biases", {"tp": 2}), ("v4", {"tp": 2}), ("v4", {"pp": 2})], ids=str)
def test_ranks(case, layout, tmp_path, monkeypatch):
    monkeypatch.undo()  # the ranks' processes plan with the usual chunk
    model = saved(case, tmp_path)
    with steelyard.load(tmp_path, device="cuda", context=256, **layout) as engine:
        assert tiny.mean_kl(tiny.logits(model, IDS), engine.logits(IDS)) <= BOUNDS["cuda"]


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("case", ["v32", "v4"])
def test_the_audit_is_clean(case, tmp_path):
    saved(case, tmp_path)
    audit = command.steelyard("audit", tmp_path, "--device", "cuda", "--context", "600", "--batch", "2", "--json")
    assert audit.json["ok"]

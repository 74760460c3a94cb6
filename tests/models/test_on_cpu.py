"""The major families outside the zoo, on `cpu`. test_every_family.py has their GGUFs and their ranks."""

import pytest
from models.deepseek_cases import without_near_ties
from models.major_cases import MODULES, saved

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from support import command, tiny
from support.invariance import assert_no_bit_changes
from support.oracle import BOUNDS, QUANTIZED_BOUND
from support.quantize import quantize

IDS = tiny.tokens(110, vocabulary=100)
# Between them they have every op and field that only these families use.
RICHEST = ["gpt-oss", "gemma4-small", "gemma4-experts", "glm-groups", "minimax", "nemotron-latent", "v3"]
RICHEST += ["v32", "v4", "v4-odd-ratios"]
INDEXED = [case for case, module in MODULES.items() if "index_topk" in module.CASES[case][1]]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that a short sequence takes several steps, and windows roll."""
    monkeypatch.setattr(CpuRegistry, "chunk", 64)


def logits_on_cpu(folder, **options):
    with steelyard.load(folder, device="cpu", context=256, **options) as engine:
        return engine.logits(IDS)


@pytest.mark.parametrize("case", MODULES)
def test_logits_are_those_of_transformers(case, tmp_path):
    expected = tiny.logits(saved(case, tmp_path), IDS)
    actual = logits_on_cpu(tmp_path)
    assert tiny.mean_kl(expected, actual) <= BOUNDS["cpu"]
    assert tiny.mean_kl(expected[-20:], actual[-20:]) <= BOUNDS["cpu"]
    if case not in INDEXED:
        assert tiny.mean_kl(expected, logits_on_cpu(tmp_path, kv_dtype="int8")) <= QUANTIZED_BOUND


@pytest.mark.parametrize("case", INDEXED)
def test_an_indexer_with_an_8_bit_cache(case, tmp_path):
    """Rounding tips near ties, and in a random model one entry in six then changes a row wholly.

    So the choices are held against the reference, which rounds alike, and the rounding against `transformers` where
    every entry is chosen.
    """
    saved(case, tmp_path)
    with steelyard.load(tmp_path, device="reference", context=256, kv_dtype="int8") as engine:
        assert tiny.mean_kl(engine.logits(IDS), logits_on_cpu(tmp_path, kv_dtype="int8")) <= BOUNDS["cpu"]
    dense = MODULES[case].tiny_model(case, index_topk=len(IDS))
    dense.save_pretrained(tmp_path)
    assert tiny.mean_kl(tiny.logits(dense, IDS), logits_on_cpu(tmp_path, kv_dtype="int8")) <= QUANTIZED_BOUND


@pytest.mark.slow
@pytest.mark.usefixtures("lasting_ranks")
def test_an_indexer_on_two_ranks_where_no_tie_is_near(tmp_path, monkeypatch):
    monkeypatch.undo()  # the ranks' processes plan with the usual chunk
    model = saved("v32", tmp_path)
    ids = without_near_ties(model, IDS)
    with steelyard.load(tmp_path, device="cpu", context=256, tp=2) as engine:
        assert tiny.mean_kl(tiny.logits(model, ids), engine.logits(ids)) <= BOUNDS["cpu"]


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_an_8_bit_cache_leaves_an_indexers_keys_in_16_bits(kv_dtype, tmp_path):
    """Each of the two layers has a latent of 40 channels and a key of 12."""
    saved("v32", tmp_path)
    narrow, wide = (steelyard.plan(tmp_path, device="cpu", kv_dtype=name).ranks[0] for name in (kv_dtype, "f16"))
    latent_bytes = {"int8": 2 * 34, "fp8": 40}[kv_dtype]
    assert (narrow.kv_bytes_per_token, wide.kv_bytes_per_token) == (2 * (latent_bytes + 24), 2 * (80 + 24))


@pytest.mark.parametrize("case", RICHEST)
def test_chunks_batches_the_prefix_cache_and_a_draft_change_no_bit(case, tmp_path, monkeypatch):
    saved(case, tmp_path)
    assert_no_bit_changes(tmp_path, monkeypatch)


@pytest.mark.parametrize("case", ["v32", "v4"])
def test_preemption_changes_no_bit(case, tmp_path):
    saved(case, tmp_path)
    prompts = [tiny.tokens(length, seed=length, vocabulary=100) for length in (125, 58, 3)]
    choices = {"max_tokens": 40, "temperature": 0, "logprobs": True}
    with steelyard.load(tmp_path, device="cpu", context=192, batch=3, cache_tokens=224, kv_dtype="int8") as engine:
        together = engine.generate(prompts, **choices)
        assert engine.core.stats().preemptions
    with steelyard.load(tmp_path, device="cpu", context=192, kv_dtype="int8") as engine:
        for prompt, reply in zip(prompts, together, strict=True):
            assert engine.generate(prompt, **choices).logprobs == reply.logprobs


def test_an_indexers_scores_are_in_the_plan(tmp_path):
    """A float for each entry, in each of the 8 rows that are scored at once. The block table grows a little too."""
    saved("v32", tmp_path)
    short, long = (steelyard.plan(tmp_path, device="cpu", context=context).ranks[0] for context in (256, 1024))
    assert long.workspace - short.workspace == pytest.approx(8 * 4 * (1024 - 256), abs=512)


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("case", ["gemma4-small", "nemotron-latent", "v3", "v32", "v4"])
def test_the_audit_is_clean(case, tmp_path):
    saved(case, tmp_path)
    assert command.steelyard("audit", tmp_path, "--device", "cpu", "--context", "600", "--batch", "2", "--json").json[
        "ok"
    ]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("gpt-oss", "experts with biases"),
        ("nemotron-latent", "experts with .* no gate"),
        ("gemma4-few-inputs", "an embedding for each layer"),
        ("gemma4-unified", "another layer's KV cache"),
        ("v3", "latent attention"),
        ("v4", "experts with .* a limit"),
    ],
)
def test_what_calibration_would_get_wrong_is_not_quantized(case, cause, tmp_path):
    saved(case, tmp_path / "source")
    with pytest.raises(steelyard.Refused, match=cause):
        quantize(tmp_path / "source", tmp_path / "out", "R8")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4-experts", "glm-groups", "minimax", "nemotron-dense"])
def test_the_others_are(case, tmp_path):
    model = saved(case, tmp_path / "source")
    out = quantize(tmp_path / "source", tmp_path / "out", "R8")
    assert tiny.mean_kl(tiny.logits(model, IDS), logits_on_cpu(out)) <= QUANTIZED_BOUND

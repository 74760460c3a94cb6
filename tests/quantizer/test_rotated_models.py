"""Models in r4 and r8. tests/engine/test_every_case.py runs every family in them, on every back end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import steelyard
from support import command, tiny, zoo
from support.packed_folder import pack_folder
from support.quantize import dequantized, quantize

STORED = Path(__file__).with_name("rotated-v1")
PROMPT = tiny.tokens(200, seed=5)


def logits_of(path, prompt=PROMPT):
    with steelyard.load(path, device="reference", context=len(prompt)) as engine:
        return engine.logits(prompt)


def test_a_stored_model_of_version_1_still_runs(device):
    """Its logits came from `transformers`, given the weights as the specification decodes them."""
    expected = json.loads((STORED / "expected.json").read_text())
    assert steelyard.check(STORED).ok
    with steelyard.load(STORED, device=device, context=32) as engine:
        found = engine.logits(expected["prompt"])[-1]
    np.testing.assert_allclose(found, expected["logits"], atol=0.01 if device == "reference" else 0.15)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("format_version", 2, "format_version 2; this Steelyard reads up to version 1"), ("formats", {}, "mismatched")],
)
def test_a_config_that_does_not_suit_is_refused(tmp_path, key, value, message):
    config = json.loads((STORED / "config.json").read_text())
    config["quantization_config"][key] = value
    (shutil.copytree(STORED, tmp_path / "m") / "config.json").write_text(json.dumps(config))
    assert message in " ".join(command.steelyard("check", tmp_path / "m", "--json", status=1).json["reasons"])


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "mixtral", "qwen3_5_moe_text"])
def test_calibration_beats_plain_rounding(saved, family, fast_device, tmp_path):
    base = logits_of(saved[family])
    plain, calibrated = (
        tiny.mean_kl(base, logits_of(quantize(saved[family], tmp_path / str(tokens), "r4", tokens, fast_device)))
        for tokens in (0, 4096)
    )
    assert calibrated < 0.95 * plain


def test_widths_that_no_rotation_divides_stay_floats(tmp_path):
    source = tiny.save(zoo.build("qwen3_moe", narrow=True), tmp_path / "source")
    out = quantize(source, tmp_path / "out", "r8", 600)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert tiny.mean_kl(tiny.logits(oracle, PROMPT), logits_of(out)) < 0.01


def test_a_packed_source_is_unpacked(saved, tmp_path):
    pack_folder(saved["mixtral"], "AWQ", tmp_path / "awq", tmp_path / "twin")
    outs = (quantize(tmp_path / name, tmp_path / f"{name}-r8", "r8") / "model.safetensors" for name in ("awq", "twin"))
    assert len({out.read_bytes() for out in outs}) == 1


@pytest.mark.slow
def test_a_shard_that_cuts_a_rotation_is_refused_and_others_run(lasting_ranks, saved, tmp_path):
    refused = steelyard.plan(quantize(saved["llama"], tmp_path / "cut", "r4"), device="h100", tp=2)
    assert "TP 2 would cut a rotation" in refused.reasons[0]

    source = tiny.save(zoo.build("llama", intermediate_size=512, head_dim=128), tmp_path / "source")
    out = quantize(source, tmp_path / "out", "r4")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(dequantized(out, source, tmp_path / "twin"))
    with steelyard.load(out, device="cpu", tp=2, context=len(PROMPT)) as engine:
        assert tiny.mean_kl(tiny.logits(oracle, PROMPT), engine.logits(PROMPT)) < 0.005


def test_a_plan_for_the_format_has_the_bytes_of_the_real_thing(saved, tmp_path):
    out = quantize(saved["qwen3_moe"], tmp_path / "out", "r4")
    assert (
        steelyard.plan(saved["qwen3_moe"], device="h100", format="r4").stored_bytes == steelyard.check(out).stored_bytes
    )

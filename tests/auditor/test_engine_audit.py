"""`steelyard audit`: clean on the product, and naming each fault that is planted in it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import command, tiny, zoo
from support.quantize import quantize
from support.tiers import slow_unless

pytestmark = pytest.mark.alone
PLANT = Path(__file__).with_name("plant.py")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its table is 15 MB, which a meter can tell from noise."""
    return tiny.save(tiny.build(vocab_size=40_000, tie_word_embeddings=True), tmp_path_factory.mktemp("audited"))


def test_the_product_is_clean(fast_device, tmp_path):
    path = tiny.save_gguf(tiny.build("qwen3", **tiny.WIDE, max_position_embeddings=20_000), tmp_path / "m.gguf", "Q6_K")
    report = command.steelyard("audit", path, "--device", fast_device, "--batch", "5", "--json").json
    assert (report["ok"], report["findings"]) == (True, [])
    assert (report["unaccounted_bytes"], report["duplicated_bytes"], report["leaked_bytes"]) == (0, 0, 0)
    assert 0 <= report["planned_bytes"] - report["measured_bytes"] <= 96 << 20
    lines = {line["name"]: line for line in report["lines"]}
    for name in ("weights", "kv_cache", "workspace"):
        assert lines[name]["measured_bytes"] == pytest.approx(lines[name]["planned_bytes"], abs=16384)
    assert [step["rows"] for step in report["steps"]] == [*range(1, 18), 63, 64, 65, 513]
    assert {(step["weight_copies"], step["weight_bytes"]) for step in report["steps"]} == {
        (1, lines["weights"]["planned_bytes"])
    }
    assert any("jumped" in note for note in report["notes"])


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "phi3", "mixtral", "qwen3_next"])
def test_windows_experts_and_recurrent_state_are_clean(fast_device, family, tmp_path):
    folder = tiny.save(zoo.build(family, narrow=True), tmp_path)
    assert command.steelyard(
        "audit", folder, "--device", fast_device, "--context", "4k", "--batch", "2", "--json"
    ).json["ok"]


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize(("format", "family", "kv_dtype"), [("r4", "qwen3_moe", "int8"), ("r8", "llama", "f16")])
def test_rotated_formats_and_the_8_bit_cache_are_clean(fast_device, saved, format, family, kv_dtype, tmp_path):
    out = quantize(saved[family], tmp_path / "out", format)
    asked = "--device", fast_device, "--kv-dtype", kv_dtype, "--context", "1k", "--batch", "2"
    assert command.steelyard("audit", out, *asked, "--json").json["ok"]


def test_a_short_context_is_audited_as_far_as_it_goes(tiny_folder):
    assert "Clean" in command.steelyard("audit", tiny_folder, "--device", "cpu", "--context", "3").stdout
    command.steelyard("audit", tiny_folder, "--device", "reference", status=2)


FAULTS = [
    (
        "second_layout",
        "second layout",
        ["6 tokens", "transposed['up']", "layers.1.mlp.up_proj"],
        "duplicated_bytes",
    ),
    ("native_second_layout", "second layout", ["7 tokens", "embed_tokens"], "duplicated_bytes"),
    ("source_left_mapped", "second layout", ["model.safetensors", "mapped"], "duplicated_bytes"),
    ("leaked_scales", "leak", ["SCALES", "6,000 bytes"], "leaked_bytes"),
    ("native_leak", "leak", ["reloads"], "leaked_bytes"),
    ("unplanned_allocation", "unplanned allocation", ["64 tokens"], "unaccounted_bytes"),
    ("stale_page", "stale read", ["free pages"], None),
    ("stale_workspace", "stale read", ["NaN", "workspace"], None),
    ("half_precision_sums", "overflow", ["gave inf and not 100"], None),
]
FAST_FAULTS = ("second_layout", "stale_page")


@pytest.mark.parametrize(
    ("fault", "kind", "words", "total"), slow_unless(lambda fault, *_: fault in FAST_FAULTS, FAULTS)
)
def test_a_planted_fault_is_named(fast_device, fault, kind, words, total, model):
    arguments = ["audit", model, "--device", fast_device, "--context", "600", "--batch", "2", "--json"]
    result = subprocess.run([sys.executable, PLANT, fault, fast_device, *arguments], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    report = json.loads(result.stdout)
    found = [each["message"] for each in report["findings"] if each["kind"] == kind]
    assert any(all(word in message for word in words) for message in found), report["findings"]
    assert total is None or report[total] > 0
    if fault == "second_layout":
        assert [step["weight_copies"] for step in report["steps"][4:7]] == [1, 2, 2]
        assert report["duplicated_bytes"] == 160 * 96 * 4

"""Comparisons, op times, peaks and random weights."""

import json
import sys

import numpy as np
import pytest

from steelyard.bench.against import Arm, Run, interleave
from steelyard.bench.random_weights import random_reader
from steelyard.bench.ratio import ratio_of
from steelyard.engine.load import prepare
from steelyard.errors import Refused
from steelyard.planner.options import Options
from support import tiny
from support.command import steelyard
from support.headers import config_only, edit_config
from support.weights import SCALES, values_of

QUICK = "--prompt", "70", "--generate", "4", "--repeats", "1"


def test_the_interval_holds_the_true_ratio_95_times_in_100():
    rng = np.random.default_rng(0)
    ratios = [ratio_of(*(rng.lognormal(0, 0.1, (2, 4)) * [[1.2], [1]]).tolist()) for _ in range(2000)]
    assert np.mean([each.interval[0] <= 1.2 <= each.interval[1] for each in ratios]) == pytest.approx(0.95, abs=0.015)
    assert all(
        (each.verdict == "no difference shown") == (each.interval[0] <= 1 <= each.interval[1]) for each in ratios
    )


@pytest.mark.parametrize(("speed", "verdict"), [(1, "no difference shown"), (0.8, "A is faster"), (1.2, "B is faster")])
def test_a_machine_that_drifts_flatters_neither_arm(speed, verdict):
    order = []

    class Drifting:
        def __init__(self, name, speed, tokens):
            self.label, self.speed, self.tokens = name, speed, tokens

        def run(self):
            order.append(self.label)
            return Run({"decode": self.speed * 100 * 0.97 ** len(order)}, self.tokens)

    comparison, _ = interleave(
        Drifting("A", 1, [1, 2]), Drifting("B", speed, [1, 2] if speed == 1 else [1, 3]), rounds=3
    )
    assert ("".join(order), comparison.tokens_agree) == ("ABBAABBAABBA", speed == 1)
    assert (comparison.ratios["decode"].ratio, comparison.ratios["decode"].verdict) == (
        pytest.approx(1 / speed),
        verdict,
    )


def script(path, text):
    path.write_text(f"#!{sys.executable}\n{text}")
    path.chmod(0o755)
    return path


@pytest.mark.slow
@pytest.mark.nightly
def test_another_install_with_another_model_and_other_flags(tiny_folder, tmp_path):
    other = tiny.save(tiny.build(seed=1), tmp_path / "other model")
    install = script(tmp_path / "steelyard", "from steelyard.cli.main import main\nmain()")
    flags = *QUICK, "--device", "cpu", "--rounds", "1", "--json"
    same = steelyard("bench", tiny_folder, *flags, "--against", "--threads 1", "--save", tmp_path / "r.json").json
    assert (same["against"]["tokens_agree"], len(same["prefill"]["seconds"])) == (True, 2)
    assert steelyard("bench", "--read", tmp_path / "r.json", "--json").json["against"] == same["against"]
    assert (
        steelyard("bench", tiny_folder, *flags, "--against", f"{install} '{other}'").json["against"]["tokens_agree"]
        is False
    )
    assert "absent" in steelyard("bench", tiny_folder, *flags, "--against", tmp_path / "absent", status=2).stderr


@pytest.mark.slow
def test_llama_bench_gets_the_same_workload(tmp_path):
    path = tiny.save_gguf(tiny.build(), tmp_path / "m.gguf")
    rows = [{"n_prompt": 70, "n_gen": 0, "avg_ts": 1e9}, {"n_prompt": 0, "n_gen": 4, "avg_ts": 1e9}]
    peer = script(tmp_path / "llama-bench", f"print({json.dumps(rows)!r})")
    flags = *QUICK, "--depth", "9", "--threads", "1", "--device", "cpu", "--rounds", "1", "--json"
    result = steelyard("bench", path, *flags, "--against", f"{peer} -fa 1").json["against"]
    assert result["arm"] == f"{peer} -m {path} -p 70 -n 4 -d 9 -r 1 -t 1 -ngl 0 -o json -fa 1"
    assert (result["tokens_agree"], result["decode"]["b_tok_s"]) == (None, 1e9)
    peer.unlink()
    assert "build llama.cpp" in steelyard("bench", path, *flags, "--against", f"{peer} -fa 1", status=2).stderr


def test_ops_are_timed_with_a_window_that_rolls(folder):
    """The reference looks each page up in a list, so it cannot miss one that the step lacks."""
    edit_config(folder, model_type="mistral", sliding_window=16)
    timed = ["--prompt", 0, "--generate", 1, "--repeats", 1, "--depth", 100, "--context", 512, "--batch", 2]
    result = steelyard("bench", folder, *timed, "--device", "reference", "--ops", "--json").json
    assert "PagedAttention" in {each["op"] for each in result["ops"]["decode"]}


def test_ops_cover_the_program_and_are_sorted_by_time_lost(fast_device, tiny_folder):
    result = steelyard("bench", tiny_folder, *QUICK, "--device", fast_device, "--ops", "--json").json
    for times in (result["ops"]["prefill"], result["ops"]["decode"]):
        assert sum(each["calls"] * len(each["op"].split(" + ")) for each in times) == 1 + 2 * 8 + 3
        assert [each["lost_s"] for each in times] == sorted(
            (each["seconds"] - each["floor_s"] for each in times), reverse=True
        )
    (gate,) = (each for each in result["ops"]["decode"] if each["op"] == "GatedLinear gate_proj up_proj")
    assert gate["floor_s"] == pytest.approx(2 * 2 * 160 * 96 * 4 / result["machine"]["bandwidth"])


@pytest.mark.slow
def test_measured_peaks_are_kept_for_later_plans(fast_device, tiny_folder, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    peaks = steelyard("bench", "--peaks", "--device", fast_device, "--json", env=env).json["peaks"]
    ceiling = steelyard("plan", tiny_folder, "--device", fast_device, "--json", env=env).json["ceiling"]
    (step,) = ceiling["decode_stages"]
    assert (ceiling["basis"], step["read_bytes"] / step["bandwidth_s"]) == (
        "measured",
        pytest.approx(peaks["bandwidth"]),
    )


@pytest.mark.parametrize("format", [*SCALES, "BF16"])
def test_random_weights_are_of_a_plausible_size_however_they_are_read(format, tmp_path):
    folder = config_only(tmp_path, "llama", **tiny.SHAPE | tiny.WIDE)
    program = prepare(folder, Options(device="cpu", format=format), stand_in=random_reader).admission.stages[0].program
    matrix = program.trace.matrices[-2]
    whole, pieces = (np.zeros(program.weight_bytes(matrix), np.uint8) for _ in range(2))
    read = random_reader(program)(matrix)
    read(0, whole)
    for start in range(0, len(pieces), 1001):
        read(start, pieces[start : start + 1001])
    np.testing.assert_array_equal(pieces, whole)
    assert 0.015 < values_of(whole.reshape(matrix.shape[0], -1), format).std() < 0.025


def test_a_random_table_of_experts_by_token_spreads_the_tokens(tmp_path):
    folder = config_only(tmp_path, "deepseek_v4", num_hidden_layers=1, n_routed_experts=20, hidden_size=64)
    program = prepare(folder, Options(device="cpu", context=64), stand_in=random_reader).admission.stages[0].program
    (weight,) = (weight for weight in program.trace.weights if weight.name.endswith("tid2eid"))
    table = np.zeros(weight.shape, np.int64)
    random_reader(program)(weight)(0, table.view(np.uint8))
    assert set(table.flat) == set(range(20))
    assert all(len(set(experts)) == 6 for experts in table[:100])


@pytest.mark.slow
def test_a_config_alone_is_timed_only_with_random_weights(fast_device, tmp_path):
    flags = config_only(tmp_path, "qwen3", **tiny.SHAPE | tiny.WIDE), *QUICK, "--device", fast_device, "--json"
    assert "holds no weights" in steelyard("bench", *flags, status=1).stderr
    model = steelyard("bench", *flags, "--random-weights", "--format", "Q4_K_M").json["model"]
    assert (model["random_weights"], model["formats"]) == (True, ["Q4_K", "Q6_K"])


@pytest.mark.slow
def test_a_pipeline_is_timed_with_the_random_weights_of_one_rank(folder):
    edit_config(folder, tie_word_embeddings=True)
    (folder / "model.safetensors").unlink()
    asked = *QUICK, "--device", "cpu", "--threads", 1, "--random-weights", "--batch", 2, "--json"
    one, two = (steelyard("bench", folder, *asked, "--pp", stages).json for stages in (1, 2))
    assert two["layout"] == "PP 2" and two["greedy_token_ids"] == one["greedy_token_ids"]


@pytest.mark.slow
def test_replicas_are_timed_together(tiny_folder, tmp_path):
    asked = *QUICK, "--device", "cpu", "--threads", 1, "--random-weights", "--json"
    one = steelyard("bench", tiny_folder, *asked, "--batch", 2).json
    two = steelyard("bench", tiny_folder, *asked, "--batch", 4, "--dp", 2, "--save", tmp_path / "record.json").json
    assert (one["layout"], two["layout"], two["measured_bytes"]) == (None, "DP 2", None)
    assert two["greedy_token_ids"] == one["greedy_token_ids"]
    for phase in ("prefill", "decode"):
        assert two[phase]["tokens"] == 2 * one[phase]["tokens"]
        assert two[phase]["read_bytes"] == one[phase]["read_bytes"]
    assert "DP 2, 1 threads a rank" in steelyard("bench", "--read", tmp_path / "record.json").stdout
    assert "one rank" in steelyard("bench", tiny_folder, "--ops", "--pp", 2, status=2).stderr


def test_an_arm_that_a_signal_ends_is_told_from_one_that_fails():
    with pytest.raises(Refused, match="was ended by a signal: Killed"):
        Arm(["sh", "-c", "echo a warning >&2; kill -KILL $$"], "model").run()

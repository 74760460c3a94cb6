"""Audits and benchmarks of a model that is partly in host memory. On a CPU, the main arena stands in for the card."""

import json
import subprocess
import sys

import pytest

from steelyard.bench import record
from support import tiny

# The flags cannot force a split, so the command is given one as its options are read.
COMMAND = """
import sys
from steelyard.backends.cpu.backend import CpuBackend
from steelyard.cli.main import main
from steelyard.planner.options import Options
from steelyard.spec.program import Offload, Space

read = Options.read
Options.read = lambda **arguments: read(**arguments, offload=Offload({split}))
{fault}
main()
"""
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}  # streamed from 33 rows on
COPIES_A_WEIGHT = """
run = CpuBackend.run
def planted(self, step):
    weight = next((each for each in self.program.trace.weights if "layers.0.self_attn.q_proj" in each.name), None)
    if weight and step.rows == 7 and not hasattr(self, 'copy'):
        self.copy = self.raw(self.layout.regions[weight])
    return run(self, step)
CpuBackend.run = planted
"""


def report_of(*arguments, split="layers=1, expert_slots=2, tables=Space.HOST", fault=""):
    program = COMMAND.format(split=split, fault=fault)
    result = subprocess.run([sys.executable, "-c", program, *map(str, arguments), "--json"], capture_output=True)
    assert result.stdout, result.stderr.decode()
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.build("qwen3_moe", tie_word_embeddings=False, **EXPERTS), tmp_path_factory.mktemp("experts"))


@pytest.mark.slow
@pytest.mark.alone
def test_both_sides_are_measured_and_only_a_planted_copy_on_the_host_is_found(fast_device, folder):
    report = report_of("audit", folder, "--device", fast_device, "--context=128", "--batch=2", fault=COPIES_A_WEIGHT)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["paths"]) == ("second layout", ["model.layers.0.self_attn.q_proj.weight"])
    for side in ("lines", "host_lines"):
        lines = {line["name"]: line for line in report[side]}
        for name in ("weights", "kv_cache", "workspace"):
            assert lines[name]["planned_bytes"] > 0
            assert lines[name]["measured_bytes"] == pytest.approx(lines[name]["planned_bytes"], abs=16384)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("family", "options", "split"), [("qwen3_moe", EXPERTS, "expert_slots=2"), ("qwen3", {}, "layers=1")]
)
def test_streamed_experts_and_layers_are_clean_on_a_card(family, options, split, tmp_path):
    folder = tiny.save(tiny.build(family, head_dim=64, **options), tmp_path)
    report = report_of("audit", folder, "--device=cuda", "--context=128", "--batch=2", split=split)
    assert report["findings"] == []
    assert all(line["measured_bytes"] for line in report["host_lines"] if line["name"] in ("weights", "workspace"))
    assert any(line["name"] == "expert_cache" for line in report["lines"]) == (family == "qwen3_moe")


@pytest.mark.slow
def test_a_benchmark_records_its_host(fast_device, folder):
    sizes = "--prompt=8", "--generate=4", "--repeats=1", "--host-bandwidth=2GB/s"
    report = report_of("bench", folder, "--device", fast_device, *sizes)
    host = record.parse(report, "the report").host
    assert host.bandwidth == 2e9 and host.split.startswith("the CPU runs 1 layer; the experts")
    assert 0 < host.assumed_hit_rate < 1 and 0 <= host.hit_rate <= 1

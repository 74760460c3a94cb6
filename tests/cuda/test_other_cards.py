"""Cards before Hopper."""

from types import SimpleNamespace

import pynvml
import pytest

import steelyard
from steelyard.planner import devices
from support import tiny, zoo
from support.oracle import BOUNDS, assert_matches


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_kernels_that_do_not_overlap_give_the_same_results(saved, family, monkeypatch):
    from steelyard.backends.cuda import compiler

    monkeypatch.setattr(compiler, "_OVERLAP_FROM", 1000)
    assert_matches(saved[family], zoo.build(family), "cuda", BOUNDS["cuda"], tiny.tokens(90))


def test_a_card_before_ampere_is_refused_by_name(tiny_folder, monkeypatch):
    answers = {
        "HandleByUUID": object(),
        "Name": "Tesla T4",
        "MemoryInfo": SimpleNamespace(free=15 << 30),
        "CudaComputeCapability": (7, 5),
        "MaxClockInfo": 5001,
        "MemoryBusWidth": 256,
    }
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["GPU-0"])
    for question, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{question}", lambda *_, answer=answer: answer)
    with pytest.raises(steelyard.Refused, match=r"Tesla T4 has compute capability 7\.5; the kernels need 8\.0"):
        steelyard.load(tiny_folder, device="cuda")

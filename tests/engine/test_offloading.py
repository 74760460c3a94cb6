"""Models that the planner offloads by itself, loaded and run. A second arena of the CPU stands in for the card."""

import warnings

import pytest

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.registry import PLATFORMS
from steelyard.engine.load import Prepared
from steelyard.planner import host
from steelyard.planner.peaks import Peaks
from support import tiny

PROMPT = tiny.tokens(40)


class Card(CpuRegistry):
    on_host = False


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(PLATFORMS["cpu"], "kernels", Card())
    monkeypatch.setattr(host, "cached_peaks", lambda name: Peaks(10e9, {}, "measured"))


def too_little(folder):
    """Settings with a budget that lacks a third of the weights."""
    (rank,) = steelyard.plan(folder, device="cpu", context=64).ranks
    return {"device": "cpu", "context": 64, "memory": rank.total - rank.weights // 3}


@pytest.mark.parametrize(
    ("family", "shape", "said"),
    [
        ("llama", {}, "the CPU runs"),
        ("qwen3_moe", {"num_experts": 32, "moe_intermediate_size": 96}, "the experts are in host memory"),
    ],
)
def test_it_runs_with_a_note_and_gives_the_same_tokens(family, shape, said, tmp_path):
    folder = tiny.save(tiny.build(family, **shape, num_hidden_layers=4), tmp_path)
    with steelyard.load(folder, device="cpu", context=64) as engine:
        expected = engine.generate(PROMPT, max_tokens=6, temperature=0).token_ids
    with pytest.warns(UserWarning, match=f"{said}.*ceiling"), steelyard.load(folder, **too_little(folder)) as engine:
        assert engine.generate(PROMPT, max_tokens=6, temperature=0).token_ids == expected
    with pytest.raises(steelyard.Refused, match="short by"):
        steelyard.load(folder, **too_little(folder), offload=False)


def test_the_note_comes_before_the_download(tiny_folder, monkeypatch):
    monkeypatch.setattr(Prepared, "download", lambda self: pytest.fail("the note was not given first"))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="it is offloaded"):
        steelyard.load(tiny_folder, **too_little(tiny_folder))

"""`steelyard selftest`: that it reaches every shader, and that it finds a wrong one."""

import re

import pytest

from steelyard.backends.registry import REGISTRIES
from steelyard.bench.random_weights import random_reader
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.spec.ops import Handover

pytestmark = [pytest.mark.vulkan, pytest.mark.slow, pytest.mark.nightly]


@pytest.fixture(scope="module")
def device():
    return find_device(Options("vulkan"))


@pytest.fixture(scope="module")
def cases(device):
    from steelyard.auditor.selftest import every_case

    return {case.name.partition(",")[0]: case for case in reversed(list(every_case(device, rows=32)))}


def test_its_cases_have_every_op(cases):
    found = {type(op) for case in cases.values() for op in case.program.trace.ops}
    assert set(REGISTRIES["vulkan"].kernels) - found == {Handover}


def test_a_wrong_shader_is_named_and_no_other(device, cases, monkeypatch):
    from steelyard.auditor.selftest import worst_matches
    from steelyard.backends.vulkan import compiler

    def faults():
        matches = worst_matches(device, [cases["the ops of drafts in BF16"]], random_reader, lambda case: None)
        assert len(matches) > 6
        return [match.ops for match in matches if not match.ok]

    assert faults() == []
    preamble = compiler._preamble

    def with_other_places(shader, subgroup_size):
        text = preamble(shader, subgroup_size)
        return (
            re.sub(r"#define RECENT \d+", "#define RECENT 1", text) if shader.params.function == "keep_recent" else text
        )

    monkeypatch.setattr(compiler, "_preamble", with_other_places)
    assert faults() == ["RecallPrevious"]

"""`--device auto` on a machine whose only GPU is Vulkan's. The tests' device stands in for it."""

import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import steelyard
from steelyard.backends.registry import PLATFORMS
from steelyard.planner import vetting
from steelyard.planner.deployment import deployment_for
from steelyard.planner.options import Options
from steelyard.planner.vetting import Verdict, keep_verdict

pytestmark = pytest.mark.vulkan

AUTO = Options(context=64)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Its `gpu` changes what discovery finds, `verdict` is what a self-test gives, and `tests` counts those."""
    machine = SimpleNamespace(gpu={"is_integrated": False, "notes": ()}, verdict=Verdict(None), tests=0)
    discover = PLATFORMS["vulkan"].discover

    def run(command, **_):
        machine.tests += 1
        if machine.verdict:
            keep_verdict(deployment_for(command[-1], replace(AUTO, device="vulkan")), AUTO, machine.verdict)
        return subprocess.CompletedProcess(command, 0 if machine.verdict else -11, b"")

    def as_a_gpu(query):
        return replace(discover(replace(query, automatic=False)), **machine.gpu)

    monkeypatch.setattr(PLATFORMS["cuda"], "discover", lambda query: None)
    monkeypatch.setattr(PLATFORMS["vulkan"], "discover", as_a_gpu)
    monkeypatch.setattr(vetting, "subprocess", SimpleNamespace(run=run, DEVNULL=None, PIPE=None))
    monkeypatch.setattr(vetting, "_FOLDER", str(tmp_path / "verdicts"))
    return machine


def chosen(folder, options=AUTO, **how):
    device = deployment_for(folder, options, **how).device
    return device.backend, device.notes[0]


def test_the_self_test_runs_once_for_a_driver_and_never_for_a_plan(machine, tiny_folder):
    backend, note = chosen(tiny_folder, only_planning=True)
    assert (backend, machine.tests) == ("vulkan", 0)
    assert "if at the first load" in note
    for _ in range(2):
        backend, note = chosen(tiny_folder)
        assert (backend, machine.tests) == ("vulkan", 1)
        assert "have matched their twins" in note
    machine.gpu["software_versions"] = "a newer driver"
    machine.verdict = Verdict("Project in Q4_K is off by 3 at 1 rows")
    for only_planning in (False, True):
        backend, note = chosen(tiny_folder, only_planning=only_planning)
        assert (backend, machine.tests) == ("cpu", 2)
        assert "Project in Q4_K is off" in note


def test_a_driver_that_crashes_is_passed_over_and_not_tried_again(machine, tiny_folder):
    machine.verdict = None
    for _ in range(2):
        backend, note = chosen(tiny_folder)
        assert (backend, machine.tests) == ("cpu", 1)
        assert "ended with status -11" in note


@pytest.mark.parametrize(("speedup", "backend"), [(0.8, "cpu"), (1.7, "vulkan")])
def test_an_integrated_gpu_must_be_faster_than_the_cpu(machine, tiny_folder, speedup, backend):
    machine.gpu["is_integrated"] = True
    machine.verdict = Verdict(None, speedup)
    found, note = chosen(tiny_folder)
    assert found == backend
    assert f"{speedup:.2f} times as fast as the CPU" in note


def test_a_model_that_cannot_run_there_goes_to_the_cpu(machine, tiny_folder):
    backend, note = chosen(tiny_folder, replace(AUTO, format="AWQ"))
    assert (backend, machine.tests) == ("cpu", 0)
    assert "no kernel for the format AWQ" in note


@pytest.mark.slow
@pytest.mark.nightly
def test_a_load_takes_the_verdict_of_a_real_self_test(machine, tiny_folder, monkeypatch):
    """The other process finds the device as it is, and software is slower than the CPU."""
    machine.gpu = {}
    answers = []

    def run(command, **_):
        done = subprocess.run(command, stdout=subprocess.PIPE)
        answers.append(json.loads(done.stdout))
        return done

    monkeypatch.setattr(vetting.subprocess, "run", run)
    with pytest.warns(UserWarning, match="using "), steelyard.load(tiny_folder, context=64) as engine:
        (answer,) = answers
        assert answer["ok"]
        assert "PagedAttention" in {kernel["ops"] for kernel in answer["kernels"]}
        assert engine.plan.device == ("vulkan" if (answer["speedup"] or 2) > 1 else "cpu")

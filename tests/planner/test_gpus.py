"""A GPU is used, or the cause is named. NVML and the CUDA driver are made up, unless a test is marked `cuda`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from uuid import UUID

import pynvml
import pytest

import steelyard
from steelyard.backends import host_resources
from steelyard.backends.cuda import discovery
from steelyard.backends.platform import LocalDevice
from steelyard.backends.registry import PLATFORMS
from steelyard.engine.load import Prepared, prepare
from steelyard.planner import devices
from steelyard.planner.devices import find_device
from steelyard.planner.distributed_env import DistributedEnv
from steelyard.planner.options import Options
from support import nvml
from support.nvml import NOT_SUPPORTED, FakeGpu


def uuid(digits, kind="GPU"):
    return f"{kind}-{UUID(digits.ljust(32, '0'))}"


SMALL = FakeGpu(uuid("aa1"), "NVIDIA A10", 10 << 30, (8, 6))
LARGE = FakeGpu(uuid("aa2"))
OLD = FakeGpu(uuid("bb"), "Tesla T4", capability=(7, 5))
SLICES = [FakeGpu(uuid(f"c{n}", "MIG"), f"NVIDIA H100 MIG {n}g.{n}0gb", n * 9 << 30) for n in (1, 2)]
SLICED = FakeGpu(uuid("dd"), "NVIDIA H100 80GB HBM3", capability=(9, 0), instances=SLICES)
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)


@pytest.fixture
def machine(monkeypatch):
    """Sets up NVML's answers, with the cuda extra installed."""
    monkeypatch.setattr(discovery, "find_spec", lambda name: True)
    return lambda *cards, **answers: nvml.install(monkeypatch, *cards, **answers)


@pytest.fixture
def cuda(monkeypatch):
    """The driver's own answers: the GPUs that it lists, each with its position as its handle."""
    cu = pytest.importorskip("cuda.bindings.driver")
    from steelyard.backends.cuda import trial

    fine = cu.CUresult.CUDA_SUCCESS
    state = SimpleNamespace(listed=[], started=fine, results=cu.CUresult)

    def attribute(which, device):
        major, minor = state.listed[device].capability
        return fine, {"MAJOR": major, "MINOR": minor}.get(which.name.rpartition("_")[2], 0)

    functions = {
        "cuInit": lambda flags: (state.started,),
        "cuDeviceGetCount": lambda: (fine, len(state.listed)),
        "cuDeviceGet": lambda index: (fine, index),
        "cuDeviceGetUuid": lambda device: (fine, UUID(state.listed[device].uuid[4:])),
        "cuDeviceGetAttribute": attribute,
        "cuDevicePrimaryCtxRetain": lambda device: (fine, state.listed[device]),
        "cuDevicePrimaryCtxRelease": lambda device: (fine,),
    }
    for name, function in functions.items():
        monkeypatch.setattr(cu, name, function)
    monkeypatch.setattr(trial, "load_nvidia_dynamic_lib", lambda name: None)
    return state


def planned(device="auto", **asked):
    return find_device(Options(device, **asked), only_planning=True)


def assert_named(cause, only_planning=True):
    """`cuda` is refused for it, and `auto` says why it takes the CPU."""
    assert cause in "\n".join(find_device(Options("cuda"), only_planning=only_planning).obstacles)
    fallback = find_device(Options("auto"), only_planning=only_planning)
    assert fallback.name == "cpu" and cause in "\n".join(fallback.notes)


def test_a_gpu_with_unified_memory_is_planned_within_the_hosts(machine, monkeypatch):
    machine(FakeGpu(uuid("1"), "NVIDIA GB10", NOT_SUPPORTED, (12, 1), NOT_SUPPORTED, NOT_SUPPORTED))
    monkeypatch.setattr(host_resources, "available_memory", lambda: 100 << 30)
    device = planned()
    assert (device.name, device.memory, device.rated.bandwidth) == ("cuda", 99 << 30, 273e9)


@pytest.mark.parametrize("query", ["megahertz", "bits", "name"])
def test_a_gpu_is_used_without_the_facts_that_it_can_do_without(machine, tiny_folder, query):
    machine(replace(LARGE, **{"name": "A new card", query: NOT_SUPPORTED}), driver=NOT_SUPPORTED)
    plan = steelyard.plan(tiny_folder)
    assert plan.device == "cuda" and plan.admitted and plan.as_dict()["ceiling"]
    assert (planned().rated.bandwidth is None) == (query != "name")


@pytest.mark.parametrize("query", ["free", "capability", "uuid"])
def test_any_other_error_of_a_card_is_named_and_does_not_hide_the_next(machine, query):
    broken = replace(SMALL, **{query: LOST})
    machine(broken)
    assert_named("GPU 0 cannot be used: NVML says 'GPU is lost'")
    machine(broken, LARGE)
    assert planned().uuid == LARGE.uuid and "GPU is lost" in planned().notes[0]


def test_a_driver_that_does_not_start_is_named(machine):
    machine(LARGE, started=pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert_named("version mismatch")


@pytest.mark.parametrize(("vendor", "kind", "there"), [("10de", "0302", True), ("10de", "0403", False)])
def test_a_gpu_without_a_driver_is_found_on_the_bus(machine, monkeypatch, tmp_path, vendor, kind, there):
    machine(started=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text(f"0x{vendor}\n")
    (device / "class").write_text(f"0x{kind}00\n")
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path)
    assert ["no driver" in note for note in planned().notes] == [True] * there


@pytest.mark.parametrize(
    ("card", "driver", "cause"),
    [
        (LARGE, 12_040, r"driver is for CUDA 12\.4; .* CUDA 13"),
        (OLD, 13_000, r"Tesla T4 has compute capability 7\.5; the kernels need 8\.0"),
        (replace(SLICED, instances=[]), 13_000, "MIG mode and has no instance"),
    ],
)
def test_a_gpu_that_cannot_run_is_refused_at_admission(machine, tiny_folder, card, driver, cause):
    machine(card, driver=driver)
    with pytest.raises(steelyard.Refused, match=cause):
        prepare(tiny_folder, Options("cuda"))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("1,0", [LARGE, SMALL]),
        (" 1 , 0", [LARGE, SMALL]),
        ("01,", [LARGE]),
        ("0,-1,1", [SMALL]),
        ("1,9,0", [LARGE]),
        (f"{LARGE.uuid},GPU-AA1", [LARGE, SMALL]),
        ("2,1", [LARGE]),  # the T4 is passed over
        ("3", SLICES[:1]),
        (SLICED.uuid, SLICES[:1]),
        (f"{SLICES[1].uuid},{SLICES[0].uuid}", SLICES[1:]),
        ("MIG-c2", SLICES[1:]),
    ],
)
def test_each_spelling_of_the_visible_devices(machine, monkeypatch, setting, expected):
    machine(SMALL, LARGE, OLD, SLICED)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    device = planned(tp=2)
    assert device.local_gpus == tuple(gpu.uuid for gpu in expected)
    assert (device.uuid, device.product) == (expected[0].uuid, expected[0].name)
    assert device.memory == min(gpu.free for gpu in expected) * len(expected) // 2


@pytest.mark.parametrize("setting", ["", "-1", "2", "all", '"0"', "GPU-aa", "0,0", "MIG-gone"])
def test_a_setting_that_hides_every_gpu_is_named(machine, monkeypatch, setting):
    machine(SMALL, LARGE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert_named(f"CUDA_VISIBLE_DEVICES is {setting!r}")


def test_taking_the_cpu_is_said_before_any_download(machine, tiny_folder, monkeypatch):
    machine(LARGE, driver=12_040)
    monkeypatch.setattr(Prepared, "download", lambda prepared: sys.exit())
    with pytest.warns(match="using the CPU: .* CUDA 12.4"), pytest.raises(SystemExit):
        steelyard.load(tiny_folder)


def test_a_new_back_end_needs_only_its_platform(machine, monkeypatch, tiny_folder):
    class NewPlatform(type(PLATFORMS["cpu"])):
        label = "the new GPU"

        def discover(self, query):
            return LocalDevice("New GPU", 3 << 30, uuid="new-0", bandwidth=1e11)

        def runs_on(self, card):
            return card.name == "mi300x"

    machine(OLD)
    others = PLATFORMS.copy()
    cuda_platform = others.pop("cuda")
    monkeypatch.setattr(devices, "PLATFORMS", others | {"new": NewPlatform(), "cuda": cuda_platform})
    plan = steelyard.plan(tiny_folder)
    assert (plan.device, plan.budget, plan.admitted, plan.ceiling.basis) == ("new", 3 << 30, True, "derived")
    assert plan.notes[0].startswith("using the new GPU: Tesla T4")
    assert planned("new").product == "New GPU"
    assert steelyard.plan(tiny_folder, device="mi300x").runnable


def test_a_missing_extra_is_named(machine, monkeypatch):
    machine(LARGE)
    monkeypatch.setattr(discovery, "find_spec", lambda name: None)
    assert_named("RTX 4090 cannot be used: the cuda extra is missing")


def test_a_broken_library_is_named_before_a_load(machine, cuda, monkeypatch):
    def load(name):
        raise OSError("libcublasLt.so.13: cannot open shared object file")

    machine(LARGE)
    monkeypatch.setattr("steelyard.backends.cuda.trial.load_nvidia_dynamic_lib", load)
    assert_named("libcublasLt.so.13", only_planning=False)


def test_a_cuda_that_does_not_start_is_named_before_a_load(machine, cuda):
    machine(LARGE)
    cuda.started = cuda.results.CUDA_ERROR_SYSTEM_NOT_READY
    assert_named("CUDA_ERROR_SYSTEM_NOT_READY", only_planning=False)


def test_a_card_newer_than_the_compiler_is_named_before_a_load(machine, cuda):
    cuda.listed = [replace(LARGE, capability=(99, 0))]
    machine(*cuda.listed)
    assert_named("cannot compile for sm_990", only_planning=False)


@pytest.mark.parametrize("listed", [[LARGE, SMALL], [OLD, SMALL], SLICES[1:]])
def test_the_card_that_is_planned_is_the_one_that_is_opened(machine, cuda, monkeypatch, listed):
    """CUDA's order is not NVML's, as when it counts the fastest first."""
    from steelyard.backends.cuda.driver import primary_context

    machine(SMALL, LARGE, OLD, SLICED)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    cuda.listed = listed
    expected = next(gpu for gpu in listed if gpu is not OLD)
    for device in (planned(), find_device(Options())):
        assert device.memory == expected.free
        with primary_context(device.uuid) as (_, opened):
            assert opened is expected


def test_each_rank_takes_one_of_the_cards_that_the_driver_planned_for(machine, monkeypatch):
    """To the driver's CUDA, which its program had started, the indices meant other cards than they do to NVML."""
    machine(OLD, SMALL, LARGE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    PLATFORMS["cuda"].restrict_to([LARGE.uuid, SMALL.uuid])
    for rank, card in enumerate([LARGE, SMALL]):
        for name, value in DistributedEnv.among(2).environment_of(rank).items():
            monkeypatch.setenv(name, value)
        assert planned(tp=2).uuid == card.uuid


BOTH_LISTS = """
import json
from steelyard.backends.cuda.discovery import survey_gpus

print(json.dumps([[gpu.uuid for gpu in survey_gpus(64, only_planning).usable] for only_planning in (True, False)]))
"""


@pytest.mark.cuda
@pytest.mark.parametrize("spelling", ["0", " 0", "00", "0,", "0,-1", "0,99", "0,0", "", "all", "{}", "{:.12}"])
def test_a_plan_reads_the_visible_devices_as_cuda_does(spelling):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": spelling.format(planned("cuda").uuid)}
    # A list that we take for empty would never reach CUDA, so it is asked apart.
    counted = "from cuda.bindings import driver as cu; cu.cuInit(0); print(cu.cuDeviceGetCount()[1] or 0)"
    lists, count = (
        json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
        for script in (BOTH_LISTS, counted)
    )
    assert lists[0] == lists[1] and len(lists[0]) == count


@pytest.mark.parametrize(("streams", "runs_on_cpu"), [(4, True), (17, False)])
def test_a_model_that_only_the_cpu_runs_is_sent_there(machine, streams, runs_on_cpu, tmp_path):
    machine(LARGE)
    config = {"model_type": "deepseek_v4", "dtype": "bfloat16", "num_hidden_layers": 4, "hc_mult": streams}
    config["moe_intermediate_size"] = 2052  # a GPU takes multiples of 8
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = steelyard.plan(tmp_path, context=64)
    assert any("the cuda back end has no kernel" in reason for reason in plan.reasons)
    assert any("use --device cpu" in reason for reason in plan.reasons) == runs_on_cpu

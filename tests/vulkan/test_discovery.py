"""Which Vulkan device is taken, with what budget, and what a user is told where none can be."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import steelyard
from steelyard.backends import host_resources
from steelyard.backends.platform import DeviceQuery
from steelyard.backends.vulkan import discovery
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options

pytestmark = pytest.mark.vulkan

GIB = 1 << 30


def listed(name, free=8 * GIB, kind="card", obstacle=None):
    return SimpleNamespace(
        **dict.fromkeys(("name", "product", "uuid", "pci_address"), name),
        is_discrete=kind == "card",
        is_software=kind == "software",
        obstacle=obstacle,
        free_bytes=lambda: free,
        largest_allocation=4 * GIB,
        describe=dict,
    )


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Discovery on a machine with an AMD render node, 21 GiB available, and the given devices."""
    node = tmp_path / "renderD128" / "device"
    node.mkdir(parents=True)
    (node / "vendor").write_text("0x1002\n")
    monkeypatch.setattr(discovery, "_RENDER_NODES", tmp_path)
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(host_resources, "available_memory", lambda: 21 * GIB)

    def choose(*devices, automatic=False):
        monkeypatch.setattr("steelyard.backends.vulkan.physical.physical_devices", lambda: list(devices))
        return discovery.choose_device(DeviceQuery(1, 0, 1, only_planning=True, automatic=automatic))

    return choose


def test_a_card_comes_before_an_integrated_gpu_and_then_the_most_memory(choose, monkeypatch):
    devices = [listed("soft", 99 * GIB, "software"), listed("igpu", 60 * GIB, "integrated"), listed("small")]
    devices += [listed("large", 16 * GIB), listed("old", 32 * GIB, obstacle="its driver has Vulkan 1.2")]
    found = choose(*devices)
    assert (found.product, found.memory, found.host_memory) == ("large", 16 * GIB, 21 * GIB)
    assert found.notes == ("passing over a GPU: old cannot be used: its driver has Vulkan 1.2",)
    for setting, product in (("2", "small"), ("IGPU", "igpu"), ("soft", "soft")):
        monkeypatch.setenv(discovery.DEVICE_VARIABLE, setting)
        assert choose(*devices).product == product
    monkeypatch.setenv(discovery.DEVICE_VARIABLE, "radeon")
    assert "the devices are 0 (soft), 1 (igpu)" in choose(*devices).obstacles[0]


def test_software_is_never_chosen_unasked_nor_in_place_of_a_gpu_that_fails(choose):
    software = listed("soft", kind="software")
    assert "far slower" in choose(software).notes[0]
    assert "only software" in choose(software, automatic=True).obstacles[0]
    assert choose(software, listed("old", obstacle="too old")).obstacles == ("old cannot be used: too old",)


def test_memory_that_is_shared_with_the_host_is_counted_once(choose, tmp_path):
    halo = listed("halo", 100 * GIB, "integrated")
    assert (choose(halo).memory, choose(halo).host_memory) == (20 * GIB, 0)
    (tmp_path / "halo").mkdir()
    (tmp_path / "halo" / "mem_info_vram_total").write_text(f"{64 * GIB}\n")
    (tmp_path / "halo" / "mem_info_vram_used").write_text(f"{2 * GIB}\n")
    assert choose(halo).memory == (20 + 62) * GIB
    assert choose(listed("halo", 70 * GIB, "integrated")).memory == 70 * GIB


def test_an_old_driver_is_named():
    from steelyard.backends.vulkan.physical import physical_devices

    old, small = physical_devices()[0], physical_devices()[0]
    old._core.apiVersion = 1 << 22 | 2 << 12
    small._core.limits.maxPushConstantsSize = 128
    assert old.obstacle == "its driver has Vulkan 1.2, and the kernels need 1.3; update the driver"
    assert "lacks 256 bytes of push constants" in small.obstacle


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "rx-7900-xtx"),
        ("Intel(R) Arc(tm) B580 Graphics (BMG G21)", "arc-b580"),
        ("Radeon 8060S Graphics (RADV GFX1151)", "strix-halo"),
    ],
)
def test_a_drivers_name_for_a_card_finds_its_rated_peaks(choose, name, card):
    from steelyard.backends.vulkan.physical import PhysicalDevice

    choose(listed(PhysicalDevice.product.fget(SimpleNamespace(name=name))))
    assert find_device(Options("vulkan")).rated == find_device(Options(card)).rated


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("os.environ['VK_DRIVER_FILES'] = os.devnull", "finds no driver"),
        ("sys.modules['slangpy'] = None", "the vulkan extra is missing"),
        ("sys.path.insert(0, sys.argv[1])", "libvulkan.so.1, is missing"),
    ],
)
def test_what_is_missing_is_named(damage, message, tmp_path):
    (tmp_path / "vulkan.py").write_text("raise OSError('as the bindings do without a loader')")
    main = "from steelyard.cli.main import main; sys.argv[1:] = ['selftest', '--json']; main()"
    done = subprocess.run(
        [sys.executable, "-c", f"import os, sys; {damage}; {main}", os.fspath(tmp_path)], capture_output=True
    )
    assert done.returncode == 1
    assert message in json.loads(done.stdout)["reasons"][0]


def test_a_region_over_the_drivers_limit_is_refused_by_name(choose, tiny_folder):
    card = listed("card")
    card.largest_allocation = 1 << 16
    choose(card)
    plan = steelyard.plan(tiny_folder, device="vulkan", context=64)
    assert "the driver allocates at most 64" in plan.reasons[0]


@pytest.mark.parametrize("card", ["rx-9070-xt", "strix-halo", "arc-b580"])
def test_a_plan_for_these_cards_is_runnable_on_one_of_them(card, tiny_folder):
    assert steelyard.plan(tiny_folder, device=card).runnable
    assert "runs on one device" in steelyard.plan(tiny_folder, device=card, dp=2, batch=2).missing_kernels[0]

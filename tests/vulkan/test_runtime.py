"""Allocations, submissions and failures."""

import random
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from steelyard.backends.layout import Holds, Region
from steelyard.errors import Refused
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.spec.program import Space
from steelyard.spec.state import Limits
from support.rig import Rig
from support.twins import assert_close, step_of

pytestmark = pytest.mark.vulkan

LIMITS = Limits(context=513, sequences=1, rows=20, outputs=4)


@pytest.fixture
def session():
    from steelyard.backends.vulkan.session import Session

    with ExitStack() as cleanup:
        yield Session(cleanup, find_device(Options("vulkan")).uuid)


def record_norms(rig):
    return [rig.record.normalize(rig.noise(72), rig.norm(72)) for _ in range(3)]


def test_allocations_part_no_region_and_pass_the_usual_size_only_for_one():
    from steelyard.backends.vulkan.arena import cuts

    rng = random.Random(0)
    for _ in range(200):
        ends = sorted(rng.sample(range(1, 400), 12))
        whole = [Region(Holds.WEIGHTS, Space.DEVICE, start, end - start) for start, end in pairwise([0, *ends])]
        overlapping = [Region(Holds.SCRATCH, Space.DEVICE, each.offset + each.nbytes // 2, 1) for each in whole]
        found = cuts(rng.sample(whole + overlapping, 24), ends[-1], 60)
        assert (found[0], found[-1]) == (0, ends[-1])
        assert set(found) <= {0, *ends}
        assert all(end - start <= 60 or (start, end) in pairwise([0, *ends]) for start, end in pairwise(found))
        assert all(end - start > 60 for start, end in zip(found, found[2:], strict=False))


def test_a_step_in_many_allocations_and_submissions(monkeypatch):
    monkeypatch.setattr("steelyard.backends.vulkan.arena._USUAL_BYTES", 4096)
    monkeypatch.setattr("steelyard.backends.vulkan.session._ROWS_A_SUBMISSION", 20)
    monkeypatch.setattr("steelyard.backends.vulkan.memory._WINDOW_BYTES", 1000)
    rig = Rig()
    results = record_norms(rig)
    assert_close(rig, results, [step_of(19), step_of(1)], LIMITS, 1e-5, device="vulkan")
    with rig.open("vulkan", results, LIMITS) as backend:
        assert len(backend._memory.arenas[Space.DEVICE].allocations) > 6
        (scratch,) = backend.layout.spans(Holds.SCRATCH)
        data = rig.rng.integers(0, 256, scratch.nbytes, np.uint8)
        backend._memory.write(scratch, data)
        np.testing.assert_array_equal(backend.raw(scratch), data)


def test_a_step_records_nothing(monkeypatch):
    rig = Rig()
    with rig.open("vulkan", record_norms(rig), Limits(513, 1, 300, 4)) as backend:
        monkeypatch.setattr(backend._session, "_begin", lambda: pytest.fail("a command buffer was begun"))
        for rows in (1, 2, 9, 65, 300):
            assert backend.run(step_of(rows)) == []


def test_a_lost_device_is_named_and_can_be_closed(monkeypatch):
    import vulkan

    from steelyard.backends.vulkan import session

    class LosingDriver:
        def __getattr__(self, name):
            return (lambda *_: vulkan.VK_ERROR_DEVICE_LOST) if name == "vkQueueSubmit" else getattr(vulkan.lib, name)

    rig = Rig()
    with rig.open("vulkan", record_norms(rig), LIMITS) as backend:
        monkeypatch.setattr(session, "lib", LosingDriver())
        told = []
        backend.when_lost(told.append)
        for _ in range(3):
            with pytest.raises(Refused, match=r"the Vulkan device was lost.*--device cpu") as lost:
                backend.run(step_of(1))
            assert told.pop() is lost.value


def test_a_load_that_runs_out_of_memory_frees_what_it_took(monkeypatch):
    """The validation layers report any object that outlives its device."""
    import vulkan

    allocate = vulkan.vkAllocateMemory
    left = iter(range(3))

    def scarce(*arguments):
        if next(left, None) is None:
            raise vulkan.VkErrorOutOfDeviceMemory
        return allocate(*arguments)

    monkeypatch.setattr(vulkan, "vkAllocateMemory", scarce)
    rig = Rig()
    with pytest.raises(Refused, match="less free memory"), rig.open("vulkan", record_norms(rig), LIMITS):
        pass


def test_the_validation_layers_are_watching(session, capfd):
    if not session.device.physical.is_software:
        pytest.skip("a machine with a GPU need not have the layers")
    session.capture(partial(session.fill, session.device.allocate(64).at(), 6, 0))  # not whole words; never run
    assert "Validation Error" in capfd.readouterr().out


def test_the_drivers_are_loaded_at_most_twice(monkeypatch):
    import vulkan

    created = []
    create = vulkan.vkCreateInstance
    monkeypatch.setattr(vulkan, "vkCreateInstance", lambda *arguments: created.append(1) or create(*arguments))
    for _ in range(4):
        assert not find_device(Options("vulkan")).obstacles
    assert len(created) <= 2

"""The convolution and the delta rule against their reference twins, through slots and snapshots."""

import pytest

from support.recurrences import record_delta_net
from support.rig import Rig
from support.slots import SLOT_LIMITS, slot_steps
from support.twins import assert_close

pytestmark = pytest.mark.vulkan


@pytest.mark.parametrize(
    "shape",
    [(2, 2, 36, 20, 4, False), pytest.param((2, 3, 136, 8, 8, True), marks=[pytest.mark.slow, pytest.mark.nightly])],
)
def test_ragged_steps_equal_the_twin(shape):
    rig = Rig()
    results = record_delta_net(rig, *shape)
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, 1e-4, device="vulkan")

"""The convolution, the delta rule and the selective scan against their reference twins, through slots and snapshots."""

import pytest

from support.recurrences import record_delta_net, record_mamba
from support.rig import Rig
from support.slots import SLOT_LIMITS, slot_steps
from support.twins import assert_close


@pytest.mark.parametrize(
    "shape", [(2, 2, 128, 128, 4, False), (2, 3, 8, 12, 2, True), (3, 1, 36, 88, 8, False), (1, 2, 256, 16, 4, True)]
)
def test_ragged_steps_equal_the_twin(kernels, shape):
    rig = Rig()
    results = record_delta_net(rig, *shape)
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, 0.003, device=kernels)


@pytest.mark.parametrize("shape", [(2, 2, 64, 128, False), (6, 2, 22, 10, True), (2, 1, 8, 256, False)])
def test_a_convolution_with_a_bias_and_the_selective_scan(kernels, shape):
    rig = Rig()
    results = record_mamba(rig, *shape)
    tolerance = 0.003 if kernels == "cuda" else 0.001
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, tolerance, device=kernels)

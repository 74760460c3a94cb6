"""The convolution, the delta rule and the selective scan against their reference twins, through slots and snapshots."""

import pytest

from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Axis
from support.recurrences import record_delta_net, record_mamba
from support.rig import Rig
from support.slots import SLOT_LIMITS, slot_steps
from support.twins import assert_close, buffer
from support.weights import stored


@pytest.mark.parametrize(
    "shape", [(2, 2, 128, 128, 4, False), (2, 3, 8, 12, 2, True), (3, 1, 36, 88, 8, False), (1, 2, 256, 16, 4, True)]
)
def test_ragged_steps_equal_the_twin(kernels, shape):
    rig = Rig()
    results = record_delta_net(rig, *shape)
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, 0.003, device=kernels)


@pytest.mark.parametrize(
    ("shape", "floor"),
    [((4, 1, 128, 128, 4, False), None), ((3, 1, 36, 20, 2, True), -5.0), ((2, 1, 16, 8, 4, False), -0.1)],
)
def test_a_decay_for_each_channel_of_a_key(kernels, shape, floor):
    """Without a floor, one token can take away more than float32 could put back."""
    rig = Rig()
    results = record_delta_net(rig, *shape, by_channel=True, floor=floor)
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, 0.003, device=kernels)


@pytest.mark.parametrize("shape", [(2, 2, 64, 128, False), (6, 2, 22, 10, True), (2, 1, 8, 256, False)])
def test_a_convolution_with_a_bias_and_the_selective_scan(kernels, shape):
    rig = Rig()
    results = record_mamba(rig, *shape)
    tolerance = 0.003 if kernels == "cuda" else 0.001
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, tolerance, device=kernels)


@pytest.mark.parametrize(("taps", "dilation"), [(4, 3), (2, 5)])
def test_a_dilated_convolution(kernels, taps, dilation):
    rig = Rig()
    channels = Axis("channels", 300)
    history = FixedState("history", (channels, Axis("earlier", (taps - 1) * dilation)), F32)
    weights = rig.weight([channels, 1, taps], "F32", stored(rig.rng.normal(0, 0.6, (300, taps)), "F32"))
    out = buffer(channels)
    convolution = ops.Convolution(weights, "silu", history, dilation=dilation)
    rig.record.add(ops.CausalConv1d((rig.noise(channels),), convolution, (out,)))
    assert_close(rig, [out], slot_steps(rig.rng), SLOT_LIMITS, 0.001, device=kernels)

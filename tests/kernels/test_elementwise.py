"""Activations, norms and the ops that move values about, against their reference twins."""

from dataclasses import replace

import pytest

from steelyard.backends.reference.functions import ACTIVATIONS
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, NormalizeThenGate, Rows
from steelyard.spec.weights import Axis
from support.rig import Rig
from support.twins import assert_twins

ROW_COUNTS = [1, 5, 64, 130]


def test_the_mean_of_streams(kernels):
    rig = Rig()
    mean = Buffer("mean", Axis("hidden", 1048), Rows.STEP)
    rig.record.add(ops.AverageStreams(rig.noise(Axis("streams", 3, 1048)), mean))
    assert_twins(rig, kernels, [mean], ROW_COUNTS)


@pytest.mark.parametrize("activation", ["offset_swiglu", "silu"])
def test_a_gate_with_a_limit_whose_factors_are_together_or_apart(kernels, activation):
    rig = Rig()
    axis = Axis("out", 72)
    together = rig.record.activate(rig.noise(144, spread=3), activation, axis, 2.0)
    apart = rig.record.activate(rig.noise(72, spread=3), activation, axis, 2.0, rig.noise(72, spread=3))
    assert_twins(rig, kernels, [together, apart], ROW_COUNTS)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_wherever_it_is_applied(kernels, activation):
    rig = Rig()
    record = rig.record
    plain, gated = (record.activate(rig.noise(width), activation, Axis("out", 1048)) for width in (1048, 2096))
    multiplied = [record.normalize(rig.noise(72), rig.norm(72)) for _ in range(3)]
    record.add(ops.MulGate(rig.noise(12), activation, multiplied[2]))
    record.add(ops.MulGate(rig.noise(72), activation, multiplied[0]))
    record.add(ops.MulGate(record.project(multiplied[1], rig.linear(1, 72, "F32"))[0], "sigmoid", multiplied[1]))
    fused = record.gated_linear(plain, rig.linear(200, 1048, "F16"), rig.linear(200, 1048, "F16"), activation)
    assert_twins(rig, kernels, [plain, gated, *multiplied, fused], ROW_COUNTS)


def test_norms_caps_and_pieces(kernels):
    rig = Rig()
    record = rig.record
    one_plus_weight = replace(rig.norm(88, "BF16"), offset=1.0)
    residual = record.embed(rig.matrix([513, 88], "F16"), scale=9.5)
    record.add(ops.NormalizeAdd(rig.noise(88), one_plus_weight, residual))
    gated = Buffer("gated", Axis("heads", 6, 44), Rows.STEP, operand=True)
    record.add(NormalizeThenGate(rig.noise(264), rig.noise(264), rig.norm(44), gated))
    capped = [rig.noise(1301, spread=spread) for spread in (0.01, 3, 1000)]
    for each in capped:
        record.add(ops.SoftCap(5.0, each))
    by_head = record.split(rig.noise(Axis("x", 3, 16)), *(Axis("y", 3, n) for n in (3, 3, 6, 4)), by_head=True)
    in_turn = record.split(rig.noise(Axis.fused("x", Axis("y", 1500), Axis("y", 7))))
    normed = record.normalize(residual, one_plus_weight)
    assert_twins(rig, kernels, [residual, normed, gated, *capped, *by_head, *in_turn], ROW_COUNTS)

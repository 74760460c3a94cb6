"""Norms and the ops that change or move each value, against their reference twins."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard.backends.reference.functions import ACTIVATIONS
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, LayerNorm
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import assert_close, buffer, step_of

pytestmark = pytest.mark.vulkan

LIMITS = Limits(context=513, sequences=1, rows=20, outputs=4)
STEPS = [step_of(1, [0]), step_of(19, [18, 2, 7])]


def check(rig, results):
    assert_close(rig, results, STEPS, LIMITS, 1e-5, device="vulkan")


@pytest.mark.sweep
@pytest.mark.parametrize("activation", slow_unless("gelu".__eq__, ACTIVATIONS))
def test_each_activation(activation):
    rig = Rig()
    check(rig, [rig.record.activate(rig.noise(300, spread=spread), activation, Axis("y", 300)) for spread in (0.1, 50)])


def test_gates_caps_and_pieces():
    rig = Rig()
    record = rig.record
    axis = Axis("out", 72)
    together = record.activate(rig.noise(144, spread=3), "offset_swiglu", axis, 2.0)
    apart = record.activate(rig.noise(72), "silu", axis, None, rig.noise(72))
    record.add(ops.MulGate(rig.noise(12), "sigmoid", apart))
    capped = [rig.noise(301, spread=spread) for spread in (0.01, 3, 1000)]
    for each in capped:
        record.add(ops.SoftCap(5.0, each))
    by_head = record.split(rig.noise(Axis("x", 3, 16)), *(Axis("y", 3, n) for n in (3, 3, 6, 4)), by_head=True)
    product = buffer(20)
    factor = rig.vector(1, "F16", mean=2)
    record.add(ops.Elementwise(scale=3, factor=factor, x=rig.noise(20), other=rig.noise(60), piece=1, out=product))
    record.add(ops.ScaleQueries(ops.QueryScale(0.1, 4, 1), product))
    captured = buffer(40)
    for index in range(2):
        record.add(ops.Capture(rig.noise(20), index, captured))
    taken = Buffer("taken", product.axis, Rows.OUTPUT, operand=True)
    record.add(ops.TakeOutputRows(product, taken))
    check(rig, [together, apart, *capped, *by_head, product, captured, taken])


def test_norms():
    rig = Rig()
    record = rig.record
    residual = rig.noise(1048)
    record.add(ops.NormalizeAdd(rig.noise(1048), replace(rig.norm(262, "BF16"), offset=1.0), residual, groups=4))
    in_place = rig.noise(5)
    record.add(ops.NormalizeInPlace(rig.norm(5, "F16"), None, in_place))
    gated = Buffer("gated", Axis("heads", 6, 44), Rows.STEP, operand=True)
    record.add(ops.NormalizeThenGate(rig.noise(264), rig.noise(264), rig.norm(44), gated))
    centered = buffer(70)
    record.add(ops.LayerNormalize(rig.noise(70), LayerNorm(rig.vector(70), rig.vector(70), 1e-5), centered))
    outputs = Buffer("outputs", residual.axis, Rows.OUTPUT, operand=True)
    record.add(ops.Normalize(residual, rig.norm(1048), outputs))
    check(rig, [residual, in_place, gated, centered, outputs])


def test_the_logits_of_some_tokens_are_scattered():
    rig = Rig()
    offsets = np.sort(rig.rng.choice(520, 300, replace=False)) - np.arange(300) - 10  # some fall outside
    table = rig.weight([300], "F32", offsets.view(np.uint8))
    rig.formats[table] = DTYPES["I64"]
    x = rig.record.normalize(rig.noise(300), rig.norm(300), Rows.OUTPUT)
    listed, logits = (Buffer("logits", Axis("tokens", size), Rows.OUTPUT) for size in (300, 500))
    rig.record.add(ops.LayerNormalize(x, LayerNorm(None, None, 1e-5), listed))
    rig.record.add(ops.ScatterLogits(listed, table, logits))
    rig.record.add(ops.SoftCap(9.0, logits))
    check(rig, [logits])

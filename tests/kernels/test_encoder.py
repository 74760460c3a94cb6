"""Layer norms, learnt positions and pooling, against their reference twins."""

import pytest

from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.state import Limits
from steelyard.spec.weights import LayerNorm
from support.rig import Rig
from support.twins import assert_close

LIMITS = Limits(context=64, sequences=3, rows=64, outputs=3)
WIDTH = 72  # not a whole number of the widest vectors
HALF = 1e-3  # what it may cost a row that a GPU's operands are F16
SPANS = [Span([5], 0, [0]), Span([9, 1, 4, 4, 1, 7], 0, [1], second_type_from=2), Span(range(2, 42), 0, [2, 3])]
STEPS = [Step(1, SPANS, [Output(row, 1, SamplingParams()) for row in (0, 6, 46)])]


def test_layer_norms_and_the_exact_gelu(kernels):
    rig = Rig()
    x = rig.input(rig.rng.normal(100, 1, (64, WIDTH)))  # a mean that would swamp a sum of squares
    scale = rig.vector(WIDTH, "BF16", mean=1.0)
    norms = [
        LayerNorm(scale, rig.vector(WIDTH, "F16"), 1e-5),
        LayerNorm(scale, None, 0.1),
        LayerNorm(None, None, 1e-12),
        LayerNorm(None, None, 1e-5, centered=False),
    ]
    results = [rig.record.normalize(x, norm, rows) for norm in norms for rows in Rows]
    rig.record.add(ops.LayerNormalize(x, norms[0], x))
    assert_close(rig, [*results, x], STEPS, LIMITS, HALF if kernels == "cuda" else 1e-4, device=kernels)

    rig = Rig()
    x = rig.noise(WIDTH, spread=2)
    assert_close(
        rig,
        [rig.record.activate(x, "gelu", x.axis)],
        STEPS,
        LIMITS,
        HALF if kernels == "cuda" else 1e-6,
        device=kernels,
    )


@pytest.mark.parametrize("padding", [None, 1])
def test_positions_and_each_pooling(kernels, padding):
    rig = Rig()
    x = rig.noise(WIDTH)
    rig.record.add(ops.AddPositions(rig.matrix([42, WIDTH], "F16"), rig.matrix([2, WIDTH], "F32"), padding, x))
    pooled = [Buffer(pooling, x.axis, Rows.OUTPUT) for pooling in ops.POOLINGS]
    for out in pooled:
        rig.record.add(ops.PoolRows(x, out.name, out))
    assert_close(rig, [x, *pooled], STEPS, LIMITS, 1e-6, device=kernels)

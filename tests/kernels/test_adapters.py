"""The kernels of LoRA adapters against their twin, in steps whose spans have different adapters."""

import pytest

from steelyard.backends.step import Span, Step
from steelyard.spec.state import Limits
from support.rig import Rig
from support.twins import TOLERANCE, assert_close, with_updates

LIMITS = Limits(context=32, sequences=5, rows=64, outputs=5)
SPANS = [
    [(1, 1)],
    [(1, 2)],
    [(1, 0)],
    [(1, 3), (1, 0), (3, 1)],
    [(1, 1), (4, 2), (1, 0), (3, 3), (4, 1)],
    [(1, 2), (1, 1), (11, 3), (5, 0), (20, 1)],
]  # rows, adapter
STEPS = [
    Step(
        1,
        [Span(range(7 * page, 7 * page + rows), 0, [page], adapter=each) for page, (rows, each) in enumerate(spans)],
        [],
    )
    for spans in SPANS
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("format", "width"), [("F16", 8264), ("R4", 512)])
def test_each_row_takes_its_own_adapter(device, format, width):
    rig = Rig()
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, width))), rig.norm(width))
    linears = [
        with_updates(rig, rig.linear(1032, width, format), {1: (16, "BF16"), 2: (5, "F16"), 3: (40, "F32")}),
        rig.linear(8, width, format),
        with_updates(rig, rig.linear(24, width, format), {2: (8, "F32")}),
    ]
    assert_close(rig, rig.record.project(x, *linears), STEPS, LIMITS, TOLERANCE, device=device)


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["Q4_K", "R4", "GPTQ-reordered"])
def test_a_small_step_s_updates_are_done_within_the_base_s_matmuls(format):
    """Two layers, so that what the first shrank could be mistaken for the second's."""
    rig = Rig()
    residual = rig.input(rig.rng.normal(0, 1, (513, 256)))
    for _ in range(2):
        gate = with_updates(rig, rig.linear(1024, 256, format, "F32"), {1: (16, "F16"), 3: (40, "F32")})
        up = with_updates(rig, rig.linear(1024, 256, format), {1: (8, "BF16"), 2: (5, "F16")})
        down = with_updates(rig, rig.linear(256, 1024, format, "F32"), {1: (16, "F16"), 2: (24, "F16")})
        normed = rig.record.normalize(residual, rig.norm(256))
        rig.record.linear_add(residual, rig.record.gated_linear(normed, gate, up), down)
    assert_close(rig, [residual], STEPS, LIMITS, TOLERANCE, device="cuda")

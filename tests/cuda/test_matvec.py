"""The products of one token, with what is fused into them."""

from dataclasses import replace

import pytest

from steelyard.backends.registry import REGISTRIES
from steelyard.backends.step import Span, Step
from steelyard.spec import ops
from steelyard.spec.state import Limits
from support.cuda_programs import context_of, finished
from support.rig import Rig
from support.twins import assert_close

ONE_ROW = Limits(context=4, sequences=1, rows=1, outputs=1)
STEPS = [Step(token, [Span([token], 0, [0])], []) for token in range(2)]


def record_layer(rig, format, other, width=4352, channels=4352):
    record = rig.record
    residual = rig.input(rig.rng.normal(0, 3, (3, width)))
    x = record.normalize(residual, replace(rig.norm(width), offset=1.0))
    projected = record.project(x, rig.linear(4232, width, format), rig.linear(24, width, other, "F32"))
    projected += record.project(x, rig.linear(7, width, "F32"), rig.linear(40, width, "BF16"))
    normed = record.normalize(residual, rig.norm(width))
    gate, up = (rig.linear(channels, width, format, "F16") for _ in range(2))
    gated = record.gated_linear(normed, gate, up, limit=1.5)
    small = rig.input(rig.rng.normal(0, 1, (3, 4232)))
    record.linear_add(small, gated, rig.linear(4232, channels, other, "F32"))
    record.add(ops.NormalizeAdd(projected[0], rig.norm(4232), small))
    record.add(ops.Elementwise(factor=rig.vector(1, mean=2.0), x=small, out=small))
    return [x, *projected, gated, residual, small]


def launches_for_one_token(program):
    ctx = context_of(program, hopper=True)
    return [call.params.function for op in program.trace.ops for call in REGISTRIES["cuda"].lower(ctx, op)[1]]


def test_norms_and_a_second_projection_take_no_launch():
    rig = Rig()
    program = finished(rig, *record_layer(rig, "Q4_K", "Q6_K"))
    assert launches_for_one_token(program)[1:] == ["matvec", "gated_matvec", "embed", "matvec", "rms_norm_add"]


def test_a_norm_is_not_fused_where_a_result_takes_the_place_of_its_input():
    rig = Rig()
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (3, 4352))), rig.norm(4352))
    (projected,) = rig.record.project(x, rig.linear(4232, 4352, "Q4_K"))
    copied = rig.record.as_operand(projected)
    assert launches_for_one_token(finished(rig, copied)) == ["embed", "rms_norm", "matvec", "elementwise"]


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [("Q4_K", "Q6_K", 5120, 4352), ("Q6_K", "Q5_K", 4352, 8448)], ids=str)
def test_a_layer_equals_its_twin(shape):
    rig = Rig()
    assert_close(rig, record_layer(rig, *shape), STEPS, ONE_ROW, 0.005, device="cuda")

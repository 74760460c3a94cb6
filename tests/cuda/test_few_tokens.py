"""The products of two to four tokens, with what is fused into them."""

from dataclasses import replace

import pytest

from steelyard.backends.registry import REGISTRIES
from steelyard.backends.step import Slots, Span, Step
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, CausalConv1d, Convolution, Rows
from steelyard.spec.state import FixedState, Limits
from steelyard.spec.weights import Axis, Linear
from support.cuda_programs import context_of, finished
from support.rig import Rig
from support.twins import assert_close

FOUR_ROWS = Limits(context=4, sequences=1, rows=4, outputs=1)
STEPS = [Step(len(tokens), [Span(tokens, 0, [0])], []) for tokens in ([3, 1, 0, 2], [1, 2, 3], [2, 0])]


def record_layer(rig, format, other, width=4608, channels=4608):
    record = rig.record
    residual = rig.input(rig.rng.normal(0, 3, (4, width)) * [[1], [0.1], [5], [2]])
    x = record.normalize(residual, replace(rig.norm(width), offset=1.0))
    projected = record.project(x, rig.linear(4232, width, format), rig.linear(24, width, other, "F32"))
    projected += record.project(x, rig.linear(7, width, "F32"), rig.linear(40, width, "BF16"))
    gate, up = (rig.linear(channels, width, format, "F16") for _ in range(2))
    gated = record.gated_linear(record.normalize(residual, rig.norm(width)), gate, up, limit=1.5)
    total = rig.input(rig.rng.normal(0, 1, (4, 4232)))
    record.linear_add(total, gated, rig.linear(4232, channels, other, "F32"))
    return [x, *projected, gated, residual, total]


def record_convolution(rig, width=4608):
    pieces = (Axis("q", 128), Axis("v", width))
    channels = Axis.fused("channels", *pieces)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (3, width))), rig.norm(width))
    mixed, gate = rig.record.project(x, Linear(rig.matrix([channels, width], "Q4_K")), rig.linear(64, width, "Q4_K"))
    history = FixedState("history", (channels, Axis("earlier", 3)), F32)
    outs = tuple(Buffer("convolved", axis, Rows.STEP) for axis in pieces)
    rig.record.add(CausalConv1d((mixed,), Convolution(rig.matrix([channels, 1, 4], "F32"), "silu", history), outs))
    return [*outs, gate]


def launches_for_four_tokens(program):
    ctx = context_of(program, hopper=True)
    return [call.params.function for op in program.trace.ops for call in REGISTRIES["cuda"].lower(ctx, op)[4]]


def test_norms_and_a_second_projection_take_no_launch():
    rig = Rig()
    program = finished(rig, *record_layer(rig, "Q4_K", "Q6_K"))
    assert launches_for_four_tokens(program)[1:] == ["few_tokens", "gated_few_tokens", "embed", "few_tokens"]


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [("Q4_K", "Q6_K", 5120, 17408), ("Q6_K", "Q5_K", 4608, 8192)], ids=str)
def test_a_layer_equals_its_twin(shape):
    rig = Rig()
    assert_close(rig, record_layer(rig, *shape), STEPS, FOUR_ROWS, 0.005, device="cuda")


def test_a_convolution_takes_no_launch():
    rig = Rig()
    program = finished(rig, *record_convolution(rig))
    assert launches_for_four_tokens(program) == ["embed", "few_tokens"]


@pytest.mark.cuda
def test_a_convolution_through_slots_that_drafts_roll_back_to():
    rig = Rig()
    shapes = [
        [(2, Slots(-1, 0)), (1, Slots(-1, 1))],
        [(4, Slots(0, 2, rollback=(0, 3, 4)))],
        [(1, Slots(0, 0)), (1, Slots(3, 3)), (2, Slots(4, 4, 5, 1))],
        [(1, Slots(2, 2)), (3, Slots(5, 6, rollback=(5, 0)))],
        [(2, Slots(6, 6)), (1, Slots(1, 1)), (1, Slots(4, 4))],
    ]
    steps = []
    for spans in shapes:
        steps.append(Step(1, [Span(rig.rng.integers(0, 3, n).tolist(), 0, [], slots=slots) for n, slots in spans], []))
    assert_close(rig, record_convolution(rig), steps, replace(FOUR_ROWS, sequences=3), 0.005, device="cuda")

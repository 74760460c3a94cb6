"""The products of one token, with what is fused into them."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard.backends.registry import REGISTRIES
from steelyard.backends.step import Slots, Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import BF16, F16, F32
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import FixedState, Limits, PagedCache
from steelyard.spec.weights import Axis, Linear
from support.cuda_programs import context_of, finished
from support.rig import Rig
from support.twins import assert_close, with_updates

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
    return [x, *projected, gated, residual, small, record.normalize(small, replace(rig.norm(4232), offset=1.0))]


def launches_for_one_token(program):
    ctx = context_of(program, hopper=True)
    return [call.params.function for op in program.trace.ops for call in REGISTRIES["cuda"].lower(ctx, op)[1]]


def test_norms_and_a_second_projection_take_no_launch():
    rig = Rig()
    program = finished(rig, *record_layer(rig, "Q4_K", "Q6_K"))
    assert launches_for_one_token(program)[1:] == ["matvec", "embed", "matvec", "rms_norm_add_norm"]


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


def record_around_a_recurrence(rig, width=4352):
    record = rig.record
    residual = rig.input(rig.rng.normal(0, 1, (3, width)))
    pieces = (Axis("q", 128), Axis("v", width))
    channels = Axis.fused("channels", *pieces)
    x = record.normalize(residual, rig.norm(width))
    mixed, gate = record.project(x, Linear(rig.matrix([channels, width], "Q4_K")), rig.linear(width, width, "Q4_K"))
    history = FixedState("history", (channels, Axis("earlier", 3)), F32)
    q, v = (Buffer("convolved", axis, Rows.STEP) for axis in pieces)
    record.add(
        ops.CausalConv1d((mixed,), ops.Convolution(rig.matrix([channels, 1, 4], "F32"), "silu", history), (q, v))
    )
    gated = Buffer("gated", v.axis, Rows.STEP, operand=True)
    record.add(ops.NormalizeThenGate(v, gate, rig.norm(128), gated))
    record.linear_add(residual, gated, rig.linear(width, width, "Q4_K"))
    return [q, residual]


def record_attention_layer(rig, format, size, interleaved):
    record = rig.record
    x = record.normalize(rig.input(rig.rng.normal(0, 1, (3, 512))), rig.norm(512))
    axes = [Axis("heads", 6, size)] + [Axis("kv", 2, size)] * 2
    qkv = record.project(x, *(Linear(rig.matrix([axis, 512], format), rig.vector(axis.size)) for axis in axes))
    rope = Rope(plain_frequencies(size, 1e2), 1.2, interleaved, rig.vector(size // 2, mean=3.0))
    cache = PagedCache("cache", axes[1])
    q = record.rope_and_cache(qkv, rope, cache)
    return [q, record.paged_attention(q, cache, size**-0.5)]


def test_a_convolution_a_gated_norm_and_rope_take_no_launch():
    rig = Rig()
    assert launches_for_one_token(finished(rig, *record_around_a_recurrence(rig))) == ["embed", "matvec", "matvec"]
    rig = Rig()
    launches = launches_for_one_token(finished(rig, *record_attention_layer(rig, "F16", 64, False)))
    assert launches[:3] == ["embed", "rms_norm", "project_and_rope"]


@pytest.mark.cuda
def test_a_convolution_through_slots_and_a_gated_norm():
    rig = Rig()
    slots = [Slots(-1, 0), Slots(0, 0, 1, 1), Slots(0, 0), Slots(0, 0), Slots(1, 0)]
    steps = [Step(number, [Span([number % 3], 0, [0], slots=each)], []) for number, each in enumerate(slots)]
    assert_close(rig, record_around_a_recurrence(rig), steps, ONE_ROW, 0.005, device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "size", "interleaved", "cache_format", "tolerance"),
    [("Q4_K", 128, False, F16, 0.005), ("F16", 96, True, F16, 0.005), ("BF16", 32, False, BF16, 0.04)],
)
def test_rope_and_the_cache_over_two_pages(format, size, interleaved, cache_format, tolerance):
    rig = Rig()
    results = record_attention_layer(rig, format, size, interleaved)
    steps = [Step(position, [Span([position % 3], position, [1, 0])], []) for position in range(36)]
    assert_close(rig, results, steps, replace(ONE_ROW, context=64), tolerance, cache_format, "cuda")


def record_between_attentions(rig, format, other, size, interleaved, width=4096, adapt=lambda linear: linear):
    record = rig.record
    residual = rig.input(rig.rng.normal(0, 1, (3, width)))
    attended = record.as_operand(rig.input(rig.rng.normal(0, 1, (3, width))))
    record.linear_add(residual, attended, adapt(rig.linear(width, width, format)))
    gate, up = (adapt(rig.linear(4352, width, format)) for _ in range(2))
    gated = record.gated_linear(record.normalize(residual, rig.norm(width)), gate, up)
    record.linear_add(residual, gated, adapt(rig.linear(width, 4352, other)))
    axes = [Axis("heads", 6, size)] + [Axis("kv", 2, size)] * 2
    matrices = [rig.matrix([axis, width], each) for axis, each in zip(axes, (format, format, other), strict=True)]
    linears = (adapt(Linear(matrix, rig.vector(matrix.shape[0]))) for matrix in matrices)
    qkv = record.project(record.normalize(residual, rig.norm(width)), *linears)
    cache = PagedCache("cache", axes[1])
    q = record.rope_and_cache(qkv, Rope(plain_frequencies(size, 1e2), 1.2, interleaved), cache)
    return [residual, q, record.paged_attention(q, cache, size**-0.5)]


def test_the_products_between_two_attentions_take_one_launch():
    rig = Rig()
    rig.matrix = lambda axes, format: rig.weight(axes, format, np.zeros(0))  # lowering reads no weights
    launches = launches_for_one_token(finished(rig, *record_between_attentions(rig, "Q4_K", "Q6_K", 128, False)))
    assert launches[-4:] == ["elementwise", "matvec", "schedule_attention", "attention_decode"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "sms"), [(("Q4_K", "Q6_K", 128, False), 114), (("Q5_K", "Q4_K", 96, True), 7)], ids=str
)
def test_a_chain_from_one_attention_to_the_next(shape, sms, monkeypatch):
    """With few SMs, a block has more tiles than it finishes in one round."""
    from steelyard.backends.cuda import driver

    real = driver.attribute
    monkeypatch.setattr(
        driver,
        "attribute",
        lambda device, name: min(sms, real(device, name)) if "PROCESSOR" in name else real(device, name),
    )
    rig = Rig()
    results = record_between_attentions(rig, *shape)
    steps = [Step(position, [Span([position], position, [0])], []) for position in range(3)]
    assert_close(rig, results, steps, ONE_ROW, 0.005, device="cuda")


@pytest.mark.cuda
def test_two_models_with_chains_take_turns_and_either_may_close():
    rig = Rig()
    results = record_between_attentions(rig, "Q4_K", "Q6_K", 128, False)
    step = Step(0, [Span([1], 0, [0])], [])
    with rig.open("cuda", results, ONE_ROW) as first:
        first.run(step)
        expected = first.read(results[0], 1)
        with rig.open("cuda", results, ONE_ROW) as second:
            for _ in range(200):
                first.launch(step)
                second.launch(step)
            assert np.array_equal(second.read(results[0], 1), expected)
        first.run(step)
        assert np.array_equal(first.read(results[0], 1), expected)


def record_adapted_chain(rig):
    """The second adapter has more ranks than there are blocks, and leaves some linears alone. None has the keys."""
    every = {1: (16, "BF16"), 2: (72, "BF16")}
    updates = iter([every, every, {1: (8, "BF16")}, {1: (16, "F32")}, every, {}, every])
    return record_between_attentions(
        rig, "Q4_K", "Q6_K", 128, False, adapt=lambda linear: with_updates(rig, linear, next(updates))
    )


def test_adapters_take_one_more_launch_in_a_step():
    rig = Rig()
    launches = launches_for_one_token(finished(rig, *record_adapted_chain(rig)))
    assert launches[3:-2] == ["mark_not_shrunk", "matvec_adapted"]


def test_no_fusion_of_a_wide_matmul_drops_its_update():
    rig = Rig()
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (3, 4608))), rig.norm(4608))
    linear = Linear(rig.weight([4608, 4608], "Q4_K", np.zeros(0)))
    program = finished(rig, *rig.record.project(x, with_updates(rig, linear, {1: (8, "F16")})))
    for bucket, calls in REGISTRIES["cuda"].lower(context_of(program, hopper=True), program.trace.ops[-1]).items():
        assert calls[-1].params.function in ("matvec_adapted", "project_adapted", "expand_rows"), bucket


@pytest.mark.cuda
def test_a_chain_applies_each_token_s_adapter():
    rig = Rig()
    results = record_adapted_chain(rig)
    steps = [Step(at, [Span([at % 3], at, [0], adapter=each)], []) for at, each in enumerate([1, 2, 0, 1])]
    assert_close(rig, results, steps, ONE_ROW, 0.005, device="cuda")

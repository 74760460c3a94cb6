"""The rotated formats, after every op that can feed a matrix."""

import numpy as np
import pytest

from steelyard.backends.reference import hadamard
from steelyard.backends.registry import REGISTRIES
from steelyard.spec import ops
from steelyard.spec.formats import F16, rotated
from steelyard.spec.ops import Buffer, NormalizeThenGate, Rows
from steelyard.spec.program import Program
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.weights import Axis, Linear
from support import rotation
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import (
    LIMITS,
    TOLERANCE,
    assert_twins,
    error,
    random_scores,
    read_steps,
    record_attention,
    record_experts,
    step_of,
    twin_results,
)
from support.weights import ROTATED

WIDTHS = [96, 576, 384, 1280]  # for rotations of 32, 64, 128 and 256
TIERED_WIDTHS = slow_unless(lambda width: width < 400, WIDTHS)
ROW_COUNTS = [1, 2, 7, 17, 64, 130]
POOLED_STEPS = [step_of(rows, range(rows)[:16]) for rows in (1, 8, 65)]


def make_groups_disjoint(rig):
    """Along a row, groups are all positive and all negative in turn, and differ in size."""
    for weight, format in rig.formats.items():
        if format.rotation:
            count = weight.shape[-1] // rotated.group_of(format)
            groups = rig.data[weight].reshape(-1, count, rotated.group_bytes(format))
            spans = rig.rng.uniform(0.5, 2.5, groups.shape[:2]) * weight.shape[-1] ** -0.5
            negative = (rig.rng.integers(0, 2, (len(groups), 1)) + np.arange(count)) % 2
            scales = spans / (2 ** rotated.BITS[format.name] - 1)
            zeros = np.where(negative, -1.01, 0.01) * spans
            groups[..., :4] = np.stack([scales, zeros], -1).astype(np.float16).view(np.uint8)


def record_matmuls(rig, format, width):
    record = rig.record
    x = record.normalize(rig.input(rig.rng.normal(0, 3, (513, width))), rig.norm(width))
    linears = [rig.linear(131, width, format, "F32"), rig.linear(64, width, "R8"), rig.linear(40, width, "R4")]
    gated = record.gated_linear(x, rig.linear(width, width, format, "F16"), rig.linear(width, width, format))
    residual = rig.input(rig.rng.normal(0, 0.1, (513, 88)))
    record.linear_add(residual, gated, rig.linear(88, width, format, "F32"))
    return [*record.project(x, *linears), residual]


def record_elementwise(rig, format, width):
    record = rig.record
    activated = record.activate(rig.noise(2 * width), "silu", Axis("out", width))
    gated_norm = record.normalize(rig.noise(width), rig.norm(width))
    record.add(ops.MulGate(rig.noise(width), "sigmoid", gated_norm))
    gated = Buffer("gated", Axis("heads", width // 32, 32), Rows.STEP, operand=True)
    record.add(NormalizeThenGate(rig.noise(width), rig.noise(width), rig.norm(32), gated))
    head = record.normalize(rig.noise(width), rig.norm(width), Rows.OUTPUT)
    return [record.project(x, rig.linear(72, width, format))[0] for x in (activated, gated_norm, gated, head)]


def record_after_attention(rig, format, width):
    """A cache head's queries hold whole rotations, or part of one."""
    results = []
    head_counts = {96: [(3, 1)], 576: [(9, 3), (18, 18)], 384: [(6, 6)], 1280: [(10, 5), (10, 1)]}
    for heads, kv_heads in head_counts[width]:
        size = width // heads
        q, k, v = (rig.rng.normal(0, 1, (513, count * size)) for count in (heads, kv_heads, kv_heads))
        _, out = record_attention(rig, q, k, v, size, Rope(plain_frequencies(size, 1e4)))
        results += rig.record.project(out, rig.linear(72, width, format))
    return results


def record_moe(rig, format, width):
    return [record_experts(rig, format, Axis("experts", 5), random_scores(rig, 5), 2, width, width, fused=width < 400)]


RECORDERS = [record_matmuls, record_elementwise, record_after_attention, record_moe]


@pytest.mark.sweep
@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("width", TIERED_WIDTHS)
@pytest.mark.parametrize("format", ROTATED)
def test_every_kernel_equals_its_twin(kernels, format, width, record):
    rig = Rig()
    assert_twins(rig, kernels, record(rig, format, width), ROW_COUNTS)


def pooled_errors(rig, device, results, expected):
    """The relative error of each result, over all the rows of POOLED_STEPS."""
    with rig.open(device, results, LIMITS) as backend:
        actual = read_steps(backend, results, POOLED_STEPS)

    def pooled(values, index):
        return np.concatenate([step[index] for step in values]).reshape(1, -1)

    return [error(pooled(actual, index), pooled(expected, index)) for index in range(len(results))]


@pytest.mark.sweep
@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("width", TIERED_WIDTHS)
@pytest.mark.parametrize("format", ROTATED)
def test_neighbouring_groups_in_disjoint_ranges(kernels, format, width, record):
    """Such a matrix has nearly rank one, so a single row's result may all but cancel. Hence the pooling."""
    rig = Rig()
    results = record(rig, format, width)
    make_groups_disjoint(rig)
    expected = twin_results(rig, results, POOLED_STEPS)
    assert max(pooled_errors(rig, kernels, results, expected)) < TOLERANCE


@pytest.mark.parametrize("record", RECORDERS)
def test_a_twin_that_leaves_the_rotation_out_is_far_from_every_kernel(kernels, record, monkeypatch):
    monkeypatch.setattr(hadamard, "rotate", lambda x, width: x)
    rig = Rig()
    results = record(rig, "R4", 576)
    with rig.open("reference", results, LIMITS) as twin:  # not `twin_results`, which knows nothing of the patch
        unrotated = read_steps(twin, results, POOLED_STEPS)
    assert min(pooled_errors(rig, kernels, results, unrotated)) > 10 * TOLERANCE


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("format", ROTATED)
def test_the_twin_follows_the_specification(format, width):
    rig = Rig()
    linear = rig.linear(24, width, format)
    (out,) = rig.record.project(rig.input(np.eye(513, width)), linear)
    with rig.open("reference", [out], LIMITS) as twin:
        step = step_of(90)
        twin.run(step)
        expected = rotation.original_values(rig.data[linear.matrix].reshape(24, -1), format, width)
        np.testing.assert_allclose(twin.read(out, 90), np.eye(513, width)[step.spans[0].tokens] @ expected.T, atol=1e-6)


@pytest.mark.parametrize("table", REGISTRIES.values(), ids=REGISTRIES)
def test_what_would_skip_the_rotation_is_refused(table):
    rig = Rig()
    x = rig.record.normalize(rig.record.embed(rig.matrix([8, 256], "R8")), rig.norm(256))
    outs = rig.record.project(x, rig.linear(8, 256, "R4"), Linear(rig.matrix([8, 256], "Q4_0")))
    embedding, *_, mixed = table.missing(Program(rig.finish(*outs), rig.formats, F16, LIMITS))
    assert "R8" in embedding
    assert "both rotated and not" in mixed

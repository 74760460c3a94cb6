"""The packed formats on `cuda`, weight by weight, against the reference decoder, which tests/formats checks."""

import numpy as np
import pytest

from steelyard.backends.reference.decode import unpack
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, F16, PartRole
from steelyard.spec.state import Limits, pages_for
from steelyard.spec.weights import Axis, Linear
from support.packed import ALL_KINDS, group_index, packing_of, stored_part
from support.rig import Rig
from support.twins import TOLERANCE, assert_twins, error, random_scores, record_experts

pytestmark = pytest.mark.cuda

# A block is the largest power of two up to 256 that divides the width. Every kind meets the widest, and every type of
# codes or of tables one of the others.
CASES = [
    *((kind, 512) for kind in ALL_KINDS),
    *((kind, 320) for kind in ("MXFP4-packed", "NVFP4-modelopt", "INT4-zeros", "AWQ", "MLX3", "MLX6", "FP8")),
    *((kind, 160) for kind in ("MXFP4-packed", "NVFP4-packed", "GPTQ", "MLX2", "MLX5", "FP8-MX")),
    *((kind, 384) for kind in ("MXFP4-packed", "GPTQ-v2-per-row", "MLX3", "MLX5")),
]


def run(backend, tokens, out):
    backend.run(Step(0, [Span(tokens, 0, range(pages_for(len(tokens))))], []))
    return backend.read(out, len(tokens)).copy()


def random_matrix(rig, kind, width, row_norm=1):
    """Its last group of eight rows is partial, where the format allows that."""
    matrix = rig.matrix([72 if packing_of(kind).codes.inputs_first else 75, width], kind, row_norm)
    return matrix, unpack(rig.data[matrix], matrix, rig.formats[matrix])


def record_identity(rig, matrix):
    """Token t picks column t of the matrix, so a neighbour's scale or code cannot hide in a sum."""
    x = rig.record.activate(rig.input(np.eye(matrix.width)), "relu", Axis("x", matrix.width))
    return x, rig.record.project(x, Linear(matrix))[0]


@pytest.mark.parametrize(("kind", "width"), CASES)
def test_one_token_and_two_read_each_weight(kind, width):
    rig = Rig()
    matrix, values = random_matrix(rig, kind, width)
    _, out = record_identity(rig, matrix)
    with rig.open("cuda", [out], Limits(2, 1, 2, 1)) as backend:
        for rows in (1, 2):
            found = np.concatenate([run(backend, range(first, first + rows), out) for first in range(0, width, rows)])
            np.testing.assert_allclose(found.T, values, rtol=2e-3, atol=1e-3 * abs(values).max())


@pytest.mark.parametrize("kind", ["FP8", "NVFP4-packed"])
def test_cards_that_cannot_convert_fp8_read_the_same_weights(kind, monkeypatch):
    from steelyard.backends.cuda import compiler

    monkeypatch.setattr(compiler, "_PDL_FROM", 1000)
    test_one_token_and_two_read_each_weight(kind, 512)


@pytest.mark.parametrize("kind", ["MXFP4-packed", "NVFP4-packed", "INT4-zeros", "INT8", "FP8-MX", "MLX3", "MLX8"])
def test_an_embedding_gives_its_values(kind):
    rig = Rig()
    table, values = random_matrix(rig, kind, 320)
    out = rig.record.embed(table)
    with rig.open("cuda", [out], Limits(75, 1, 75, 1)) as backend:
        np.testing.assert_allclose(run(backend, range(75), out), values, atol=1e-6 * abs(values).max())


@pytest.mark.parametrize("kind", ["MXFP4-packed", "NVFP4-modelopt", "MLX4"])
@pytest.mark.parametrize(("row_norm", "operand"), [(1e-4, BF16), (2e4, F16), (1e7, BF16)])
def test_weights_of_any_size(kind, row_norm, operand):
    rig = Rig()
    if kind.startswith("NVFP4"):  # its blocks' scales have a narrow range, so the whole matrix's sets its size
        matrix, values = random_matrix(rig, kind, 512)
        stored_part(rig, matrix, PartRole.GLOBAL_SCALE).view(np.float32)[:] *= row_norm
        values *= row_norm
    else:
        matrix, values = random_matrix(rig, kind, 512, row_norm)
    x, out = record_identity(rig, matrix)
    with rig.open("cuda", [out], Limits(2, 1, 2, 1)) as backend:
        assert backend.precision.operand(x).format == operand
        assert error(run(backend, [3, 500], out), values.T[[3, 500]]) < TOLERANCE


@pytest.mark.parametrize("kind", ["MXFP4-packed", "NVFP4-modelopt", "INT4-zeros", "MLX3", "GPTQ-8", "FP8-exponents"])
def test_each_expert_has_tables_of_its_own(kind):
    rig = Rig()
    out = record_experts(rig, kind, Axis("experts", 3), random_scores(rig, 3), 2, 320, 192, fused=len(kind) % 2 == 0)
    assert_twins(rig, "cuda", [out], [1, 7, 200])


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("GPTQ-reordered", "one order"),
        ("GPTQ-reordered", "uneven groups"),
        ("GPTQ-8-reordered", "one order"),
        ("GPTQ-8-reordered", "two orders"),
    ],
)
def test_activation_order_is_sorted_where_it_can_be_and_right_either_way(kind, case, monkeypatch):
    from steelyard.backends.cuda.common import act_order

    rig = Rig()
    width = 4608  # a thread of the permutation takes two turns
    linears = [rig.linear(72, width, kind), rig.linear(40, width, kind)]
    first, second = (group_index(rig, linear.matrix) for linear in linears)
    if case == "uneven groups":  # as in a rank's share of the columns
        first[:5] = 0
    if case != "two orders":
        second[:] = first
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, width))), rig.norm(width))
    outs = [*rig.record.project(x, *linears), *rig.record.project(x, rig.linear(8, width, "F16"))]

    sorted_matrices = []
    sort_columns = act_order.sort_columns
    monkeypatch.setattr(act_order, "sort_columns", lambda ctx, w: sorted_matrices.append(w) or sort_columns(ctx, w))
    assert_twins(rig, "cuda", outs, [1, 5, 100])
    assert len(sorted_matrices) == (2 if case == "one order" else 0)


@pytest.mark.parametrize(
    ("kind", "case"),
    [("GPTQ-reordered", "one order"), ("GPTQ-reordered", "two orders"), ("GPTQ-8-reordered", "one matrix")],
)
def test_each_expert_is_sorted_in_an_order_of_its_own(kind, case, monkeypatch):
    from steelyard.backends.cuda.common import act_order

    rig = Rig()
    fused = case == "one matrix"
    out = record_experts(rig, kind, Axis("experts", 3), random_scores(rig, 3), 2, 320, 192, fused=fused)
    *inner, down = (weight for weight in rig.formats if len(weight.axes) == 3)
    if case == "one order":
        group_index(rig, inner[1])[:] = group_index(rig, inner[0])

    sorted_matrices = []
    sort_columns = act_order.sort_columns
    monkeypatch.setattr(act_order, "sort_columns", lambda ctx, w: sorted_matrices.append(w) or sort_columns(ctx, w))
    assert_twins(rig, "cuda", [out], [1, 7, 200])
    assert sorted_matrices == ([down] if case == "two orders" else [*inner, down])


def test_a_gate_writes_in_the_order_of_the_matrix_that_reads_it():
    rig = Rig()
    gate, up = (rig.linear(320, 256, "GPTQ-reordered", "F32") for _ in range(2))
    group_index(rig, up.matrix)[:] = group_index(rig, gate.matrix)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, 256))), rig.norm(256))
    outs = rig.record.project(rig.record.gated_linear(x, gate, up), rig.linear(72, 320, "GPTQ-reordered"))
    assert_twins(rig, "cuda", outs, [1, 8, 9, 100])

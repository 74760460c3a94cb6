"""GPTQ in activation order: sorted into plain GPTQ where an op's matrices allow it, and right either way."""

import numpy as np
import pytest

from steelyard.backends.cpu.act_order import sort_columns
from steelyard.backends.matrices import Stack
from steelyard.bench.random_weights import random_reader
from steelyard.spec.formats import F16
from steelyard.spec.program import Program
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support.packed import group_index
from support.rig import Rig
from support.twins import assert_twins, random_scores, record_experts

KINDS = ["GPTQ-reordered", "GPTQ-8-reordered"]


def sorted_matrices(rig, outs):
    trace = rig.finish(*outs)
    stacks = {matrix: Stack.of(matrix, rig.formats[matrix]) for matrix in trace.matrices}
    return set(dict(sort_columns(trace, stacks, lambda matrix: rig.data[matrix].copy())))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["one order", "two orders", "uneven groups", "beside plain GPTQ"])
def test_projections_equal_the_twin(level, kind, case):
    rig = Rig()
    linears = [rig.linear(72, 640, kind), rig.linear(40, 640, "GPTQ" if case == "beside plain GPTQ" else kind)]
    first, second = (group_index(rig, linear.matrix) for linear in linears)
    if case == "uneven groups":  # as in a rank's share of the columns
        first[:5] = 0
    if case in ("one order", "uneven groups"):
        second[:] = first
    outs = rig.record.project(rig.input(rig.rng.normal(0, 1, (513, 640))), *linears)
    assert len(sorted_matrices(rig, outs)) == (2 if case == "one order" else 0)
    assert_twins(rig, "cpu", outs, [1, 5])


@pytest.mark.parametrize("kind", KINDS)
def test_each_expert_has_an_order_of_its_own(kind):
    rig = Rig()
    out = record_experts(rig, kind, Axis("experts", 3), random_scores(rig, 3), 2, 128, 192)
    gate, up, down = (weight for weight in rig.formats if len(weight.axes) == 3)
    group_index(rig, up)[:] = group_index(rig, gate)
    assert sorted_matrices(rig, [out]) == {gate, up, down}
    assert_twins(rig, "cpu", [out], [1, 7])


def test_a_matrix_that_is_loaded_in_several_pieces():
    rig = Rig()
    outs = rig.record.project(rig.input(rig.rng.normal(0, 1, (513, 1024))), rig.linear(1096, 1024, KINDS[0]))
    assert len(sorted_matrices(rig, outs)) == 1
    assert_twins(rig, "cpu", outs, [3])


def test_random_weights_are_sorted_as_a_real_checkpoint_is():
    rig = Rig()
    out = record_experts(rig, KINDS[0], Axis("experts", 3), random_scores(rig, 3), 2, 128, 192)
    program = Program(rig.finish(out), rig.formats, F16, Limits(1, 1, 1, 1))
    for matrix in program.trace.matrices:
        rig.data[matrix] = np.zeros(program.weight_bytes(matrix), np.uint8)
        random_reader(program)(matrix)(0, rig.data[matrix])
    assert len(sorted_matrices(rig, [out])) == 3

"""The ops that DeepSeek-V4 adds, against their reference twins, in shapes that fill no vector and no panel."""

import numpy as np
import pytest
from cpu.test_sparse_attention import LIMITS, ragged_steps

from steelyard.backends.step import Slots, Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, DTYPES, F16, FP8
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis, Linear, Weight
from support import twins
from support.entries import ROPE, TOKENS, record_compressed_attention, record_compressor, record_streams
from support.rig import Rig
from support.twins import assert_close, assert_twins, buffer, read_steps, step_of, twin_results

STATE_LIMITS = Limits(context=320, sequences=2, rows=200, outputs=1)


def forking_steps(rng):
    """A sequence is saved at two pages, which another then shares. That one is saved and resumed inside a run.

    The first then has draft tokens rolled back, twice.
    """
    first = range(10)
    second = [0, 1, *range(10, 18)]
    shapes = [
        [(0, 1, first, Slots(-1, 0))],
        [(1, 130, first, Slots(0, 0, 2, 63))],
        [(131, 1, first, Slots(0, 0)), (64, 7, second, Slots(2, 1, 3, 6))],
        [(132, 150, first, Slots(0, 0)), (70, 30, second, Slots(3, 1))],
        [(282, 4, first, Slots(0, 4, rollback=(0, 2, 3)))],
        [(285, 4, first, Slots(3, 4, rollback=(3, 2, 0)))],
        [(286, 7, first, Slots(3, 3))],
    ]
    steps = []
    for number, spans in enumerate(shapes):
        made = [
            Span(rng.integers(0, TOKENS, n).tolist(), start, table, slots=slots) for start, n, table, slots in spans
        ]
        steps.append(Step(number, made, []))
    return steps


@pytest.mark.parametrize(
    ("heads", "size", "ratio", "overlaps", "cache_format"),
    [(2, 512, 4, True, F16), (35, 75, 1, True, BF16), (3, 40, 128, False, CACHE_INT8), (1, 70, 3, True, FP8)],
)
def test_attention_to_a_past_that_is_compressed_across_steps(level, heads, size, ratio, overlaps, cache_format):
    rig = Rig()
    out = record_compressed_attention(rig, heads, size, record_compressor(rig, size, ratio, overlaps))
    assert_close(rig, [out], forking_steps(rig.rng), STATE_LIMITS, 0.005, cache_format)


def test_attention_to_a_window_alone_and_the_queries_of_an_indexer(level):
    rig = Rig()
    q = rig.noise(Axis("heads", 3, 21), TOKENS)
    rig.record.add(ops.RopeIndexQueries(ROPE, q))
    assert_close(rig, [record_compressed_attention(rig, 5, 24), q], ragged_steps(rig, 70), LIMITS, 0.001)


@pytest.mark.parametrize(("count", "iterations"), [(1, 1), (4, 20), (16, 2)])
def test_streams_are_read_and_written(level, count, iterations):
    rig = Rig()
    assert_close(rig, record_streams(rig, count, 27, iterations), [step_of(7)], twins.LIMITS, 1e-4)


@pytest.mark.parametrize(
    ("outputs", "inputs", "format"), [(40, 75, "F16"), (7, 34, "BF16"), (64, 256, "Q4_K"), (48, 128, "FP8")]
)
def test_groups_of_rows_that_straddle_panels(level, outputs, inputs, format):
    rig = Rig()
    groups = Axis("groups", 3, outputs)
    out = buffer(groups)
    rig.record.add(ops.ProjectGroups(rig.noise(3 * inputs), Linear(rig.matrix([groups, inputs], format)), out))
    assert_twins(rig, "cpu", [out], [1, 7, 70])


def test_a_gated_linear_keeps_its_limit(level):
    rig = Rig()
    out = rig.record.gated_linear(rig.noise(24), rig.linear(45, 24, "F32"), rig.linear(45, 24, "F32"), "silu", 0.5)
    assert_close(rig, [out], [step_of(7)], twins.LIMITS, 1e-4)


def record_routes_by_token(rig, table):
    weight = Weight("table", tuple(Axis("axis", size) for size in table.shape))
    rig.formats[weight] = DTYPES[f"I{8 * table.itemsize}"]
    rig.data[weight] = table.view(np.uint8).reshape(-1)
    router = ops.Router(rig.linear(10, 24, "F32"), 3, "sqrtsoftplus", scale=1.5, by_token=weight)
    routes = buffer(Axis("chosen", 3, 2))
    rig.record.add(ops.Route(rig.noise(24), router, buffer(10), routes))
    return routes


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_experts_by_token(dtype):
    rig = Rig()
    routes = record_routes_by_token(rig, rig.rng.integers(0, 10, (513, 3), dtype))
    ((wanted,),) = twin_results(rig, [routes], [step_of(70)])
    with rig.open("cpu", [routes], twins.LIMITS) as backend:
        ((found,),) = read_steps(backend, [routes], [step_of(70)])
    np.testing.assert_array_equal(found.view(np.int32)[:, 0::2], wanted.view(np.int32)[:, 0::2])
    np.testing.assert_allclose(found[:, 1::2], wanted[:, 1::2], rtol=1e-4)


def test_a_table_that_names_no_real_expert_gives_real_ones_weighted_by_nan():
    rig = Rig()
    routes = record_routes_by_token(rig, np.array([[4, 5, 6], [4, 10, 6], [-1, 5, 6], [4, 5, 1 << 32]]))
    with rig.open("cpu", [routes], twins.LIMITS) as backend:
        ((found,),) = read_steps(backend, [routes], [Step(0, [Span([0, 1, 2, 3], 0, [0])], [])])
    assert set(found.view(np.int32)[:, 0::2].flat) <= set(range(10))
    assert np.isnan(found[:, 1::2]).all(1).tolist() == [False, True, True, True]

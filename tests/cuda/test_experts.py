"""Every field of routers and experts on a GPU, against the reference twins."""

from itertools import chain

import numpy as np
import pytest

from steelyard.backends.layout import Holds
from steelyard.backends.reference.context import Context
from steelyard.backends.step import Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES
from steelyard.spec.program import ShardPosition
from steelyard.spec.weights import Across, Axis, Linear, Weight
from support.cuda_experts import record_moe
from support.packed import rounded_to_fp8
from support.rig import Rig
from support.twins import (
    LIMITS,
    TOLERANCE,
    assert_twins,
    buffer,
    error,
    random_scores,
    read_steps,
    record_route,
    step_of,
    twin_results,
)
from support.weights import stored

pytestmark = pytest.mark.cuda

ROW_COUNTS = [1, 5, 40, 513]


@pytest.fixture(params=["this card", "older cards"])
def either_path(request, monkeypatch):
    if request.param == "older cards":
        from steelyard.backends.cuda import compiler

        monkeypatch.setattr(compiler, "_PDL_FROM", 1000)


def exact_logits(rig, experts):
    """An operand and a linear whose products both back ends hold exactly, so that they face the same choice."""
    values = rig.rng.permuted(np.tile(np.arange(1, 513), (513, 1)), axis=1) / 128
    x = rig.record.activate(rig.input(values), "relu", Axis("x", 512))
    matrix = rig.weight([experts, 512], "F32", stored(np.eye(experts, 512), "F32"))
    return x, Linear(matrix, rig.weight([experts], "F32", stored(np.full(experts, -3.0), "F32")))


def record_routes(rig, x, router):
    routes = buffer(Axis("chosen", router.top_k, 2))
    rig.record.add(ops.Route(x, router, buffer(router.linear.outputs), routes))
    return routes


def assert_same_routes(rig, results):
    steps = [step_of(1), step_of(70)]
    expected = twin_results(rig, results, steps)
    with rig.open("cuda", results, LIMITS) as backend:
        actual = read_steps(backend, results, steps)
    for found, wanted in zip(chain(*actual), chain(*expected), strict=True):
        np.testing.assert_array_equal(found.view(np.int32)[:, 0::2], wanted.view(np.int32)[:, 0::2])
        np.testing.assert_allclose(found[:, 1::2], wanted[:, 1::2], rtol=1e-4)


@pytest.mark.parametrize("experts", [40, 160, 512])
def test_routers_choose_and_weigh_as_the_twin(experts):
    rig = Rig()
    x, linear = exact_logits(rig, experts)
    correction = rig.weight([experts], "F32", stored(rig.rng.normal(0, 0.05, experts), "F32"))
    routers = [
        ops.Router(linear, 4, "sigmoid"),
        ops.Router(linear, 3, "sigmoid", renormalize=False, scale=2.5, correction=correction, temperature=0.7),
        ops.Router(linear, 8, "sigmoid", correction=correction, groups=(8, 3)),
        ops.Router(linear, 6, renormalize=False, groups=(4, 2), group_top_k=1),
        ops.Router(linear, 5, correction=correction, temperature=2.0),
        ops.Router(linear, 6, "sqrtsoftplus", correction=correction, scale=1.5),
        ops.Router(linear, 2, temperature=3.0, scale=0.5, gains=rig.vector(experts, "F16", mean=1.0)),
    ]
    assert_same_routes(rig, [record_routes(rig, x, router) for router in routers])


def record_routes_by_token(rig, table):
    weight = Weight("table", tuple(Axis("axis", size) for size in table.shape))
    rig.formats[weight] = DTYPES[f"I{8 * table.itemsize}"]
    rig.data[weight] = table.view(np.uint8).reshape(-1)
    x, linear = exact_logits(rig, 10)
    return record_routes(rig, x, ops.Router(linear, 3, "sqrtsoftplus", scale=1.5, by_token=weight))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_experts_by_token(dtype):
    rig = Rig()
    assert_same_routes(rig, [record_routes_by_token(rig, rig.rng.integers(0, 10, (513, 3), dtype))])


def test_a_table_that_names_no_real_expert_gives_real_ones_weighted_by_nan():
    rig = Rig()
    routes = record_routes_by_token(rig, np.array([[4, 5, 6], [4, 10, 6], [-1, 5, 6], [4, 5, 1 << 32]]))
    with rig.open("cuda", [routes], LIMITS) as backend:
        ((found,),) = read_steps(backend, [routes], [Step(0, [Span([0, 1, 2, 3], 0, [0])], [])])
    assert set(found.view(np.int32)[:, 0::2].flat) <= set(range(10))
    assert np.isnan(found[:, 1::2]).all(1).tolist() == [False, True, True, True]


GPT_OSS = {"activation": "offset_swiglu", "limit": 1.5, "bias": "BF16"}
KINDS_OF_EXPERTS = {
    "gpt-oss, interleaved": ("MXFP4-packed", GPT_OSS | {"fused": True, "interleaved": True}),
    "gpt-oss, apart": ("Q4_0", GPT_OSS),
    "gpt-oss, transposed": ("BF16", GPT_OSS | {"fused": True, "interleaved": True, "transposed": True}),
    "limited, fused": ("F32", {"limit": 1.0, "fused": True, "bias": "F32", "transposed": True}),
    "ungated": ("Q5_0", {"activation": "relu2", "gated": False, "bias": "F16"}),
    "weighing its input": ("F16", {"weighs_input": True, "fused": True, "transposed": True, "bias": "F32"}),
    "transposed blocks of FP8": ("FP8-small-blocks", {"fused": True, "transposed": True}),
}


@pytest.mark.parametrize("kind", KINDS_OF_EXPERTS)
def test_experts_equal_the_twin(kind, either_path, monkeypatch):
    from steelyard.backends.cuda import transpose

    monkeypatch.setattr(transpose, "PIECE_BYTES", 40_000)  # so that a matrix arrives in several pieces
    format, fields = KINDS_OF_EXPERTS[kind]
    rig = Rig()
    routes = record_route(rig, random_scores(rig, 5), 2)
    # Both widths end inside a stride, a stage and a piece.
    assert_twins(rig, "cuda", [record_moe(rig, routes, Axis("experts", 5), format, 352, 160, **fields)], ROW_COUNTS)


@pytest.mark.parametrize("format", ["FP8", "FP8-per-tensor"])
def test_fp8_experts_multiply_fp8_activations_on_hopper(format, monkeypatch):
    """Rounding to FP8 magnifies small differences. So the twin checks each of the GPU's operands, and rounds those."""
    rig = Rig(fp8_activations=True)
    routes = record_route(rig, random_scores(rig, 6), 3)
    out = record_moe(rig, routes, Axis("experts", 6), format, 384, 256, fused=format == "FP8")
    moe = rig.finish(out).ops[-1]
    results = [out, moe.x, moe.activated]
    steps = [step_of(rows) for rows in (20, 90, 513)]
    with rig.open("cuda", results, LIMITS) as backend:
        if not backend._session.hopper:
            pytest.skip("only Hopper's kernels take FP8 activations")
        actual = read_steps(backend, results, steps)
    exact = Context.linear
    operands = {}

    def from_the_gpus_operand(ctx, linear, x, expert=...):
        if expert is ...:
            return exact(ctx, linear, x)
        rows = operands[x.shape[1]]
        nearest = rows[np.argmax(x @ rows.T / np.linalg.norm(rows, axis=1), axis=1)]
        assert error(nearest, x) < 5e-3
        return exact(ctx, linear, rounded_to_fp8(nearest), expert)

    monkeypatch.setattr(Context, "linear", from_the_gpus_operand)
    for step, (found, x, activated) in zip(steps, actual, strict=True):
        operands |= {384: x, 256: activated.reshape(-1, 256)}
        ((wanted,),) = twin_results(rig, [out], [step])
        assert error(found, wanted) < 5e-3


@pytest.mark.parametrize("rank", [None, 1])
def test_hundreds_of_experts_with_poisoned_scratch(rank, either_path):
    rig = Rig()
    routes = record_route(rig, random_scores(rig, 512), 20)  # so many pairs that a kernel of its own counts them
    experts = Axis("experts", 512) if rank is None else Axis("experts", 128, across=Across.EXPERTS, ranks=4)
    shard = ShardPosition(0, {Across.EXPERTS: rank}) if rank else None
    out = record_moe(rig, routes, experts, "Q8_0", 64, 32, bias="F32")
    steps = [step_of(rows) for rows in ROW_COUNTS]
    expected = twin_results(rig, [out], steps, shard=shard)
    with rig.open("cuda", [out], LIMITS, shard=shard) as backend:
        for step, (wanted,) in zip(steps, expected, strict=True):
            backend.fill(*backend.layout.spans(Holds.SCRATCH), 0x7F7F7F7F)
            backend.run(step)
            assert error(backend.read(out, step.rows), wanted) < TOLERANCE


def test_a_step_gives_the_same_bits_each_time():
    rig = Rig()
    routes = record_route(rig, random_scores(rig, 16), 10)
    out = record_moe(rig, routes, Axis("experts", 16), "Q8_0", 64, 32)
    with rig.open("cuda", [out], LIMITS) as backend:
        (first,), *others = read_steps(backend, [out], [step_of(513)] * 4)
    assert all(np.array_equal(first, other) for (other,) in others)

"""Routing and experts against their reference twins."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from steelyard.backends.vulkan.ops import route
from steelyard.spec.ops import Buffer, FusedMoe, Route, Router, Rows
from steelyard.spec.weights import Axis, Linear
from support.rig import Rig
from support.twins import random_scores, read_steps, record_experts, record_route, step_of, twin_results
from support.vulkan_products import assert_products, limits_for, only_buckets_of
from support.weights import stored

pytestmark = pytest.mark.vulkan

NIGHTLY = [pytest.mark.slow, pytest.mark.nightly]


@pytest.mark.parametrize(
    ("experts", "top_k", "fields"),
    [
        pytest.param(128, 8, {}, marks=NIGHTLY),
        pytest.param(504, 10, {"renormalize": False, "temperature": 2.0, "gains": True}, marks=NIGHTLY),
        pytest.param(8, 8, {"scoring": "sqrtsoftplus", "correction": True}, marks=NIGHTLY),
        pytest.param(32, 3, {"groups": (4, 2), "group_top_k": 1, "renormalize": False}, marks=NIGHTLY),
        (64, 6, {"scoring": "sigmoid", "correction": True, "groups": (8, 3), "scale": 2.5}),
    ],
)
def test_routes_equal_the_twins_and_ties_go_to_the_lower_expert(experts, top_k, fields):
    rig = Rig()
    vectors = {name: rig.vector(experts) for name in ("correction", "gains") if name in fields}
    identity = Linear(rig.weight([experts, experts], "F32", stored(np.eye(experts), "F32")))
    routes = Buffer("routes", Axis("chosen", top_k, 2), Rows.STEP)
    scores = Buffer("scores", identity.outputs, Rows.STEP)
    x = rig.input(random_scores(rig, experts) - 1)
    rig.record.add(Route(x, Router(identity, top_k, **fields | vectors), scores, routes))
    steps = [step_of(16)]
    ((wanted,),) = twin_results(rig, [routes], steps)
    with only_buckets_of([16]), rig.open("vulkan", [routes], limits_for([16])) as backend:
        ((found,),) = read_steps(backend, [routes], steps)
    # A row alternates an expert's index, as an integer, and its weight.
    np.testing.assert_array_equal(found.view(np.int32)[:, 0::2], wanted.view(np.int32)[:, 0::2])
    np.testing.assert_allclose(found[:, 1::2], wanted[:, 1::2], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("plain", ["", "1"])
@pytest.mark.parametrize(("format", "fused"), [("Q4_K", False), ("Q6_K", True), ("R4", False), ("F16", True)])
def test_experts_equal_the_twin(format, fused, plain, monkeypatch):
    monkeypatch.setenv("STEELYARD_VULKAN_PLAIN", plain)
    rig = Rig()
    out = record_experts(rig, format, Axis("experts", 5), random_scores(rig, 5), 2, fused=fused)
    assert_products(rig, [out], [1, 4, 100])


@pytest.mark.slow
@pytest.mark.nightly
def test_every_row_takes_the_same_experts():
    rig = Rig()
    out = record_experts(rig, "F16", Axis("experts", 40), np.zeros((513, 40)), 6, 72, 24, True, "gelu_pytorch_tanh")
    assert_products(rig, [out], [8, 65])


@pytest.mark.parametrize("renormalize", [True, pytest.param(False, marks=NIGHTLY)])
def test_one_rows_experts_are_chosen_by_their_first_product(renormalize):
    rig = Rig()
    residual = rig.input(rig.rng.normal(0, 1, (513, 64)))
    x = rig.record.normalize(residual, rig.norm(64))
    router = Router(Linear(rig.matrix([24, 64], "F32", row_norm=3)), 3, renormalize=renormalize, scale=4)
    routes = Buffer("routes", Axis("chosen", 3, 2), Rows.STEP)
    rig.record.add(Route(x, router, Buffer("scores", router.linear.outputs, Rows.STEP), routes))
    gate, up, down = (Linear(rig.matrix([24, 64, 64], "Q8_0")) for _ in range(3))
    activated = Buffer("activated", Axis("routed", 3, 64), Rows.STEP, operand=True)
    rig.record.add(FusedMoe(x, routes, (gate, up), down, "silu", 3, activated, residual))
    with patch.object(route, "top_k", side_effect=AssertionError):
        assert_products(rig, [residual], [1])


def stack(rig, shape, format, transposed):
    matrix = rig.matrix(shape, format)
    if transposed:
        turned = replace(matrix, transposed=True)
        rig.formats[turned] = rig.formats.pop(matrix)
        rig.data[turned] = rig.data[matrix]
        matrix = turned
    return Linear(matrix, rig.weight(shape[:2], "F32", stored(rig.rng.normal(0, 0.4, shape[:2]), "F32")))


_GPT_OSS = {"activation": "offset_swiglu", "limit": 1.5, "interleaved": True}


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("MXFP4-packed", _GPT_OSS),
        pytest.param("BF16", _GPT_OSS, marks=NIGHTLY),
        pytest.param("F32", {"activation": "silu", "weighs_input": True}, marks=NIGHTLY),
        pytest.param("Q8_0", {"activation": "relu2", "gated": False}, marks=NIGHTLY),
    ],
)
@pytest.mark.parametrize("rows", [pytest.param(1, marks=NIGHTLY), 16])
def test_experts_with_biases(format, fields, rows):
    """Floats are stored by columns here."""
    rig = Rig()
    routes = record_route(rig, random_scores(rig, 4), 3)
    x = rig.input(rig.rng.normal(0, 1, (513, 64)))
    inner = stack(rig, [4, 192 if fields.get("gated", True) else 96, 64], format, transposed="F" in format[:2])
    down = stack(rig, [4, 64, 96], format, transposed="F" in format[:2])
    activated = Buffer("activated", Axis("routed", 3, 96), Rows.STEP, operand=True)
    out = rig.input(rig.rng.normal(0, 0.5, (513, 64)))
    rig.record.add(FusedMoe(x, routes, (inner,), down, top_k=3, activated=activated, out=out, **fields))
    assert_products(rig, [out], [rows])

"""The ops and fields that `cpu` has and `cuda` lacks, against their reference twins."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard.backends.cpu import loader
from steelyard.backends.step import Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis, Linear
from support.rig import Rig
from support.twins import (
    LIMITS,
    assert_close,
    assert_twins,
    buffer,
    random_scores,
    read_steps,
    record_route,
    step_of,
    twin_results,
)
from support.weights import stored

ROW_COUNTS = [1, 7, 70]
SEGMENT_LIMITS = Limits(context=288, sequences=1, rows=258, outputs=1)


def steps_past_a_segment(rig):
    """A prompt, then steps of so few rows that threads share out the segments."""
    shapes = ((0, 258), (258, 1), (259, 3))
    spans = [Span(rig.rng.integers(0, 40, rows).tolist(), start, range(8, -1, -1)) for start, rows in shapes]
    return [Step(number, [span], []) for number, span in enumerate(spans)]


def test_routers_choose_and_weigh_as_the_twin(level):
    rig = Rig()
    experts = 40
    x = rig.noise(24)
    linear = rig.linear(experts, 24, "F32", "F32")
    correction = rig.weight([experts], "BF16", stored(rig.rng.normal(0, 0.05, experts), "BF16"))
    routers = [
        ops.Router(linear, 4, "sigmoid"),
        ops.Router(linear, 3, "sigmoid", renormalize=False, scale=2.5, correction=correction, temperature=0.7),
        ops.Router(linear, 6, "sigmoid", correction=correction, groups=(8, 3)),
        ops.Router(linear, 5, renormalize=False, groups=(4, 2), group_top_k=1),
        ops.Router(linear, 5, correction=correction, temperature=2.0),
        ops.Router(linear, 2, temperature=3.0, scale=0.5, gains=rig.vector(experts, "F16", mean=1.0)),
    ]
    results = [buffer(Axis("chosen", router.top_k, 2)) for router in routers]
    for router, routes in zip(routers, results, strict=True):
        rig.record.add(ops.Route(x, router, buffer(experts), routes))
    (expected,) = twin_results(rig, results, [step_of(70)])
    with rig.open("cpu", results, LIMITS) as backend:
        (actual,) = read_steps(backend, results, [step_of(70)])
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found.view(np.int32)[:, 0::2], wanted.view(np.int32)[:, 0::2])
        np.testing.assert_allclose(found[:, 1::2], wanted[:, 1::2], rtol=1e-4)


def test_experts_with_biases_a_limit_no_gate_or_transposed_matrices(level, monkeypatch):
    monkeypatch.setattr(loader, "PIECE_BYTES", 1024)  # so that a matrix arrives in several pieces
    rig = Rig()
    experts = Axis("experts", 5)
    width = 75  # with columns left over in every float format
    channels = 42
    routes = record_route(rig, random_scores(rig, 5), 2)
    x = rig.noise(width, spread=2)

    def linear(outputs, inputs, format, transposed):
        matrix = rig.matrix([experts, outputs, inputs], format)
        flipped = replace(matrix, transposed=transposed)
        rig.formats[flipped] = rig.formats[matrix]
        rig.data[flipped] = rig.data[matrix]
        return Linear(
            flipped, rig.weight([experts, outputs], "BF16", stored(rig.rng.normal(0, 1, (5, outputs)), "BF16"))
        )

    results = []
    for format, transposed, outputs, activation, fields in [
        ("BF16", True, [2 * channels], "offset_swiglu", {"limit": 1.5, "interleaved": True}),
        ("F16", True, [channels, channels], "offset_swiglu", {}),
        ("F32", True, [2 * channels], "silu", {"limit": 1.0}),
        ("F16", False, [channels], "relu2", {"gated": False}),
        ("F16", False, [channels, channels], "silu", {"weighs_input": True}),
    ]:
        inner = tuple(linear(size, width, format, transposed) for size in outputs)
        down = linear(width, channels, format, transposed)
        out = rig.record.zeros("out", x)
        rig.record.add(
            ops.FusedMoe(x, routes, inner, down, activation, 2, buffer(Axis("routed", 2, channels)), out, **fields)
        )
        results.append(out)
    assert_twins(rig, "cpu", results, ROW_COUNTS)


def test_products_and_norms_of_groups(level):
    rig = Rig()
    add = rig.record.add
    scaled, in_place, shared, grouped = (rig.noise(111) for _ in range(4))
    add(ops.Elementwise(scale=0.7, factor=rig.vector(1, "BF16", mean=2.0), x=scaled, out=scaled))
    piece = buffer(37)
    add(ops.Elementwise(activation="gelu_new", x=rig.noise(37), other=rig.noise(111), piece=2, out=piece))
    add(ops.NormalizeAdd(rig.noise(111), rig.norm(37), grouped, groups=3))
    add(ops.NormalizeInPlace(rig.norm(111, "BF16"), None, in_place))
    squares, gated_squares = buffer(1), buffer(1)
    add(ops.SumSquares(piece, squares))
    add(ops.NormalizeInPlace(rig.norm(111), squares, shared))
    gate = rig.noise(111)
    by_group, by_sum = buffer(111), buffer(111)
    add(ops.GateThenNormalize(scaled, gate, rig.norm(111, "F16"), 3, None, by_group))
    add(ops.SumGatedSquares(grouped, gate, 1, gated_squares))
    add(ops.GateThenNormalize(scaled, gate, rig.norm(111), 1, gated_squares, by_sum, ranks=2))
    pieces = rig.record.split(rig.noise(30), *(Axis("piece", size) for size in (4, 5, 6, 7, 8)))
    unchanged = buffer(37)
    add(ops.Elementwise(activation="identity", x=rig.noise(37), out=unchanged))
    results = [unchanged, scaled, piece, grouped, in_place, shared, by_group, by_sum, *pieces]
    assert_close(rig, results, [step_of(rows) for rows in ROW_COUNTS], LIMITS, 1e-4)


@pytest.mark.parametrize(("cache_format", "tolerance"), [(F16, 0.005), (CACHE_INT8, 0.02)])
def test_wide_heads_normed_values_and_a_cache_without_rope_that_two_layers_read(level, cache_format, tolerance):
    rig = Rig()
    record = rig.record
    size = 512
    q, later_q = (rig.noise(Axis("heads", 2, size), tokens=40) for _ in range(2))
    k, v = (rig.noise(Axis("kv", 1, size), tokens=40, spread=2) for _ in range(2))
    rope = Rope(plain_frequencies(size, 1e4))
    turned, plain = PagedCache("turned", k.axis), PagedCache("plain", k.axis)
    record.rope_and_cache((q, k, k), rope, turned, rig.norm(size), rig.norm(size), v_norm_eps=0.5)
    record.rope_and_cache((q, k, v), None, plain)
    record.add(ops.RopeQueries(rig.norm(size, "BF16"), rope, later_q))
    results = [record.paged_attention(*pair, size**-0.5) for pair in ((q, turned), (later_q, plain))]
    assert_close(rig, results, steps_past_a_segment(rig), SEGMENT_LIMITS, tolerance, cache_format)


@pytest.mark.parametrize("chunk", [20, 260])  # the second ends inside a segment of the softmax
def test_attention_in_chunks_with_norms_after_rope_and_scaled_queries(level, chunk):
    rig = Rig()
    q = rig.noise(Axis("heads", 4, 32), tokens=40)
    k, v = (rig.noise(Axis("kv", 2, 32), tokens=40, spread=2) for _ in range(2))
    cache = PagedCache("chunks", k.axis, window=chunk, may_roll=False)
    rig.record.rope_and_cache((q, k, v), Rope(plain_frequencies(32, 1e4), 1.5), cache, late_norm_eps=0.5)
    rig.record.add(ops.ScaleQueries(ops.QueryScale(0.3, 3, offset=1), q))
    attended = rig.record.paged_attention(q, cache, 32**-0.5, chunked=True)
    assert_close(rig, [attended], steps_past_a_segment(rig), SEGMENT_LIMITS, 0.005)


@pytest.mark.parametrize(
    ("format", "fused", "latent", "key", "value", "cache_format"),
    [
        ("BF16", True, 512, 40, 24, F16),
        ("F32", True, 45, 7, 33, BF16),
        ("Q4_K", True, 256, 32, 32, CACHE_INT8),
        ("FP8-small-blocks", True, 96, 12, 20, F16),
        ("IQ3_S", True, 256, 8, 8, F16),
        ("Q8_0", False, 96, 64, 20, F16),
        ("F16", False, 40, 12, 8, CACHE_INT8),
        ("MLX5", True, 96, 12, 20, FP8),
    ],
)
def test_latent_attention(level, format, fused, latent, key, value, cache_format):
    rig = Rig()
    turned = 64 if latent == 512 else 10
    heads = Axis("heads", 3, key + turned)
    cache = PagedCache("cache", Axis("entry", 1, latent + turned), planes=1)
    q = rig.noise(heads, tokens=40, spread=2)
    rope = Rope(plain_frequencies(turned, 1e4), 1.1, interleaved=fused)
    rig.record.add(ops.RopeAndCacheLatent(rig.noise(cache.heads, tokens=40), rig.norm(latent), rope, cache, q))
    shapes = [[3 * (key + value), latent]] if fused else [[3, latent, key], [3, value, latent]]
    kv_b = tuple(Linear(rig.matrix(shape, format)) for shape in shapes)
    out = buffer(heads.widened(value))
    rig.record.add(
        ops.PagedLatentAttention(q, cache, kv_b, heads.width**-0.5, None, buffer(heads.widened(latent)), out)
    )
    tolerance = 0.04 if cache_format == BF16 else 0.02
    assert_close(rig, [out], steps_past_a_segment(rig), SEGMENT_LIMITS, tolerance, cache_format)

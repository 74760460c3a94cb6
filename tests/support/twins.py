"""Small recorded programs, and how a fast back end is held against its reference twin."""

import hashlib
import pickle

import numpy as np

from steelyard.backends.layout import Holds
from steelyard.backends.step import Output, SamplingParams, Span, Step
from steelyard.spec.formats import F16
from steelyard.spec.ops import Buffer, FusedMoe, Route, Router, Rows
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis, Linear, LowRank
from support.weights import stored

ROW_COUNTS = [*range(1, 18), 63, 64, 65, 513]
LIMITS = Limits(context=513, sequences=1, rows=513, outputs=16)
TOLERANCE = 0.02  # of a row's norm; 8-bit activations cost about 0.01, a wrong code or scale far more

_last_twin = {}


def step_of(rows, outputs=()):
    tokens = [(7 * row + rows) % 513 for row in range(rows)]
    return Step(rows, [Span(tokens, 0, range(17))], [Output(row, 1, SamplingParams()) for row in outputs])


def error(actual, expected):
    """The largest relative error of a row. A row of zeros must be one in both."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-30)).max()


def read_steps(backend, results, steps):
    """Runs the steps in turn. For each, gives the live rows of each result."""
    values = []
    for step in steps:
        backend.run(step)
        rows = {Rows.STEP: step.rows, Rows.OUTPUT: len(step.outputs)}
        values.append([backend.read(result, rows[result.rows]) for result in results])
    return values


def twin_results(rig, results, steps, limits=LIMITS, cache_format=F16, shard=None):
    """What `read_steps` gives on the reference back end.

    A test runs on one instruction set after another, so the last answer is kept under a hash of all that decides it.
    """
    inputs = (rig.finish(*results), rig.formats, rig.data, steps, limits, cache_format, shard)
    key = hashlib.sha1(pickle.dumps(inputs)).digest()
    if key not in _last_twin:
        _last_twin.clear()
        with rig.open("reference", results, limits, cache_format, shard=shard) as twin:
            _last_twin[key] = read_steps(twin, results, steps)
    return _last_twin[key]


def assert_twins(rig, device, results, row_counts=ROW_COUNTS, shard=None):
    steps = [step_of(rows, outputs=range(rows - 1, -1, -3)[:16]) for rows in row_counts]
    expected = twin_results(rig, results, steps, shard=shard)
    with rig.open(device, results, LIMITS, shard=shard) as backend:
        actual = read_steps(backend, results, steps)
    for number, step in enumerate(steps):
        for index, result in enumerate(results):
            found = error(actual[number][index], expected[number][index])
            assert found < TOLERANCE, f"result {index} ({result.name}) at {step.rows} rows"


def assert_close(rig, results, steps, limits, tolerance, cache_format=F16, device="cpu"):
    """With whatever the back end has not written poisoned."""
    expected = twin_results(rig, results, steps, limits, cache_format)
    with rig.open(device, results, limits, cache_format) as backend:
        for holds in (Holds.STATE, Holds.CACHE, Holds.SCRATCH):
            for span in backend.layout.spans(holds):
                backend.fill(span, 0xFFFFFFFF)  # NaN in every float format
        actual = read_steps(backend, results, steps)
    for number in range(len(steps)):
        for index, (found, wanted) in enumerate(zip(actual[number], expected[number], strict=True)):
            assert error(found, wanted) < tolerance, f"result {index} of step {number}"


def buffer(axis):
    return Buffer("out", Axis("out", axis) if isinstance(axis, int) else axis, Rows.STEP)


def record_attention(rig, q, k, v, size, rope, norms=(None, None), window=None, cap=None, sinks=None, **mask):
    heads = Axis("heads", q.shape[1] // size, size)
    kv_heads = Axis("kv", k.shape[1] // size, size)
    values = kv_heads.widened(v.shape[1] // kv_heads.parts)
    cache = PagedCache("cache", kv_heads, window, narrow_values=values.width if values.width < size else None)
    qkv = rig.input(q, heads), rig.input(k, kv_heads), rig.input(v, values)
    queries = rig.record.rope_and_cache(qkv, rope, cache, *norms)
    return cache, rig.record.paged_attention(queries, cache, size**-0.5, cap, sinks, **mask)


def record_route(rig, scores, top_k, renormalize=True):
    """Token t has scores[t], which 16 bits hold exactly, so that every back end makes the same choice."""
    experts = scores.shape[1]
    width = -(-experts // 8) * 8
    padded = rig.input(np.pad(scores, ((0, 0), (0, width - experts))))
    x = rig.record.activate(padded, "relu", Axis("x", width))
    linear = Linear(rig.weight([experts, width], "F32", stored(np.eye(experts, width), "F32")))
    routes = Buffer("routes", Axis("chosen", top_k, 2), Rows.STEP)
    router = Router(linear, top_k, renormalize=renormalize)
    rig.record.add(Route(x, router, Buffer("scores", router.linear.outputs, Rows.STEP), routes))
    return routes


def record_experts(rig, format, experts, scores, top_k, width=256, channels=256, fused=False, activation="silu"):
    routes = record_route(rig, scores, top_k)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, width))), rig.norm(width))
    inner = Axis("channels", channels)
    outputs = [Axis.fused("both", inner, inner)] if fused else [inner, inner]
    matrices = tuple(Linear(rig.matrix([experts, axis, width], format)) for axis in outputs)
    down = Linear(rig.matrix([experts, width, channels], format))
    activated = Buffer("activated", Axis("routed", min(top_k, experts.size), channels), Rows.STEP, operand=True)
    out = rig.input(rig.rng.normal(0, 0.5, (513, width)))
    rig.record.add(FusedMoe(x, routes, matrices, down, activation, top_k, activated, out))
    return out


def with_updates(rig, linear, adapters):
    """`adapters` maps each one's number to its rank and format."""
    updates = []
    for number, (rank, format) in adapters.items():
        inner = Axis("rank", rank)
        factors = (rig.matrix(axes, format) for axes in ([inner, linear.inputs], [linear.outputs, inner]))
        updates.append(LowRank(number, *factors, scale=number / 2))
    return Linear(linear.matrix, linear.bias, tuple(updates))


def random_scores(rig, experts):
    return rig.rng.integers(0, 48, (513, experts)) / 16

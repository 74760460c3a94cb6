"""RoPE, the paged cache and attention against their reference twins, and against known answers."""

from itertools import pairwise

import numpy as np
import pytest

from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, CACHE_INT8, F16
from steelyard.spec.rope import LongRope, Rope, plain_frequencies
from steelyard.spec.state import Limits, pages_for
from support.paged import ragged_steps
from support.rig import Rig
from support.twins import ROW_COUNTS, error, read_steps, record_attention, twin_results
from support.weights import stored

# For each step, the rows of each of three sequences.
RAGGED_ROWS = [(rows, 0, 0) for rows in ROW_COUNTS] + [(1, 1, 1), (1, 130, 40), (5, 1, 20), (1, 1, 1)]


def poison(backend, cache):
    backend.fill(backend.layout.regions[cache], 0xFFFFFFFF)  # NaN in every float format


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "extras", "cache_format", "window"),
    [
        (9, 3, 64, False, F16, None),
        (8, 2, 128, True, F16, None),
        (4, 4, 16, True, BF16, None),
        (7, 1, 80, False, BF16, None),
        (18, 1, 24, False, F16, None),
        (2, 1, 256, True, F16, None),
        (4, 2, 32, False, F16, 1),
        (4, 1, 64, True, F16, 7),
        (3, 3, 128, False, F16, 100),
        (2, 1, 256, True, F16, 300),
        (4, 2, 32, False, F16, 850),  # too wide to be worth pages of its own
        (9, 3, 64, False, CACHE_INT8, None),
        (8, 2, 128, True, CACHE_INT8, None),
        (7, 1, 80, False, CACHE_INT8, None),
        (18, 1, 24, True, CACHE_INT8, 7),
        (2, 1, 256, False, CACHE_INT8, 300),
    ],
)
def test_ragged_steps_over_scattered_pages_equal_the_twin(kernels, heads, kv_heads, size, extras, cache_format, window):
    rig = Rig()
    q, k, v = (rig.rng.normal(0, 1.3, (300, count * size)) for count in (heads, kv_heads, kv_heads))
    rotary_dim = size // 4 if window else size
    frequencies = plain_frequencies(rotary_dim, 1e4)
    rope = Rope(frequencies)
    norms = (None, None)
    if extras:
        divisors = rig.weight([rotary_dim // 2], "F32", stored(rig.rng.uniform(1, 8, rotary_dim // 2), "F32"))
        rope = Rope(frequencies, 1.1, True, divisors)
        norms = (rig.norm(size, "BF16"), rig.norm(size))
    soft_cap = 2.0 if window and extras else None
    cache, out = record_attention(rig, q, k, v, size, rope, norms, window, soft_cap)

    limits = Limits(context=1100, sequences=3, rows=513, outputs=16)
    steps = list(ragged_steps(rig.rng, limits, window, RAGGED_ROWS))
    expected = twin_results(rig, [out], steps, limits, cache_format)
    with rig.open(kernels, [out], limits, cache_format) as backend:
        poison(backend, cache)
        actual = read_steps(backend, [out], steps)
    tolerance = {F16: 0.005, CACHE_INT8: 0.02, BF16: 0.04}[cache_format]
    for counts, (found,), (wanted,) in zip(RAGGED_ROWS, actual, expected, strict=True):
        assert error(found.reshape(-1, size), wanted.reshape(-1, size)) < tolerance, counts


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "cache_format", "window"),
    [(4, 2, 192, 128, F16, 129), (3, 3, 72, 40, CACHE_INT8, None)],
)
def test_values_narrower_than_keys(kernels, heads, kv_heads, size, value_size, cache_format, window):
    rig = Rig()
    widths = heads * size, kv_heads * size, kv_heads * value_size
    q, k, v = (rig.rng.normal(0, 1.3, (300, width)) for width in widths)
    rope = Rope(plain_frequencies(64, 1e4))
    cache, out = record_attention(rig, q, k, v, size, rope, window=window, sinks=rig.vector(heads))

    limits = Limits(context=1100, sequences=3, rows=513, outputs=16)
    steps = list(ragged_steps(rig.rng, limits, window, RAGGED_ROWS))
    expected = twin_results(rig, [out], steps, limits, cache_format)
    with rig.open(kernels, [out], limits, cache_format) as backend:
        poison(backend, cache)
        actual = read_steps(backend, [out], steps)
    tolerance = 0.005 if cache_format is F16 else 0.02
    for counts, (found,), (wanted,) in zip(RAGGED_ROWS, actual, expected, strict=True):
        assert error(found.reshape(-1, value_size), wanted.reshape(-1, value_size)) < tolerance, counts


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "format", "window", "soft_cap"),
    [(16, 2, 64, "BF16", 128, None), (18, 1, 24, "F32", None, None), (2, 2, 256, "F16", None, 2.0)],
)
def test_sinks_equal_the_twin(kernels, heads, kv_heads, size, format, window, soft_cap):
    """The first shape is gpt-oss's. The sinks take from almost none to almost all of a head's weight."""
    rig = Rig()
    q, k, v = (rig.rng.normal(0, 1.3, (300, count * size)) for count in (heads, kv_heads, kv_heads))
    sinks = rig.weight([heads], format, stored(rig.rng.permutation(np.linspace(-3, 8, heads)), format))
    rope = Rope(plain_frequencies(size, 1e4))
    _, out = record_attention(rig, q, k, v, size, rope, window=window, cap=soft_cap, sinks=sinks)

    limits = Limits(context=1100, sequences=3, rows=513, outputs=16)
    steps = list(ragged_steps(rig.rng, limits, window, RAGGED_ROWS))
    expected = twin_results(rig, [out], steps, limits)
    with rig.open(kernels, [out], limits) as backend:
        actual = read_steps(backend, [out], steps)
    for counts, (found,), (wanted,) in zip(RAGGED_ROWS, actual, expected, strict=True):
        assert error(found.reshape(-1, size), wanted.reshape(-1, size)) < 0.005, counts


@pytest.mark.parametrize("rows", [1, 100])
def test_a_sink_far_from_every_score_takes_all_or_nothing(kernels, rows):
    rig = Rig()
    sinks = rig.weight([2], "F32", stored(np.array([1000.0, -1000.0]), "F32"))
    ones = np.ones((1, 64))
    _, out = record_attention(rig, np.zeros((1, 128)), ones, ones, 64, Rope([0.0] * 32), sinks=sinks)
    with rig.open(kernels, [out], Limits(128, 1, 128, 1)) as backend:
        backend.run(Step(0, [Span([0] * rows, 0, range(4))], []))
        np.testing.assert_allclose(backend.read(out, rows)[-1], np.repeat([0, 1], 64), atol=1e-3)


@pytest.mark.parametrize(
    ("qk", "values", "expected"), [(0, [100, 100], 100), (0, [60000, 60000], 60000), (32, [1, 3], 2)]
)
@pytest.mark.parametrize("last_rows", [1, 512])
@pytest.mark.parametrize("cache_format", [F16, CACHE_INT8], ids=["f16", "int8"])
def test_accumulators_do_not_overflow(kernels, qk, values, expected, last_rows, cache_format):
    rig = Rig()
    q = np.full((2, 128), qk)
    v = np.repeat(np.array(values)[:, None], 128, 1)
    _, out = record_attention(rig, q, q, v, 128, Rope([0.0] * 64))
    tokens = [0, 1] * 512
    cuts = [0, 511, 1024 - last_rows, 1024]
    with rig.open(kernels, [out], Limits(1024, 1, 512, 16), cache_format) as backend:
        for start, end in pairwise(cuts):
            backend.run(Step(start, [Span(tokens[start:end], start, range(pages_for(end)))], []))
        np.testing.assert_allclose(backend.read(out, last_rows)[-1], expected, rtol=1e-3)


@pytest.mark.parametrize("rows", [8, 40])
def test_spans_of_one_step_each_take_their_own_long_rope_factors(kernels, rows):
    def attended(rope_of, long_ropes):
        rig = Rig()
        q, k, v = rig.rng.normal(0, 1.3, (3, rows, 64))
        short, long = (rig.weight([32], "F32", stored(rig.rng.uniform(1, 8, 32), "F32")) for _ in range(2))
        _, out = record_attention(rig, q, k, v, 64, rope_of(short, long))
        spans = [Span(range(rows), 0, [2 * n, 2 * n + 1], long_rope=flag) for n, flag in enumerate(long_ropes)]
        with rig.open(kernels, [out], Limits(64, 2, 128, 2)) as backend:
            backend.run(Step(1, spans, []))
            return np.split(backend.read(out, 2 * rows), 2)

    fast = plain_frequencies(64, 1e2)
    slow = plain_frequencies(64, 1e5)
    both = attended(lambda short, long: Rope(fast, divisors=short, long=LongRope(16, slow, long)), [False, True])
    only_short = attended(lambda short, long: Rope(fast, divisors=short), [False, True])
    only_long = attended(lambda short, long: Rope(slow, divisors=long), [False, True])
    np.testing.assert_array_equal(both, [only_short[0], only_long[1]])
    assert not np.allclose(only_short[1], only_long[1], atol=0.1)


def test_each_group_of_an_8_bit_cache_has_its_own_scale(kernels):
    rig = Rig()
    v = rig.rng.uniform(1, 2, (40, 128)) * np.repeat([1e-2, 1e3, 0, 1], 32)
    _, out = record_attention(rig, np.zeros((40, 128)), np.zeros((40, 128)), v, 128, Rope([0.0] * 64))
    with rig.open(kernels, [out], Limits(64, 1, 64, 1), CACHE_INT8) as backend:
        backend.run(Step(0, [Span(range(40), 0, [0, 1])], []))
        np.testing.assert_allclose(backend.read(out, 40), v.cumsum(0) / np.arange(1, 41)[:, None], rtol=0.01)

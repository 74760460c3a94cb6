"""Attention's kernels on the steps of a busy server, against the reference twin, with and without Hopper's own."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from steelyard.backends.layout import Holds
from steelyard.backends.step import Span, Step
from steelyard.scheduler.request import Request
from steelyard.scheduler.windows import SlidingWindowManager
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, pages_for
from support.rig import Rig
from support.twins import error, read_steps, record_attention, twin_results

pytestmark = pytest.mark.cuda

SEQUENCES = 72
LIMITS = Limits(context=1600, sequences=SEQUENCES, rows=1536, outputs=256, cache_tokens=12_000)
TOLERANCES = {F16: 0.005, BF16: 0.04, CACHE_INT8: 0.02, FP8: 0.005}
TOKENS = 300


@pytest.fixture(params=["hopper", "plain"])
def path(request, monkeypatch):
    from steelyard.backends.cuda import compiler

    if request.param == "plain":
        monkeypatch.setattr(compiler, "_PDL_FROM", 1000)


def busy_rows(rng):
    """For each step, the rows of each sequence that is in it. Two sequences grow long, and the others stay short."""
    others = range(2, SEQUENCES)
    yield {0: 1290, 1: 200}
    yield {0: 1} | {sequence: rng.integers(1, 36) for sequence in others} | {1: 100}
    yield dict.fromkeys(range(SEQUENCES), 1)
    yield dict.fromkeys(reversed(range(40)), 1)
    yield dict.fromkeys(range(50), 4)  # as when drafts are verified
    yield {sequence: rng.integers(1, 9) if sequence < 20 else 1 for sequence in range(SEQUENCES)}
    yield dict.fromkeys(others, 1) | {0: 5, 1: 411}
    yield dict.fromkeys(range(SEQUENCES), 1) | {SEQUENCES - 1: 20}  # little enough to prefill beside the decoding
    yield {0: 70}  # a short turn after a long history
    yield {1: 3, 0: 37, 2: 16}
    yield {0: 1}


def busy_steps(rng, window):
    free = rng.permutation(LIMITS.pages).tolist()
    block_tables = [[] for _ in range(SEQUENCES)]
    windows = SlidingWindowManager(LIMITS, window or 1)
    requests = [Request([sequence] * LIMITS.context, 0) for sequence in range(SEQUENCES)]
    lengths = [0] * SEQUENCES
    for number, rows in enumerate(busy_rows(rng)):
        spans = {}
        for sequence, count in rows.items():
            start = lengths[sequence]
            lengths[sequence] += int(count)
            table = block_tables[sequence]
            table += [free.pop() for _ in range(pages_for(lengths[sequence]) - len(table))]
            spans[sequence] = Span(rng.integers(0, TOKENS, count).tolist(), start, list(table))
            windows.allocate(requests[sequence], spans[sequence])
        for sequence, span in spans.items():
            windows.commit(requests[sequence], span, lengths[sequence])
        yield Step(number, list(spans.values()), [])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "cache_format", "options"),
    [
        (16, 4, 128, F16, {}),
        (16, 2, 64, BF16, {"window": 128, "sinks": True}),
        (10, 2, 128, F16, {"window": 200, "chunked": True}),
        (4, 4, 64, F16, {"whole_span": True}),
        (4, 2, 256, F16, {"window": 500, "cap": 2.0}),
        (16, 1, 512, F16, {}),
        (12, 1, 96, FP8, {}),
        (3, 3, 192, CACHE_INT8, {"sinks": True}),
        (8, 2, 128, CACHE_INT8, {"window": 70}),
        (2, 1, 320, FP8, {"window": 64, "chunked": True}),
        (6, 3, 24, FP8, {}),
    ],
    ids=lambda value: getattr(value, "name", None) or ("+".join(value) if isinstance(value, dict) else None),
)
def test_busy_steps_equal_the_twin(heads, kv_heads, size, cache_format, options, path):
    rig = Rig()
    q, k, v = (rig.rng.normal(0, 1.3, (TOKENS, count * size)) for count in (heads, kv_heads, kv_heads))
    # FP8 is so coarse that a key would often round another way after the twin's RoPE.
    rope = Rope([0.0] * (size // 2) if cache_format == FP8 else plain_frequencies(size, 1e4))
    sinks = rig.vector(heads, mean=3.0) if options.get("sinks") else None
    _, out = record_attention(rig, q, k, v, size, rope, **options | {"sinks": sinks})

    steps = list(busy_steps(rig.rng, options.get("window")))
    expected = twin_results(rig, [out], steps, LIMITS, cache_format)
    with rig.open("cuda", [out], LIMITS, cache_format) as backend:
        for region in (*backend.layout.spans(Holds.CACHE), *backend.layout.spans(Holds.SCRATCH)):
            backend.fill(region, 0xFFFFFFFF)  # NaN in every float format
        actual = read_steps(backend, [out], steps)
    errors = [
        error(found.reshape(-1, size), wanted.reshape(-1, size))
        for (found,), (wanted,) in zip(actual, expected, strict=True)
    ]
    assert np.max(errors) < TOLERANCES[cache_format], errors


@pytest.mark.parametrize(("format", "size"), [("Q4_0", 96), ("FP8", 128), ("FP8", 512), ("Q4_0", 256)])
def test_results_reach_the_next_matmul_as_through_the_kernel_in_between(format, size):
    """A buffer that is a result must stay row-major, so attention cannot write it in the matmul's form."""
    rig = Rig(fp8_activations=True)
    q, k, v = (rig.rng.normal(0, 1.3, (TOKENS, count * size)) for count in (8, 2, 2))
    _, attended = record_attention(rig, q, k, v, size, Rope(plain_frequencies(size, 1e4)))
    (out,) = rig.record.project(attended, rig.linear(128, 8 * size, format))
    steps = list(busy_steps(rig.rng, None))
    found = []
    for results in ([out], [out, attended]):
        with rig.open("cuda", results, LIMITS) as backend:
            found.append(read_steps(backend, [out], steps))
    for (fused,), (apart,) in zip(*found, strict=True):
        assert np.isfinite(apart).all()
        np.testing.assert_array_equal(fused, apart)


def through_an_fp8_cache(values, rows):
    """A span's first row sees only itself, so attention gives back its value as the cache holds it."""
    rig = Rig()
    _, out = record_attention(rig, 0 * values, 0 * values, values, 128, Rope([0.0] * 64))
    steps = [Step(token, [Span([token] * rows, 0, range(4))], []) for token in range(len(values))]
    with rig.open("cuda", [out], Limits(128, 1, 128, 1), FP8) as backend:
        return np.array([found[0] for (found,) in read_steps(backend, [out], steps)])


@pytest.mark.parametrize("rows", [1, 100])
def test_an_fp8_cache_rounds_to_nearest_even_and_hides_no_overflow(rows, path):
    held = np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    ties = (held + np.append(held[1:], np.float32(480))) / 2
    magnitudes = np.pad([held, np.nextafter(ties, 0), ties, np.nextafter(ties, 464)], ((0, 0), (0, 1)))
    values = np.concatenate([magnitudes, -magnitudes])
    overflows = np.diag([465, -465, 481, 1e30, *[0] * 124])[:4]
    found = through_an_fp8_cache(np.concatenate([values, overflows]), rows)
    np.testing.assert_array_equal(found[: len(values)], values.astype(float8_e4m3fn).astype(np.float32))
    assert np.isnan(found[len(values) :].diagonal()).all()

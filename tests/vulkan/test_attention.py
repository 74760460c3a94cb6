"""RoPE, the paged cache and attention against their reference twins, on cooperative matrices and without."""

import numpy as np
import pytest

from steelyard.backends.gpu.graph_shapes import SHORT_CONTEXT
from steelyard.backends.step import Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis
from support.paged import ragged_steps
from support.rig import Rig
from support.tiers import slow_unless
from support.twins import assert_close, record_attention
from support.weights import stored

pytestmark = pytest.mark.vulkan

LIMITS = Limits(context=320, sequences=3, rows=128, outputs=8)
# For each step, the rows of each of three sequences.
ROWS = [(1, 0, 0), (13, 2, 0), (1, 70, 40), (110, 0, 0), (1, 3, 2), (2, 100, 1), (1, 1, 1)]
TOLERANCES = {F16: 0.002, BF16: 0.01, CACHE_INT8: 0.01, FP8: 0.03}  # a value near a tie may round the other way


@pytest.fixture(params=["matrices", "plain"])
def path(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setenv("STEELYARD_VULKAN_PLAIN", "1")


def check(rig, results, window=None, cache_format=F16):
    steps = list(ragged_steps(rig.rng, LIMITS, window, ROWS))
    assert_close(rig, results, steps, LIMITS, TOLERANCES[cache_format], cache_format, device="vulkan")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "cache_format", "window"),
    slow_unless(
        lambda heads, *_: heads == 6,
        [
            (6, 2, 24, 24, F16, 37),
            (2, 1, 72, 40, CACHE_INT8, None),
            (9, 1, 16, 16, FP8, 1),
            (2, 1, 512, 512, BF16, None),
            (4, 1, 136, 136, F16, None),
        ],
    ),
)
def test_ragged_steps_over_scattered_pages(path, heads, kv_heads, size, value_size, cache_format, window):
    """Those with a window also have norms, a partial RoPE, a soft cap and sinks."""
    rig = Rig()
    widths = heads * size, kv_heads * size, kv_heads * value_size
    q, k, v = (rig.rng.normal(0, 1.3, (300, width)) for width in widths)
    if window:
        divisors = rig.weight([4], "F32", stored(rig.rng.uniform(1, 8, 4), "F32"))
        rope = Rope(plain_frequencies(8, 1e4), 1.1, True, divisors)
        norms = (rig.norm(size, "BF16"), rig.norm(size))
        _, out = record_attention(rig, q, k, v, size, rope, norms, window, 4.0, rig.vector(heads, mean=2))
    else:
        _, out = record_attention(rig, q, k, v, size, Rope(plain_frequencies(size, 1e4)))
    check(rig, [out], window, cache_format)


def test_scores_that_climb_past_any_half():
    """They rise by 3 to 24 powers of two in each page, so peaks both lag behind and must catch up."""
    rig = Rig()
    q = np.tile(np.repeat([0.25, 2.0], 16), (256, 1))
    k = np.repeat(np.arange(256)[:, None] / 16, 16, 1)
    _, out = record_attention(rig, q, k, rig.rng.normal(0, 1, (256, 16)), 16, Rope([0.0] * 8))
    steps = [Step(1, [Span(range(start, start + 128), start, range(8))], []) for start in (0, 128)]
    assert_close(rig, [out], steps, LIMITS, 0.01, device="vulkan")


def test_decoding_from_a_short_context_into_a_long_one():
    rig = Rig()
    q, k, v = (rig.rng.normal(0, 1.3, (300, width)) for width in (32, 16, 16))
    _, out = record_attention(rig, q, k, v, 16, Rope(plain_frequencies(16, 1e4)), sinks=rig.vector(2))
    limits = Limits(context=SHORT_CONTEXT + 2, sequences=3, rows=16, outputs=3)
    rows = [(16, 0, 0)] * (SHORT_CONTEXT // 16 - 1) + [(14, 0, 0), *[(1, 1, 1), (1, 0, 0)] * 2]
    assert_close(rig, [out], list(ragged_steps(rig.rng, limits, None, rows)), limits, 0.002, device="vulkan")


@pytest.mark.slow
def test_a_shared_cache_chunks_and_norms_without_scales():
    rig = Rig()
    record = rig.record
    heads = Axis("heads", 1, 16)
    rope = Rope(plain_frequencies(16, 1e4))
    q, k, v, later = (rig.noise(heads) for _ in range(4))
    turned, plain = (PagedCache(name, heads, 48) for name in ("turned", "plain"))
    record.rope_and_cache((q, k, v), rope, turned, v_norm_eps=1e-6, late_norm_eps=1e-6)
    record.add(ops.RopeQueries(rig.norm(16), rope, later))
    record.rope_and_cache((later, rig.noise(heads), rig.noise(heads)), None, plain)
    pairs = [(q, turned), (later, turned), (later, plain)]
    check(rig, [record.paged_attention(each, cache, 0.25, chunked=True) for each, cache in pairs], 48)


def test_rope_is_exact_far_into_a_context():
    rig = Rig()
    q = rig.noise(Axis("heads", 2, 16))
    rig.record.add(ops.RopeQueries(None, Rope(plain_frequencies(16, 1e4)), q))
    steps = [Step(1, [Span(range(4), 262_000, [])], [])]
    assert_close(rig, [q], steps, Limits(262_144, 1, 4, 1), 1e-4, device="vulkan")

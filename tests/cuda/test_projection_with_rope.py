"""Hopper's matmul of queries, keys and values, where it does RoPE and the cache's store too."""

import pytest

from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.ops import linear_wgmma
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, F16
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis, Linear
from support.cuda_programs import finished, launches_of
from support.rig import Rig
from support.twins import assert_close

TOKENS = 61
LIMITS = Limits(context=1 << 17, sequences=3, rows=1280, outputs=3, cache_tokens=1 << 17)


@pytest.fixture(autouse=True)
def as_if_long(monkeypatch):
    monkeypatch.setattr(staged_operand, "_SHORT_PRODUCT", 0)
    monkeypatch.setattr(linear_wgmma, "_LONG_PRODUCT", 0)


def record(rig, format, heads=6, size=128, interleaved=False):
    rec = rig.record
    x = rec.normalize(rig.input(rig.rng.normal(0, 1, (TOKENS, 512))), rig.norm(512))
    axes = [Axis("heads", heads, size)] + [Axis("kv", 3, size)] * 2
    qkv = rec.project(x, *(Linear(rig.matrix([axis, 512], format), rig.vector(axis.size)) for axis in axes))
    cache = PagedCache("cache", axes[1], window=48, may_roll=False)
    q = rec.rope_and_cache(qkv, Rope(plain_frequencies(size, 1e3), 1.2, interleaved), cache)
    return [q, rec.paged_attention(q, cache, size**-0.5)]


@pytest.mark.parametrize(("changes", "fused"), [({}, True), ({"size": 64}, False), ({"interleaved": True}, False)])
def test_it_takes_heads_of_128_whose_pairs_are_half_a_head_apart(changes, fused):
    rig = Rig()
    kernels = [
        each.kernel.expression for each in launches_of(finished(rig, *record(rig, "F16", **changes)), hopper=True)
    ]
    assert any("RopeAndStore" in kernel for kernel in kernels) == fused


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "heads", "cache_format", "tolerance"),
    [("Q4_K", 6, F16, 0.005), ("F16", 21, F16, 0.005), ("BF16", 6, BF16, 0.04)],
)
def test_ragged_steps_on_scattered_pages(format, heads, cache_format, tolerance):
    rig = Rig()
    tables = [list(range(first + 3 * 59, first - 1, -3)) for first in range(3)]
    steps, starts = [], [0, 0, 0]
    for number, lengths in enumerate([(20, 1, 3), (1, 60, 39), (97, 1, 80), (1, 200, 55), (700, 1, 450)]):
        tokens = [rig.rng.integers(0, TOKENS, length).tolist() for length in lengths]
        steps.append(Step(number, list(map(Span, tokens, starts, tables)), []))
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
    assert_close(rig, record(rig, format, heads), steps, LIMITS, tolerance, cache_format, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["Q4_K", "F16"])
def test_queries_turn_rightly_far_into_a_context(format):
    rig = Rig()
    queries, _ = record(rig, format)
    step = Step(1, [Span([token % TOKENS for token in range(130)], 130_000, [page % 16 for page in range(4096)])], [])
    assert_close(rig, [queries], [step], LIMITS, 0.005, F16, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["F16", "Q4_0"], ids=["tokens as rows", "weights as rows"])
def test_it_compiles(format):
    compiler = pytest.importorskip("steelyard.backends.cuda.compiler", reason="cuda-core is not installed")
    rig = Rig()
    launches = launches_of(finished(rig, *record(rig, format)), hopper=True)
    fused = next(launch.kernel for launch in launches if "RopeAndStore" in launch.kernel.expression)
    assert compiler.binaries([fused], "sm_90")[fused].pdl

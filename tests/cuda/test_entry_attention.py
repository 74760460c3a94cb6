"""Latent, sparse and compressed attention and hyper-connections on a GPU, against their reference twins."""

import numpy as np
import pytest
from cpu.test_compressed_attention import STATE_LIMITS, forking_steps

from steelyard.backends.cuda.ops import indexer
from steelyard.backends.step import Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.state import Limits, pages_for
from steelyard.spec.weights import Axis
from support import entries, twins
from support.entries import TOKENS
from support.rig import Rig
from support.twins import read_steps, step_of, twin_results

pytestmark = pytest.mark.cuda

LIMITS = Limits(context=320, sequences=40, rows=200, outputs=40)
REAL = (128, 64, 128)  # a head's key, its RoPE key and its value


@pytest.fixture
def plain_card(monkeypatch):
    monkeypatch.setattr("steelyard.backends.cuda.compiler._PDL_FROM", 1000)


def assert_close(rig, results, steps, limits, cache_format=F16):
    tolerance = 0.02 if cache_format in (BF16, FP8) else 0.005
    twins.assert_close(rig, results, steps, limits, tolerance, cache_format, device="cuda")


def steps_of(rig, lengths, limits=LIMITS):
    """Steps in which sequence i has `lengths[step][i]` rows. Pages are in no order."""
    tables = rig.rng.permutation(limits.pages).reshape(limits.sequences, -1).tolist()
    starts = [0] * limits.sequences
    steps = []
    for number, counts in enumerate(lengths):
        spans = []
        for index, count in enumerate(counts):
            if count:
                table = tables[index][: pages_for(starts[index] + count)]
                spans.append(Span(rig.rng.integers(0, TOKENS, count).tolist(), starts[index], table))
                starts[index] += count
        steps.append(Step(number, spans, []))
    return steps


def ragged_steps(rig):
    """Prompts, decoding with and without drafts, and more spans than a warp has lanes, with one far the longest."""
    return steps_of(rig, [[199], [1], [70, 33, 1], [3, 1, 8], [1] * 37, [1, 1, 0, 0, 61, 2] + [3] * 30])


@pytest.mark.parametrize(
    ("heads", "latent", "sizes", "format", "split", "cache_format"),
    [
        (16, 512, REAL, "Q4_K", False, F16),
        (16, 512, REAL, "Q8_0", True, CACHE_INT8),
        (20, 512, (192, 64, 256), "BF16", True, BF16),
        (72, 512, REAL, "FP8", False, FP8),
        (3, 32, (12, 8, 16), "F32", False, F16),
        (35, 160, (16, 72, 8), "AWQ", False, CACHE_INT8),
    ],
)
def test_latent_attention(heads, latent, sizes, format, split, cache_format):
    rig = Rig()
    latents = rig.rng.normal(0, 1, (TOKENS, latent + sizes[1]))
    out = entries.record_latent_attention(rig, heads, latents, None, sizes, format, split)
    assert_close(rig, [out], ragged_steps(rig), LIMITS, cache_format)


@pytest.mark.usefixtures("plain_card")
def test_latent_attention_on_cards_before_hopper():
    rig = Rig()
    out = entries.record_latent_attention(rig, 16, rig.rng.normal(0, 1, (TOKENS, 576)), None, REAL, "F16")
    assert_close(rig, [out], ragged_steps(rig), LIMITS)


@pytest.mark.parametrize("scale", [1e5, 1e-7])
def test_latent_attention_outside_the_range_of_f16(scale, monkeypatch):
    """Keys, or weights, that F16 cannot hold."""
    rig = Rig()
    latents = rig.rng.normal(0, 1, (TOKENS, 40))
    latents[0, -8:] *= max(scale, 1)
    matrix = rig.matrix
    monkeypatch.setattr(rig, "matrix", lambda axes, format: matrix(axes, format, min(scale, 1)))
    out = entries.record_latent_attention(rig, 4, latents, format="BF16")
    step = Step(0, [Span([*range(1, 30), 0], 0, [0])], [])
    ((wanted,),) = twin_results(rig, [out], [step], LIMITS, BF16)
    with rig.open("cuda", [out], LIMITS, F16) as backend:
        ((found,),) = read_steps(backend, [out], [step])
    assert twins.error(found, wanted) < 0.02


def assert_same_choices(rig, chosen, steps, limits, cache_format=F16):
    expected = twin_results(rig, [chosen], steps, limits, cache_format)
    with rig.open("cuda", [chosen], limits, cache_format) as backend:
        actual = read_steps(backend, [chosen], steps)
    for (found,), (wanted,) in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found.view(np.int32), wanted.view(np.int32))


@pytest.mark.parametrize(
    ("heads", "size", "top_k", "cache_format"),
    [(64, 128, 100, F16), (32, 64, 9, BF16), (35, 12, 1, F16), (2, 40, 7, CACHE_INT8)],
)
def test_the_indexer_chooses_as_the_twin_and_among_equals_the_earlier(heads, size, top_k, cache_format):
    rig = Rig()
    chosen = entries.record_indexer(rig, heads, size, top_k)
    assert_same_choices(rig, chosen, ragged_steps(rig), LIMITS, cache_format)


def test_the_indexer_over_a_long_context_in_batches_of_rows(monkeypatch):
    limits = Limits(context=9216, sequences=1, rows=1024, outputs=1)
    monkeypatch.setattr(indexer, "_SCORES_BYTES", 4 * 300 * limits.context)
    rig = Rig()
    chosen = entries.record_indexer(rig, 2, 16, 2048)
    assert_same_choices(rig, chosen, steps_of(rig, [[1000]] * 9 + [[1]], limits), limits)


@pytest.mark.parametrize(
    ("heads", "entry", "top_k", "cache_format"), [(64, 576, 140, F16), (16, 576, 40, CACHE_INT8), (35, 48, 9, FP8)]
)
def test_latent_attention_to_chosen_entries(heads, entry, top_k, cache_format):
    rig = Rig()
    sizes = (8, 64 if entry == 576 else 8, 8)
    latents = rig.rng.normal(0, 1, (TOKENS, entry))
    out = entries.record_latent_attention(rig, heads, latents, entries.record_indexer(rig, 4, 16, top_k), sizes)
    assert_close(rig, [out], ragged_steps(rig), LIMITS, cache_format)


@pytest.mark.parametrize("heads", [2, 64])
def test_an_entry_that_is_not_chosen_is_not_read(heads):
    """A weight of zero would not hide its NaN."""
    rig = Rig()
    latents = rig.rng.normal(0, 1, (TOKENS, 520))
    latents[:4] = np.nan
    chosen = entries.record_indexer(rig, 4, 16, 12)
    out = entries.record_latent_attention(rig, heads, latents, chosen)
    step = ragged_steps(rig)[0]
    with rig.open("cuda", [chosen, out], LIMITS) as backend:
        ((indices, values),) = read_steps(backend, [chosen, out], [step])
    poisoned = np.append(np.array(step.spans[0].tokens) < 4, False)  # -1 takes the last
    reads_poison = poisoned[indices.view(np.int32)].any(1)
    assert 40 < reads_poison.sum() < 160
    np.testing.assert_array_equal(np.isnan(values).any(1), reads_poison)


@pytest.mark.parametrize(
    ("heads", "size", "ratio", "overlaps", "cache_format"),
    [(64, 512, 4, True, F16), (35, 72, 1, True, BF16), (3, 40, 128, False, CACHE_INT8), (1, 64, 3, True, FP8)],
)
def test_attention_to_a_past_that_is_compressed_across_steps(heads, size, ratio, overlaps, cache_format):
    rig = Rig()
    past = entries.record_compressor(rig, size, ratio, overlaps)
    out = entries.record_compressed_attention(rig, heads, size, past, window=70)
    assert_close(rig, [out], forking_steps(rig.rng), STATE_LIMITS, cache_format)


def test_attention_to_a_window_alone_and_the_queries_of_an_indexer():
    rig = Rig()
    q = rig.noise(Axis("heads", 3, 21), TOKENS)
    rig.record.add(ops.RopeIndexQueries(entries.ROPE, q))
    assert_close(rig, [entries.record_compressed_attention(rig, 5, 24), q], ragged_steps(rig), LIMITS)


@pytest.mark.parametrize(
    ("outputs", "inputs", "format"), [(44, 72, "F16"), (64, 768, "Q4_K"), (128, 384, "FP8"), (20, 128, "GPTQ")]
)
def test_groups_of_rows_that_straddle_panels(outputs, inputs, format):
    rig = Rig()
    x = rig.record.normalize(rig.noise(2 * inputs), rig.norm(2 * inputs))
    out = entries.record_groups(rig, x, 2, outputs, format)
    assert_close(rig, [out], [step_of(rows) for rows in (1, 17, 130)], twins.LIMITS)


@pytest.mark.parametrize(
    ("count", "width", "iterations", "format", "spread"),
    [(1, 24, 1, "F32", 5), (4, 1280, 20, "F32", 1e6), (3, 256, 2, "Q4_K", 5), (16, 40, 2, "BF16", 5)],
)
def test_streams_are_read_and_written(count, width, iterations, format, spread):
    rig = Rig()
    results = entries.record_streams(rig, count, width, iterations, format, spread)
    twins.assert_close(rig, results, [step_of(1), step_of(37)], twins.LIMITS, 0.002, device="cuda")

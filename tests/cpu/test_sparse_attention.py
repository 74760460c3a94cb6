"""The indexer, and attention to the entries that it chooses, against their reference twins."""

import numpy as np
import pytest

from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.state import Limits
from support.entries import TOKENS, record_indexer, record_latent_attention
from support.rig import Rig
from support.twins import assert_close, read_steps, twin_results

LIMITS = Limits(context=544, sequences=2, rows=530, outputs=1)


def ragged_steps(rig, length):
    """A prompt and then a few rows at a time, beside a short sequence. Their pages alternate."""
    shapes = [[(0, length - 4)], [(length - 4, 1), (0, 11)], [(length - 3, 3), (11, 1)]]
    tables = range(0, LIMITS.pages, 2), range(LIMITS.pages - 1, 0, -2)
    steps = []
    for number, spans in enumerate(shapes):
        placed = zip(spans, tables, strict=False)
        spans = [Span(rig.rng.integers(0, TOKENS, rows).tolist(), start, table) for (start, rows), table in placed]
        steps.append(Step(number, spans, []))
    return steps


@pytest.mark.parametrize(
    ("heads", "size", "top_k", "cache_format"), [(64, 128, 100, F16), (35, 41, 1, BF16), (2, 40, 515, CACHE_INT8)]
)
def test_the_indexer_chooses_as_the_twin_and_among_equals_the_earlier(level, heads, size, top_k, cache_format):
    rig = Rig()
    chosen = record_indexer(rig, heads, size, top_k)
    steps = ragged_steps(rig, 530)
    expected = twin_results(rig, [chosen], steps, LIMITS, cache_format)
    with rig.open("cpu", [chosen], LIMITS, cache_format) as backend:
        actual = read_steps(backend, [chosen], steps)
    for (found,), (wanted,) in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found.view(np.int32), wanted.view(np.int32))


@pytest.mark.parametrize(
    ("heads", "entry", "top_k", "cache_format"),
    [(2, 576, 140, F16), (35, 53, 9, BF16), (3, 72, 600, CACHE_INT8), (2, 53, 40, FP8)],
)
def test_latent_attention_to_chosen_entries(level, heads, entry, top_k, cache_format):
    rig = Rig()
    out = record_latent_attention(rig, heads, rig.rng.normal(0, 1, (TOKENS, entry)), record_indexer(rig, 4, 16, top_k))
    assert_close(rig, [out], ragged_steps(rig, 170), LIMITS, 0.005, cache_format)


def test_an_entry_that_is_not_chosen_is_not_read():
    """A weight of zero would not hide its NaN."""
    rig = Rig()
    latents = rig.rng.normal(0, 1, (TOKENS, 40))
    latents[:4] = np.nan
    chosen = record_indexer(rig, 4, 16, 12)
    out = record_latent_attention(rig, 2, latents, chosen)
    step = ragged_steps(rig, 200)[0]
    with rig.open("cpu", [chosen, out], LIMITS) as backend:
        ((indices, values),) = read_steps(backend, [chosen, out], [step])
    poisoned = np.append(np.array(step.spans[0].tokens) < 4, False)  # -1 takes the last
    reads_poison = poisoned[indices.view(np.int32)].any(1)
    assert 40 < reads_poison.sum() < 160
    np.testing.assert_array_equal(np.isnan(values).any(1), reads_poison)

"""A row's logits depend on nothing but its own sequence."""

import itertools

import numpy as np
import pytest

from steelyard.backends.cpu.ops.attention import SEGMENT, SPLIT_ROWS
from steelyard.backends.layout import Holds
from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache, pages_for
from steelyard.spec.weights import Axis, Linear
from support.rig import Rig
from support.tiers import slow_unless
from support.weights import GGUF_FORMATS

WIDTH, VOCABULARY, HEAD_SIZE = 256, 75, 40
LENGTH = 2 * SEGMENT + 20
LIMITS = Limits(context=LENGTH, sequences=3, rows=LENGTH, outputs=1)
TOKENS = np.random.default_rng(1).integers(0, VOCABULARY, (LIMITS.sequences, LENGTH)).tolist()
PAGES = np.random.default_rng(2).permutation(LIMITS.pages).reshape(LIMITS.sequences, -1).tolist()


def record_layer(rig, format):
    """One decoder layer and a tied head, with narrow last panels and three query heads to a cache head."""
    record = rig.record
    heads, kv_heads = Axis("heads", 6, HEAD_SIZE), Axis("kv", 2, HEAD_SIZE)
    table = rig.matrix([VOCABULARY, WIDTH], format if format in GGUF_FORMATS else "F16")
    residual = record.embed(table)

    linears = [rig.linear(axis, WIDTH, format) for axis in (heads, kv_heads, kv_heads)]
    qkv = record.project(record.normalize(residual, rig.norm(WIDTH)), *linears)
    cache, rope = PagedCache("cache", kv_heads), Rope(plain_frequencies(HEAD_SIZE, 1e4))
    q = record.rope_and_cache(qkv, rope, cache, rig.norm(HEAD_SIZE), rig.norm(HEAD_SIZE))
    record.linear_add(
        residual, record.paged_attention(q, cache, HEAD_SIZE**-0.5), rig.linear(WIDTH, heads.size, "BF16", "F32")
    )

    gate, up, down = (rig.linear(WIDTH, WIDTH, format) for _ in range(3))
    record.linear_add(residual, record.gated_linear(record.normalize(residual, rig.norm(WIDTH)), gate, up), down)
    return record.project(record.normalize(residual, rig.norm(WIDTH)), Linear(table))[0]


def fill_with_nan(backend, holds):
    backend.fill(*backend.layout.spans(holds), 0xFFFFFFFF)


def logits_of_first(backend, logits, chunks, company=((0, 0),)):
    """Sequence 0 in chunks of these sizes, each between so many rows of two other sequences."""
    fill_with_nan(backend, Holds.CACHE)
    lengths, found = [0, 0, 0], []
    for chunk, (before, after) in zip(itertools.cycle(chunks), itertools.cycle(company)):
        chunk = min(chunk, LENGTH - lengths[0])
        if not chunk:
            return np.concatenate(found).view(np.uint32)
        spans = []
        for sequence, count in ((1, before), (0, chunk), (2, after)):
            start, lengths[sequence] = lengths[sequence], lengths[sequence] + count
            if count:
                spans.append(Span(TOKENS[sequence][start:][:count], start, PAGES[sequence][: pages_for(start + count)]))
        if len(found) % 16 == 0:
            fill_with_nan(backend, Holds.SCRATCH)
        backend.run(Step(len(found), spans, []))
        found.append(backend.read(logits, before + chunk)[before:])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("format", "cache_format"),
    slow_unless(
        lambda format, cache_format: format == "Q4_K" or cache_format is not F16,
        [
            *((format, F16) for format in [*GGUF_FORMATS, "FP8", "AWQ", "GPTQ-reordered", "R8"]),
            ("BF16", BF16),
            ("R4", CACHE_INT8),
            ("Q8_0", FP8),
        ],
    ),
)
def test_chunks_batches_and_threads_change_no_bit(level, format, cache_format):
    rig = Rig()
    logits = record_layer(rig, format)
    with rig.open("cpu", [logits], LIMITS, cache_format, threads=1) as backend:
        whole = logits_of_first(backend, logits, [LENGTH])
        assert np.isfinite(whole.view(np.float32)).all()
        np.testing.assert_array_equal(logits_of_first(backend, logits, [1]), whole)
    with rig.open("cpu", [logits], LIMITS, cache_format, threads=3) as backend:
        for chunks in (range(1, 18), range(2, SPLIT_ROWS + 1), (63, 64, 65, 129)):
            np.testing.assert_array_equal(logits_of_first(backend, logits, chunks), whole)
        batched = logits_of_first(backend, logits, (1, 2, 37, 5), company=[(1, 1), (0, 3), (20, 0), (2, 1), (7, 9)])
        np.testing.assert_array_equal(batched, whole)


def test_a_later_value_that_overflows_the_cache_does_not_reach_earlier_rows(level):
    rig = Rig()
    heads = Axis("heads", 1, 16)
    values = rig.rng.normal(0, 1, (5, 16))
    qkv = rig.input(values, heads), rig.input(values, heads), rig.input(values * [[1], [1], [1], [1], [1e9]], heads)
    cache = PagedCache("cache", heads)
    out = rig.record.paged_attention(rig.record.rope_and_cache(qkv, Rope(np.ones(8, np.float32)), cache), cache, 0.25)
    with rig.open("cpu", [out], Limits(32, 1, 8, 1)) as backend:
        backend.run(Step(0, [Span(range(5), 0, [0])], []))
        assert np.isfinite(backend.read(out, 5)).all(axis=1).tolist() == [True] * 4 + [False]

"""The ops of Qwen4 and Inkling against their reference twins, through slots and snapshots."""

import numpy as np
import pytest
from cpu.test_compressed_attention import STATE_LIMITS, forking_steps

from steelyard.backends.step import Span, Step
from steelyard.spec.formats import BF16, CACHE_INT8, F16, FP8
from steelyard.spec.state import Limits
from support import entries, streams
from support.rig import Rig
from support.slots import SLOT_LIMITS, slot_steps
from support.tiers import EVERY_CASE
from support.twins import assert_close, step_of


def tolerance(device, cache_format=F16):
    """A GPU rounds its operands, and the weights of attention, to 16 bits."""
    return 0.02 if cache_format != F16 else 0.01 if device == "cuda" else 0.002


def skip_in_ci(device, is_large):
    if is_large and device != "cuda" and not EVERY_CASE:
        pytest.skip("a real model's shape takes seconds on a CPU; set STEELYARD_TEST_EVERY_CASE")


def in_slots(rig):
    steps = slot_steps(rig.rng)
    for span in (span for step in steps for span in step.spans):
        span.tokens[:] = [token % entries.TOKENS for token in span.tokens]
    return steps


@pytest.mark.parametrize(("count", "width"), [(4, 2560), (3, 40)])
def test_gated_streams(kernels, count, width):
    rig = Rig()
    results = streams.record_gated_streams(rig, count, width)
    assert_close(rig, results, in_slots(rig)[2:4], SLOT_LIMITS, tolerance(kernels), device=kernels)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape",
    [
        (4, 2560, 320, ("Q4_K", "F32", "Q5_0"), False),
        (4, 2560, 320, ("IQ3_XXS", "IQ4_NL"), True),
        (3, 256, 32, ("BF16", "BF16", "BF16"), False),
        (2, 512, 128, ("GPTQ", "F16", "FP8"), False),
    ],
)
def test_stream_gates_of_one_token(shape):
    rig = Rig()
    results = streams.record_stream_gates(rig, *shape)
    assert_close(rig, results, [step_of(1), step_of(2)], SLOT_LIMITS, 0.01, device="cuda")


@pytest.mark.cuda
def test_projections_of_one_token_from_several_inputs():
    rig = Rig()
    results = streams.record_projections(rig, ("Q4_K", "Q6_K", "Q4_K", "Q8_0"))
    assert_close(rig, results, [step_of(1)], SLOT_LIMITS, 0.01, device="cuda")


@pytest.mark.parametrize("shape", [(3, 8, "BF16", 4, True), (5, 1, "IQ4_NL", 3, False)])
def test_rows_of_hashed_ngrams(kernels, shape):
    rig = Rig()
    results = streams.record_ngrams(rig, *shape)
    assert_close(rig, results, slot_steps(rig.rng), SLOT_LIMITS, 0.001, device=kernels)


@pytest.mark.parametrize(("heads", "size", "run", "fused"), [(4, 128, 4, True), (3, 40, 5, False), (1, 8, 1, True)])
def test_pooled_keys(kernels, heads, size, run, fused):
    """They are read back through attention to them."""
    rig = Rig()
    results, cache = streams.record_pooled_keys(rig, heads, size, run, fused)
    results.append(entries.record_compressed_attention(rig, 2, size, cache, window=1))
    assert_close(rig, results, forking_steps(rig.rng), STATE_LIMITS, tolerance(kernels), device=kernels)


def random_lists(rng, tokens, lists, top_k, run, tail):
    """For the token at each position. A short list ends with its last run again, where an indexer would write -1."""
    chosen = np.zeros((tokens, lists, top_k), np.int32)
    for position, each in np.ndindex(tokens, lists):
        if runs := (position + 1) // run if tail else position // run + 1:
            best = np.sort(rng.permutation(runs)[:top_k])
            chosen[position, each] = np.pad(best, (0, top_k - len(best)), "edge")
    return chosen


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "lists", "top_k", "run", "tail", "cache_format"),
    [
        (24, 2, 256, 1, 40, 4, True, F16),
        (4, 2, 128, 2, 3, 48, False, CACHE_INT8),
        (35, 1, 24, 1, 7, 5, True, BF16),
        (3, 3, 72, 3, 9, 1, False, FP8),
    ],
)
def test_attention_to_chosen_runs(kernels, heads, kv_heads, size, lists, top_k, run, tail, cache_format):
    """A token is its own position. A GPU leaves the lists of a large step whole, and splits those of a small one."""
    skip_in_ci(kernels, heads * size > 1000)
    rig = Rig()
    limits = Limits(context=320, sequences=2, rows=300, outputs=1)
    tables = rig.rng.permutation(limits.pages).reshape(2, -1).tolist()
    shapes = [[(0, 0, 1)], [(0, 1, 3), (1, 0, 290)], [(1, 290, 291)], [(1, 291, 299), (0, 3, 40)]]
    steps = [
        Step(number, [Span(list(range(start, end)), start, tables[which]) for which, start, end in spans], [])
        for number, spans in enumerate(shapes)
    ]
    chosen = random_lists(rig.rng, limits.context, lists, top_k, run, tail)
    results = streams.record_sparse_attention(rig, heads, kv_heads, size, run, chosen, tail)
    assert_close(rig, results, steps, limits, tolerance(kernels, cache_format), cache_format, kernels)


@pytest.mark.parametrize("shape", [(2304, 5, 4, 64), (40, 2, 2, 8), (264, 9, 7, 136)])
def test_attention_residuals_and_their_messages(kernels, shape):
    skip_in_ci(kernels, shape[0] > 1000)
    rig = Rig()
    results = streams.record_attention_residuals(rig, *shape)
    assert_close(rig, results, in_slots(rig), SLOT_LIMITS, tolerance(kernels), device=kernels)


@pytest.mark.parametrize(
    ("shape", "cache_format"),
    [
        ((6, 2, 128, None, 140, False), F16),
        ((5, 5, 24, 290, 290, True), BF16),
        ((10, 1, 256, None, 7, True), CACHE_INT8),
    ],
)
def test_attention_with_a_bias_by_distance(kernels, shape, cache_format):
    rig = Rig()
    results = streams.record_relative_attention(rig, *shape)
    steps = forking_steps(rig.rng)
    assert_close(rig, results, steps, STATE_LIMITS, tolerance(kernels, cache_format), cache_format, kernels)

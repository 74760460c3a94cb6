"""Indexers that choose runs or blocks of tokens, and latent attention to runs, against their reference twins."""

import numpy as np
import pytest
from cpu.test_compressed_attention import STATE_LIMITS, forking_steps
from cuda.test_entry_attention import LIMITS, ragged_steps

from steelyard.spec.formats import BF16, CACHE_INT8, F16
from support import entries
from support.rig import Rig
from support.twins import assert_close, read_steps, twin_results


@pytest.mark.parametrize(
    ("heads", "latent", "run", "top_k", "tail", "cache_format"),
    [(17, 512, 4, 20, True, F16), (3, 40, 3, 2, False, CACHE_INT8)],
)
def test_latent_attention_without_rope_to_chosen_runs(kernels, heads, latent, run, top_k, tail, cache_format):
    """Without the tail, a sequence's first rows see nothing."""
    rig = Rig()
    chosen = entries.record_run_indexer(rig, run, top_k)
    latents = rig.rng.normal(0, 1, (entries.TOKENS, latent))
    out = entries.record_latent_attention(rig, heads, latents, chosen, (8, 0, 8), run=run, tail=tail)
    assert_close(rig, [out], forking_steps(rig.rng), STATE_LIMITS, 0.005, cache_format, device=kernels)


@pytest.mark.parametrize(
    ("heads", "size", "block", "top_k", "local_blocks", "cache_format"),
    [(4, 128, 32, 3, 1, F16), (3, 40, 5, 7, 0, BF16), (1, 16, 19, 4, 2, F16)],
)
def test_blocks_are_chosen_as_by_the_twin(kernels, heads, size, block, top_k, local_blocks, cache_format):
    rig = Rig()
    chosen = entries.record_block_indexer(rig, heads, size, block, top_k, local_blocks)
    steps = ragged_steps(rig)
    expected = twin_results(rig, [chosen], steps, LIMITS, cache_format)
    with rig.open(kernels, [chosen], LIMITS, cache_format) as backend:
        actual = read_steps(backend, [chosen], steps)
    for (found,), (wanted,) in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found.view(np.int32), wanted.view(np.int32))

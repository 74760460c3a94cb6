"""Experts in host memory, against the reference twin that holds them all. On `cpu` its own arena plays the card."""

import numpy as np
import pytest

from steelyard.backends.layout import Holds
from steelyard.backends.offload import experts
from steelyard.spec.program import Offload, ShardPosition
from steelyard.spec.weights import Across, Axis
from support.cuda_experts import record_moe
from support.rig import Rig
from support.twins import LIMITS, TOLERANCE, error, random_scores, record_route, step_of, twin_results

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])

# With 2 of 10 experts a row, the CPU takes steps of up to 32 rows. So the cache adapts, is lent, and fills again.
ROW_COUNTS = [1, 1, 5, 1, 20, 32, 33, 200, 1, 1, 3, 1]
BOUND = 2 * TOLERANCE  # the CPU rounds activations to 8 bits for each of two matmuls, and nothing else is in the sum


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(experts, "MOST_IN_BATCH", 3)


def record_layers(rig, format, layers=3, axis=None, **fields):
    routes = [record_route(rig, random_scores(rig, 10), 2) for _ in range(layers)]
    return [record_moe(rig, each, axis or Axis("experts", 10), format, 256, 256, **fields) for each in routes]


def assert_equal_to_twin(rig, device, outs, slots, shard=None):
    """With the scratch poisoned before each step. Returns the cache."""
    steps = [step_of(rows) for rows in ROW_COUNTS]
    expected = twin_results(rig, outs, steps, shard=shard)
    with rig.open(device, outs, LIMITS, shard=shard, offload=Offload(expert_slots=slots)) as backend:
        backend.expert_cache.link_share = 0.5  # so that a GPU takes guests, whatever it measured
        for step, wanted in zip(steps, expected, strict=True):
            for each in (backend, *backend.host_parts):
                each.fill(*each.layout.spans(Holds.SCRATCH), 0xFFFFFFFF)
            backend.run(step)
            for out, rows in zip(outs, wanted, strict=True):
                assert error(backend.read(out, step.rows), rows) < BOUND, f"at {step.rows} rows"
        return backend.expert_cache


@pytest.mark.parametrize("slots", [0, 1, 4, 10])
def test_results_do_not_depend_on_what_is_cached(device, slots):
    rig = Rig()
    cache = assert_equal_to_twin(rig, device, record_layers(rig, "Q4_K"), slots)
    assert bool(cache.hits) == bool(cache.swaps) == (slots > 0)
    assert cache.misses > 0 or slots == 10


GPT_OSS = {"activation": "offset_swiglu", "limit": 1.5, "bias": "BF16", "fused": True, "interleaved": True}
KINDS = {
    "gpt-oss": ("MXFP4-packed", GPT_OSS),
    "transposed": ("BF16", GPT_OSS | {"transposed": True}),
    "ungated": ("IQ3_XXS", {"activation": "relu2", "gated": False}),
    "weighing its input": ("FP8-small-blocks", {"weighs_input": True, "fused": True, "transposed": True}),
    "in activation order": ("GPTQ-reordered", {}),
    "rotated": ("R4", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_expert(device, kind):
    format, fields = KINDS[kind]
    rig = Rig()
    assert_equal_to_twin(rig, device, record_layers(rig, format, layers=1, **fields), slots=4)


def test_a_rank_caches_its_own_experts(device):
    """It is not the first rank, so its share of the sum is its experts' results alone on every back end."""
    rig = Rig()
    outs = record_layers(rig, "Q4_K", layers=1, axis=Axis("experts", 5, across=Across.EXPERTS, ranks=2))
    assert_equal_to_twin(rig, device, outs, slots=2, shard=ShardPosition(1, {Across.EXPERTS: 1}))


def test_the_cache_learns_the_experts_that_are_chosen(device):
    rig = Rig()
    scores = random_scores(rig, 10)
    scores[:, [3, 7, 8]] += 4
    outs = [record_moe(rig, record_route(rig, scores, 2), Axis("experts", 10), "Q4_K", 256, 256)]
    with rig.open(device, outs, LIMITS, offload=Offload(expert_slots=3)) as backend:
        cache = backend.expert_cache
        at_load = cache.places.copy()
        for rows in range(1, 20):
            backend.run(step_of(rows))
        assert np.flatnonzero(cache.places[0] < 3).tolist() == [3, 7, 8]
        assert cache.hits > 4 * cache.misses > 0
        cache.reset()
        assert np.array_equal(cache.places, at_load)

"""The policy of the expert cache, on synthetic routing."""

import numpy as np
import pytest

from steelyard.backends.offload.expert_policy import ExpertPolicy

LAYERS, EXPERTS, TOP_K, SLOTS, STEPS = 8, 64, 4, 16, 200


@pytest.mark.parametrize("rows", [1, 8])
def test_experts_are_brought_in_for_a_preference_and_not_for_chance(rows):
    rng = np.random.default_rng(0)
    policy = ExpertPolicy([EXPERTS] * LAYERS, SLOTS)
    policy.swap(LAYERS * SLOTS)

    def swaps_with(preference):
        swaps = 0
        for _ in range(STEPS):
            chosen = np.argsort(-preference - rng.random((rows, LAYERS, EXPERTS)))[..., :TOP_K]
            policy.observe(np.eye(EXPERTS, dtype=np.int32)[chosen].sum(axis=(0, 2)), rows)
            swaps += len(policy.swap(SLOTS))
        return swaps

    assert swaps_with(0) < 0.002 * STEPS * LAYERS * TOP_K
    preferred = np.flatnonzero(policy.slot_of.max(axis=0) < 0)[:8]
    assert swaps_with(np.isin(np.arange(EXPERTS), preferred) * 1.0) == LAYERS * 8
    assert (policy.slot_of[:, preferred] >= 0).all()

"""Experts that the device and the CPU share, against the twin that has them all."""

import pytest

from steelyard.spec.program import Offload
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support.rig import Rig
from support.twins import TOLERANCE, error, random_scores, read_steps, record_experts, step_of, twin_results
from support.vulkan_products import only_buckets_of

pytestmark = pytest.mark.vulkan

LIMITS = Limits(context=513, sequences=1, rows=40, outputs=1)
NIGHTLY = [pytest.mark.slow, pytest.mark.nightly]


@pytest.mark.parametrize(
    ("format", "slots"), [("Q8_0", 0), *(pytest.param(*it, marks=NIGHTLY) for it in [("Q4_0", 1), ("MXFP4-packed", 5)])]
)
def test_two_layers_with_some_experts_on_the_device(format, slots):
    """The CPU takes the longer step in two pieces."""
    rig = Rig()
    results = [record_experts(rig, format, Axis("experts", 8), random_scores(rig, 8), 2) for _ in range(2)]
    steps = [step_of(40), step_of(1)]
    expected = twin_results(rig, results, steps, LIMITS)
    with only_buckets_of([1, 40]), rig.open("vulkan", results, LIMITS, offload=Offload(expert_slots=slots)) as backend:
        assert backend.host_parts[0].program.limits.rows < 40
        found = read_steps(backend, results, steps)
    for of_step, of_twin in zip(found, expected, strict=True):
        assert max(map(error, of_step, of_twin)) < TOLERANCE

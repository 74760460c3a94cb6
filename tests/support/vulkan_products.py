"""Vulkan's products against their twins, with only the shaders that a test's steps need."""

from unittest.mock import patch

from steelyard.backends.gpu.buckets import bucket_of
from steelyard.backends.vulkan.registry import VulkanRegistry
from steelyard.spec.state import Limits
from support.twins import TOLERANCE, assert_close, step_of


def only_buckets_of(row_counts):
    """Building a shader takes far longer than running it here, so a step in a larger graph keeps its own bucket."""
    needed = set(map(bucket_of, row_counts))
    lower = VulkanRegistry._lower

    def lower_if_needed(registry, ctx, op, bucket):
        return lower(registry, ctx, op, max((each for each in needed if each <= bucket), default=min(needed)))

    return patch.object(VulkanRegistry, "_lower", lower_if_needed)


def limits_for(row_counts):
    return Limits(context=513, sequences=1, rows=max(row_counts), outputs=max(row_counts))


def assert_products(rig, results, row_counts, tolerance=TOLERANCE):
    steps = [step_of(rows, outputs=range(rows)) for rows in row_counts]
    with only_buckets_of(row_counts):
        assert_close(rig, results, steps, limits_for(row_counts), tolerance, device="vulkan")

"""The shaders that GPUs which we do not have would be given: they must compile, and keep within those GPUs' limits."""

import pytest

from steelyard.backends.gpu.graph_shapes import mixed_shapes
from steelyard.backends.layout import lay_out
from steelyard.backends.vulkan import compiler
from steelyard.backends.vulkan.context import Context
from steelyard.backends.vulkan.features import MAX_GRID, Features
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options

pytestmark = [pytest.mark.vulkan, pytest.mark.slow, pytest.mark.nightly]


def with_matrices(subgroup_size, max_subgroups, shape):
    shapes = frozenset({shape})
    return Features(subgroup_size, max_subgroups, 64 << 10, 64, True, shapes, shapes, shapes)


GPUS = {
    "Vega": Features(subgroup_size=64, max_subgroups=16, shared_bytes=64 << 10),
    "RDNA 3": with_matrices(32, 32, (16, 16, 16)),
    "RDNA 3 at 64": with_matrices(64, 16, (16, 16, 16)),
    "Arc A": with_matrices(16, 64, (8, 8, 16)),
    "Arc B": with_matrices(16, 64, (8, 16, 16)),
}
COMPILED = ("gemma4_text", "qwen3_5_moe_text", "qwen3_moe in Q4_K")


@pytest.fixture(scope="module")
def cases():
    from steelyard.auditor.selftest import every_case

    return list(every_case(find_device(Options("vulkan"))))


@pytest.mark.parametrize("gpu", GPUS)
def test_its_shaders(gpu, cases):
    features = GPUS[gpu]
    kernels = find_device(Options("vulkan")).kernels
    for case in cases:
        program = case.program
        ctx = Context(program, lay_out(program, kernels), features, lambda region: 256 + region.offset)
        lowered = [kernels.lower(ctx, op) for op in program.trace.ops]
        launches = [launch for buckets in lowered for launches in buckets.values() for launch in launches]
        assert all(each.threads <= features.max_threads for each in launches)
        assert not any(each.threads % features.subgroup_size for each in launches)
        largest = mixed_shapes(program.limits, complete=True)[-1]
        assert all(max(each.grid(largest)) <= MAX_GRID for buckets in lowered for each in buckets[max(buckets)])
        if case.name.startswith(COMPILED):
            assert all(compiler.binaries((each.shader for each in launches), features.subgroup_size).values())

"""The plain path at subgroups of 64, which we lack. Eight of lavapipe's act as one, through shared memory."""

import re
import shutil

import pytest

from steelyard.backends.vulkan import compiler
from steelyard.backends.vulkan.features import Features
from steelyard.bench.random_weights import random_reader
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options

pytestmark = [pytest.mark.vulkan, pytest.mark.slow, pytest.mark.nightly]

# These use the workgroup's barrier, so they serve only where every subgroup makes the same calls.
EMULATION = """
int lane() { return (real_subgroup() * 8 + WaveGetLaneIndex()) % SUBGROUP; }
int subgroup() { return real_subgroup() * 8 / SUBGROUP; }

groupshared uint offered[THREADS];
void offer(uint bits) { barrier(); offered[thread()] = bits; barrier(); }

#define REDUCTION(name, Type, from_bits, both)                     \\
    Type name(Type value, int size = SUBGROUP) {                   \\
        offer(asuint(value));                                      \\
        Type a = from_bits(offered[thread() / size * size]);       \\
        for (int i = 1; i < size; i++) {                           \\
            Type b = from_bits(offered[thread() / size * size + i]); \\
            a = both;                                              \\
        }                                                          \\
        return a;                                                  \\
    }
REDUCTION(wide_sum, float, asfloat, a + b)
REDUCTION(wide_sum, uint, uint, a + b)
REDUCTION(wide_max, float, asfloat, max(a, b))
REDUCTION(wide_max, uint, uint, max(a, b))
REDUCTION(wide_min, int, asint, min(a, b))

float wide_shuffle(float value, int other) {
    offer(asuint(value));
    return asfloat(offered[subgroup() * SUBGROUP + other]);
}
uint wide_prefix_sum(uint value) {
    offer(value);
    uint sum = 0;
    for (int i = 0; i < lane(); i++) sum += offered[subgroup() * SUBGROUP + i];
    return sum;
}
#define WaveActiveSum wide_sum
#define WaveActiveMax wide_max
#define WaveActiveMin wide_min
#define WaveShuffle wide_shuffle
#define WavePrefixSum wide_prefix_sum
"""
PARTNERS = ", ".join(f"wide_shuffle(value.{part}, lane() ^ bits)" for part in "xyzw")
EDITS = {
    "primitives.slang": {
        r"int lane\(\).*": "",
        r"int subgroup\(\)": "int real_subgroup()",
        "#pragma once": f"#pragma once\n{EMULATION}".replace("\\", "\\\\"),
    },
    "team.slang": {
        "#pragma once": '#pragma once\n#include "common/primitives.slang"',
        r" team_(sum|max)<let SIZE.*": r"\g<0> if (SIZE > 8) return wide_\1(value, SIZE);",
        r"return spirv_asm \{\s+.*Clustered": r"static const uint REAL = SIZE > 8 ? 8 : SIZE; \g<0>",
        r"\$SIZE": "$REAL",
        r"uint bits\) \{": rf"\g<0> if (bits >= 8) return float4({PARTNERS});",
    },
}


@pytest.fixture
def device(monkeypatch, tmp_path):
    from steelyard.backends.vulkan.physical import physical_device

    device = find_device(Options("vulkan"))
    physical = physical_device(device.uuid)
    if not physical.is_software or physical.subgroup_sizes != [8]:
        pytest.skip("the emulation is for lavapipe's subgroups of 8")
    sources = compiler.SOURCES
    copy = shutil.copytree(sources, tmp_path / "sources")
    for name, edits in EDITS.items():
        text = (copy / "common" / name).read_text()
        for pattern, replacement in edits.items():
            text, count = re.subn(pattern, replacement, text)
            assert count, pattern
        (copy / "common" / name).write_text(text)
    source_path = compiler._source_path
    monkeypatch.setattr(compiler, "SOURCES", copy)
    monkeypatch.setattr(compiler, "_source_path", lambda params: copy / source_path(params).relative_to(sources))
    wide = Features(subgroup_size=64, max_subgroups=8, shared_bytes=30 << 10, integer_dot=True)  # `offered` takes 2 KiB
    monkeypatch.setattr(type(physical), "features", wide)
    monkeypatch.setattr("vulkan.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", lambda **_: None)
    return device


@pytest.mark.parametrize("name", ["llama in Q6_K", "qwen3_moe in Q4_K", "qwen3_5_moe_text", "gpt_oss", "the ops of"])
def test_each_kernel_matches_its_twin(device, name):
    from steelyard.auditor.selftest import every_case, worst_matches

    case = next(case for case in every_case(device, rows=64) if case.name.startswith(name))
    matches = worst_matches(device, [case], random_reader, lambda case: None)
    assert matches
    assert [str(match) for match in matches if not match.ok] == []

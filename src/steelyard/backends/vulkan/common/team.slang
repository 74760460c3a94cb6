// Sums and maxima over teams of up to 8 neighbouring lanes, which every size of subgroup holds whole.
#pragma once

static const uint TEAM = 8;

float team_sum<let SIZE : uint>(float value) {
    return spirv_asm {
        OpCapability GroupNonUniformClustered;
        result : $$float = OpGroupNonUniformFAdd Subgroup ClusteredReduce $value $SIZE
    };
}

float team_max<let SIZE : uint>(float value) {
    return spirv_asm {
        OpCapability GroupNonUniformClustered;
        result : $$float = OpGroupNonUniformFMax Subgroup ClusteredReduce $value $SIZE
    };
}

uint team_max<let SIZE : uint>(uint value) {
    return spirv_asm {
        OpCapability GroupNonUniformClustered;
        result : $$uint = OpGroupNonUniformUMax Subgroup ClusteredReduce $value $SIZE
    };
}

// The value of the lane whose index differs in some bits.
float4 of_partner(float4 value, uint bits) {
    return spirv_asm {
        OpCapability GroupNonUniformShuffle;
        result : $$float4 = OpGroupNonUniformShuffleXor Subgroup $value $bits
    };
}

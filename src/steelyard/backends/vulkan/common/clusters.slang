// Reductions over each run of LANES neighbouring lanes. Every size of subgroup holds whole runs of 8.
#pragma once

float cluster_sum<let LANES : uint>(float value) {
    return spirv_asm {
        OpCapability GroupNonUniformClustered;
        result:$$float = OpGroupNonUniformFAdd Subgroup ClusteredReduce $value $LANES
    };
}

float cluster_max<let LANES : uint>(float value) {
    return spirv_asm {
        OpCapability GroupNonUniformClustered;
        result:$$float = OpGroupNonUniformFMax Subgroup ClusteredReduce $value $LANES
    };
}

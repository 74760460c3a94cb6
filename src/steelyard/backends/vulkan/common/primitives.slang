// What most shaders need: their place in a workgroup, sums and maxima across it, small weights and the step table.
// THREADS and SUBGROUP are macros. Nothing here assumes a size of subgroup.
#pragma once

// Begins an entry point. It may take `uint3 group: SV_GroupID`.
#define KERNEL [shader("compute")][numthreads(THREADS, 1, 1)]
#define SUBGROUPS (THREADS / SUBGROUP)

static const float INFINITY = asfloat(0x7f800000u);
static const float NOT_A_NUMBER = asfloat(0x7fc00000u);

int lane() { return WaveGetLaneIndex(); }

int subgroup() {
    return spirv_asm {
        OpCapability GroupNonUniform;
        result:$$uint = OpLoad builtin(SubgroupId:uint)
    };
}

// Vulkan does not promise that a subgroup is a run of SV_GroupIndex, so threads are numbered by their subgroups.
int thread() { return subgroup() * SUBGROUP + lane(); }

// For shared memory. Slang's own barrier does not make writes available, which Vulkan's memory model asks for.
void barrier() {
    spirv_asm { OpControlBarrier Workgroup Workgroup AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible };
}

// For device memory through which a workgroup's threads pass values. Plain loads and stores are not ordered by it.
void memory_barrier() {
    spirv_asm {
        OpControlBarrier Workgroup Workgroup AcquireRelease|UniformMemory|WorkgroupMemory|MakeAvailable|MakeVisible
    };
}

float load_in_workgroup(float* at) {
    return spirv_asm { result:$$float = OpLoad $at Aligned|NonPrivatePointer !4 };
}

void store_in_workgroup(float* at, float value) {
    spirv_asm { OpStore $at $value Aligned|NonPrivatePointer !4 };
}

int ceil_div(int count, int size) { return (count + size - 1) / size; }

// By its bits, since a driver may assume that arithmetic meets no NaN.
bool is_nan(float x) { return (asuint(x) & 0x7fffffff) > 0x7f800000; }

// Every thread of the workgroup must call these, and each gets the result.

groupshared float subgroup_results[SUBGROUPS];

float workgroup_sum(float x) {
    x = WaveActiveSum(x);
    if (SUBGROUPS == 1) return x;
    barrier();
    if (lane() == 0) subgroup_results[subgroup()] = x;
    barrier();
    x = 0;
    for (int i = lane(); i < SUBGROUPS; i += SUBGROUP) x += subgroup_results[i];
    return WaveActiveSum(x);
}

float workgroup_max(float x) {
    x = WaveActiveMax(x);
    if (SUBGROUPS == 1) return x;
    barrier();
    if (lane() == 0) subgroup_results[subgroup()] = x;
    barrier();
    for (int i = lane(); i < SUBGROUPS; i += SUBGROUP) x = max(x, subgroup_results[i]);
    return WaveActiveMax(x);
}

// Row number `row` of a buffer, which may be over 2 GiB.
float* row_of(float* buffer, int row, int width) { return buffer + int64_t(row) * width; }

// Four floats at an address that is a multiple of 16.
float4 load4(float* at) { return loadAligned<16>((float4*)at); }
void store4(float* at, float4 values) { storeAligned<16>((float4*)at, values); }

float from_bf16(uint bits) { return asfloat(bits << 16); }

// Rounds to nearest even.
uint to_bf16(float x) { return is_nan(x) ? 0x7fc0 : asuint(x) + 0x7fff + (asuint(x) >> 16 & 1) >> 16; }

extension Vector {
    property bool present {
        get { return uint64_t(data) != 0; }
    }

    float at(int index) {
        if (type == TYPE_FP32) return ((float*)data)[index];
        const uint bits = ((uint16_t*)data)[index];
        return type == TYPE_FP16 ? f16tof32(bits) : from_bf16(bits);
    }

    // Four values from a multiple of four on.
    float4 at4(int index) {
        if (type == TYPE_FP32) return load4((float*)data + index);
        const uint2 words = loadAligned<8>((uint2*)(data + 2 * index));
        const uint4 bits = uint4(words.x & 0xffff, words.x >> 16, words.y & 0xffff, words.y >> 16);
        return type == TYPE_FP16 ? f16tof32(bits) : asfloat(bits << 16);
    }

    float at_or(int index, float otherwise) {
        if (present) return at(index);
        return otherwise;
    }
}

extension Norm {
    float weight(int index) { return offset + scale.at(index); }
    float4 weight4(int index) { return offset + scale.at4(index); }
    float inverse_rms(float squares, int width) { return rsqrt(squares / width + eps); }
}

extension StepView {
    property StepHeader header {
        get { return *(StepHeader*)words; }
    }
    property SpanKinds kinds {
        get { return *(SpanKinds*)((StepHeader*)words + 1); }
    }

    // A carried token is among the `last` step's results. If it lacks its stamps there, the row has none, and gets -1.
    int token_of_row(ResultEntry* last, int row) {
        const int token = rows[row].token;
        if (token >= 0) return token;
        ResultEntry* carried = last + (-1 - token);
        SpanEntry* span = spans + rows[row].span;
        return carried->step == span->carried_step && carried->owner == span->carried_owner ? carried->token : -1;
    }
}

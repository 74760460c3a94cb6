// The two forms, besides its own, in which wgmma reads an operand. A lane has eight neighbouring values of a row.
#pragma once
#include "common/primitives.cuh"

// Fragment order. A decoder gives lane t weights 8t to 8t + 7 of a chunk of 32, and wgmma takes its pair p for columns
// 8p + 2t and the next. So the operand's pairs change places likewise, which transposes the words of a quad.
DEVICE uint4 in_fragment_order(uint4 pairs) {
    auto trade = [](u32& low, u32& high, int lanes) {
        const bool upper = lane() & lanes;
        const u32 received = __shfl_xor_sync(FULL_MASK, upper ? low : high, lanes);
        low = upper ? received : low;
        high = upper ? high : received;
    };
    trade(pairs.x, pairs.y, 1);
    trade(pairs.z, pairs.w, 1);
    trade(pairs.x, pairs.z, 2);
    trade(pairs.y, pairs.w, 2);
    return pairs;
}

// FP8, with a scale for each token and each group of FP8_GROUP columns, which 16 neighbouring lanes hold.
struct Fp8Codes {
    static constexpr float LARGEST = 448;
    uint2 codes;
    float scale;

    static DEVICE float peak_of(const Vec8& values) {
        float peak = 1e-30f;
#pragma unroll
        for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values.at[i]));
        return peak;
    }
    static DEVICE Fp8Codes of(const Vec8& values) { return of(values, warp_max<FP8_GROUP / 8>(peak_of(values))); }

    // `peak` is the group's. An infinite value makes its code NaN, so that it cannot pass for a finite one.
    static DEVICE Fp8Codes of(const Vec8& values, float peak) {
        const Vec8 scaled = values.times(LARGEST / peak);
        auto pair = [&](int p) {
            u16 two;
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(two)
                : "f"(scaled.at[2 * p + 1]), "f"(scaled.at[2 * p]));
            return (u32)two;
        };
        return {{pair(0) | pair(1) << 16, pair(2) | pair(3) << 16}, peak * (1 / LARGEST)};
    }
};

// Writes a lane's values in a form. Every lane of a warp calls it: those past the row's end too, and those not `live`.
template <class T, OperandForm FORM>
DEVICE void write_staged(const StagedOperand& staged, bool live, int row, int column, int width, uint4 pairs) {
    const u64 at = (u64)row * width + column;
    live = live && column < width;
    if constexpr (FORM == FP8_GROUPS) {
        const Fp8Codes eight = Fp8Codes::of(Vec8::unpack<T>(pairs));
        if (live) *(uint2*)(staged.data + at) = eight.codes;
        float* const scale = staged.scales + column / FP8_GROUP * staged.scales_pitch + row;
        if (live && column % FP8_GROUP == 0) *scale = eight.scale;
    } else {
        if constexpr (FORM == FRAGMENT_ORDER) pairs = in_fragment_order(pairs);
        if (live) *(uint4*)(staged.data + 2 * at) = pairs;
    }
}

// The grid is (row, run of columns).
template <class T, OperandForm FORM>
__global__ void stage_operand(const int* live_rows, int width, const u16* x, StagedOperand staged) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < *live_rows;
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    pdl_wait();
    if (!live) return;
    const uint4 pairs = column < width ? *(const uint4*)(x + (u64)blockIdx.x * width + column) : uint4{};
    write_staged<T, FORM>(staged, true, blockIdx.x, column, width, pairs);
}

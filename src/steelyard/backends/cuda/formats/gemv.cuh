// GEMV: one token times a block of 256 quantized weights, without scaling each weight.
//
// One token leaves 7 of a tensor-core instruction's 8 columns free. So each run of weights that shares a scale takes a
// column of its own, codes go in as they are, and the column's sum is scaled. A masked code is a half, often subnormal,
// of its value over EVEN_UNIT, or over ODD_UNIT in an odd pair, and tensor cores multiply those exactly.
//
// A `Gemv<F>` supplies those units; `codes`, a pair of them so masked; RUNS, the runs in a chunk; and `factor`, for
// each run of the lane's two chunks, which are 2t and 2t + 1 for lane t of a quad.
#pragma once
#include "formats/layout.cuh"

// A weight is its code times the scale, less the minimum.
struct ScaleAndMinimum {
    float scale, minimum;
};

// For a format whose blocks are 256 wide, whose `codes` are those of `Codes`, and whose `factors` are two chunks'.
template <class F>
struct Gemv : F {
    static constexpr int RUNS = 1;
    static constexpr bool HAS_MINIMA = true;
    static constexpr float EVEN_UNIT = 0x1p24f;
    static constexpr float ODD_UNIT = 0x1p20f;

    static DEVICE ScaleAndMinimum factor(const typename F::Raw& raw, int run) {
        const ScalesAndMinima both = F::factors(raw);
        return {Fp16::widen(both.scales >> 16 * run), Fp16::widen(both.minima >> 16 * run)};
    }
};
template <class F>
constexpr bool IS_GEMV = false;
template <class F>
constexpr bool IS_GEMV<Gemv<F>> = true;

// Adds the product of 16 rows to `sums`, whose columns are to be added up in the end. Quad q's `x` is chunk q of the
// token, with zeros past its width.
//
// With one run in a chunk, chunk q takes column q. With two, the even chunks and the odd ones have sums apart, and the
// runs of chunks 2t and 2t + 1 take columns 2t and 2t + 1 of each.
template <class F>
DEVICE void gemv_block(float (&sums)[4], const typename F::Raw& upper, const typename F::Raw& lower, uint4 x) {
    static_assert(F::RUNS == 1 || !F::HAS_MINIMA);
    constexpr u32 ONES = 0x3c00 * BOTH;
    float totals[4] = {};
    if constexpr (F::HAS_MINIMA) {
        Fp16::mma(totals, {ONES, ONES, ONES, ONES}, x.x, x.z);
        Fp16::mma(totals, {ONES, ONES, ONES, ONES}, x.y, x.w);
    }
#pragma unroll
    for (int parity = 0; parity < F::RUNS; parity++) {
        uint4 own = x;
        if constexpr (F::RUNS == 2)
            own = make_words([&](int i) { return __shfl_sync(FULL_MASK, word(x, i), (lane() & ~4) + 4 * parity); });
        const int fed_chunk = F::RUNS == 1 ? quad() : quad() - quad_lane() / 2 + parity;
        float even[4] = {};
        float odd[4] = {};
#pragma unroll
        for (int chunk = parity; chunk < 8; chunk += F::RUNS) {
            auto codes = [&](int pair) {
                return make_words([&](int i) { return F::codes(i % 2 ? lower : upper, chunk, pair + i / 2 * 2); });
            };
            const uint4 b = fed_chunk == chunk ? own : uint4{};
            Fp16::mma(even, codes(0), b.x, b.z);
            Fp16::mma(odd, codes(1), b.y, b.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const ScaleAndMinimum factor = F::factor(i < 2 ? upper : lower, 2 * parity + i % 2);
            sums[i] += factor.scale * (even[i] * F::EVEN_UNIT + odd[i] * F::ODD_UNIT);
            if constexpr (F::HAS_MINIMA) sums[i] -= factor.minimum * totals[i % 2];
        }
    }
}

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

// A lane's 8 of a block's 256 values of the token, which are zeros past its width.
template <class F>
struct GemvToken {
    uint4 values;

    static DEVICE int chunk() { return F::RUNS == 1 ? quad() : quad() ^ quad_lane() / 2; }
    static DEVICE int first_column() { return 32 * chunk() + 8 * quad_lane(); }
};

// `x` in the lanes that feed a chunk, and zeros in the others. The compiler's own way takes up to twice the
// instructions.
DEVICE uint4 only_if(bool feeds, uint4 x) {
    return make_words([&](int i) {
        u32 chosen;
        asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.u32 %0, %1, 0, p; }"
            : "=r"(chosen)
            : "r"(word(x, i)), "r"((u32)feeds));
        return chosen;
    });
}

// Adds a chunk's even pairs of 16 rows, times `b`, to one sum, and its odd pairs to another.
template <class F>
DEVICE void gemv_chunk(float (&even)[4], float (&odd)[4], const typename F::Raw& upper, const typename F::Raw& lower,
                       int chunk, uint4 b) {
    auto codes = [&](int pair) {
        return make_words([&](int i) { return F::codes(i % 2 ? lower : upper, chunk, pair + i / 2 * 2); });
    };
    Fp16::mma(even, codes(0), b.x, b.z);
    Fp16::mma(odd, codes(1), b.y, b.w);
}

// With one run in a chunk, chunk q takes column q.
template <class F>
DEVICE void gemv_whole_chunks(float (&sums)[4], const typename F::Raw& upper, const typename F::Raw& lower, uint4 x) {
    constexpr u32 ONES = 0x3c00 * BOTH;
    float totals[4] = {};
    float even[4] = {};
    float odd[4] = {};
    if constexpr (F::HAS_MINIMA) {
        Fp16::mma(totals, {ONES, ONES, ONES, ONES}, x.x, x.z);
        Fp16::mma(totals, {ONES, ONES, ONES, ONES}, x.y, x.w);
    }
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk++) gemv_chunk<F>(even, odd, upper, lower, chunk, only_if(quad() == chunk, x));
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const ScaleAndMinimum factor = F::factor(i < 2 ? upper : lower, i % 2);
        sums[i] += factor.scale * (even[i] * F::EVEN_UNIT + odd[i] * F::ODD_UNIT);
        if constexpr (F::HAS_MINIMA) sums[i] -= factor.minimum * totals[i % 2];
    }
}

// With two, the first run of chunk q takes column q, and its second takes column q ^ 1. The even chunks and the odd
// ones therefore have sums apart.
template <class F>
DEVICE void gemv_half_chunks(float (&sums)[4], const typename F::Raw& upper, const typename F::Raw& lower, uint4 x) {
    static_assert(!F::HAS_MINIMA && F::EVEN_UNIT == F::ODD_UNIT);
    float parts[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk++)
        gemv_chunk<F>(parts[chunk % 2], parts[chunk % 2], upper, lower, chunk,
                      only_if(GemvToken<F>::chunk() == chunk, x));
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const auto scale = [&](int parity) {
            return F::factor(i < 2 ? upper : lower, 2 * parity + (i % 2 ^ parity)).scale;
        };
        sums[i] += F::EVEN_UNIT * (scale(0) * parts[0][i] + scale(1) * parts[1][i]);
    }
}

// Adds the product of 16 rows to `sums`, whose columns are to be added up in the end.
template <class F>
DEVICE void gemv_block(float (&sums)[4], const typename F::Raw& upper, const typename F::Raw& lower, GemvToken<F> x) {
    if constexpr (F::RUNS == 1)
        gemv_whole_chunks<F>(sums, upper, lower, x.values);
    else
        gemv_half_chunks<F>(sums, upper, lower, x.values);
}

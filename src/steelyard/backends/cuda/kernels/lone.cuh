// A lone token's product with a block of 256 weights, without scaling each weight.
//
// One token leaves 7 of a tensor-core product's 8 columns free. So each chunk, which shares a scale, takes a
// column of its own, codes go in as they are, and the column's sum is scaled. A masked code is a subnormal half, 2^-24
// times its value or 2^-20 in an odd pair, and tensor cores multiply those exactly.
//
// A format supplies `codes`, a pair of them so masked, and `factors`, for the lane's two columns.
#pragma once
#include "formats.cuh"

template <class F> struct Lone : F {};
template <class F> constexpr bool LONE = false;
template <class F> constexpr bool LONE<Lone<F>> = true;

// Adds the product of 16 rows to `sums`, whose columns are to be added up in the end. Quad q feeds column q, so its
// `x` is chunk q of the token.
template <class F>
DEVICE void lone_product(float (&sums)[4], const typename F::Raw& upper, const typename F::Raw& lower, uint4 x) {
    constexpr u32 ONES = 0x3c00 * BOTH;
    float totals[4] = {}, even[4] = {}, odd[4] = {};
    Half::mma(totals, {ONES, ONES, ONES, ONES}, x.x, x.z);
    Half::mma(totals, {ONES, ONES, ONES, ONES}, x.y, x.w);
    UNROLL for (int chunk = 0; chunk < 8; chunk++) {
        auto codes = [&](int first_pair) {
            return four([&](int i) { return F::codes(i % 2 ? lower : upper, chunk, first_pair + i / 2 * 2); });
        };
        const uint4 b = quad() == chunk ? x : uint4{};
        Half::mma(even, codes(0), b.x, b.z);
        Half::mma(odd, codes(1), b.y, b.w);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const auto factors = F::factors(i < 2 ? upper : lower);
        sums[i] += Half::widen(factors.scales >> i % 2 * 16) * (even[i] * 0x1p24f + odd[i] * 0x1p20f);
        sums[i] -= Half::widen(factors.minima >> i % 2 * 16) * totals[i % 2];
    }
}

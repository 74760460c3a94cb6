// E2M1, the 4-bit float of MXFP4 and NVFP4, and their scales.
//
// A code is a sign and then three bits of magnitude. Under a half's sign, with those three at bits 9 to 11, it is a
// half of 2^-14 times its value. A lane's 8 codes of a chunk share a word, and pairs 0 and 1 lie in just that way in
// its odd and its even bytes. Pairs 2 and 3 fill the gaps: in each byte, bits 4 to 6 are the magnitude and bit 0 is the
// sign.
#pragma once
#include "common/half2.cuh"

struct E2M1 {
    static constexpr float UNIT = 0x1p14f;  // what `masked` divides by

    // Puts the stored nibble of the lane's weight i into its word.
    static DEVICE void put(u32& codes, int i, u32 nibble) {
        const u32 sign = nibble >> 3 & 1;
        const u32 magnitude = nibble & 7;
        const u32 byte = i < 4 ? sign << 7 | magnitude << 1 : magnitude << 4 | sign;
        codes |= byte << (i % 2 * 16 + (1 - i / 2 % 2) * 8);
    }
    // Pair p as halves, divided by UNIT. Tensor cores multiply them exactly, though 0.5 becomes subnormal.
    static DEVICE u32 masked(u32 codes, int p) {
        const u32 bytes = p < 2 ? codes : select_bits(0x80808080, codes << 7, codes >> 3);
        return bytes << p % 2 * 8 & 0x8e00 * BOTH;
    }
    // The word's values times `scale`, which is a pair of T.
    template <class T>
    static DEVICE uint4 scaled(u32 codes, u32 scale) {
        return make_words([&](int p) {
            const u32 pair = masked(codes, p);
            if (SAME<T, Fp16>) return hmul2(hmul2(pair, 0x7400 * BOTH), scale);
            // In BF16 the magnitude lies three bits lower, where it makes 2^-126 times the value.
            return bf16_mul2(bf16_mul2((pair | pair >> 3) & 0x81c0 * BOTH, 0x7e80 * BOTH), scale);
        });
    }
    static DEVICE Vec8 values(u32 codes, float scale) {
        return Vec8::unpack<Fp16>(scaled<Fp16>(codes, 0x3c00 * BOTH)).times(scale);
    }
};

// The value of the E8M0 code in byte i. The least, 2^-127, becomes zero, and NaN becomes infinity.
DEVICE float e8m0_value(u32 bytes, int i) { return __uint_as_float(__byte_perm(bytes, 0, 0x4440 + i) << 23); }

constexpr float E4M3_UNIT = 256;  // the two types' exponents differ by 8 in their bias

// Bytes 2i and 2i + 1, which are E4M3 codes without a sign, as halves of their values over E4M3_UNIT.
DEVICE u32 unsigned_e4m3_pair(u32 bytes, int i) { return __byte_perm(bytes, 0, i ? 0x4342 : 0x4140) << 7; }

// R4 and R8. Stored, for each group: a half scale, a half to add, and the codes; R4's as in Q4_0, 32 at a time.
#pragma once
#include "formats/gemv.cuh"

// A block is one rotation, of one group or two.
template <int BITS, int ROTATION>
struct Rotated : Quantized<Rotated<BITS, ROTATION>> {
    static constexpr int GROUP = ROTATION < 128 ? ROTATION : 128;
    static constexpr int GROUPS = ROTATION / GROUP;
    static constexpr int BLOCK = ROTATION;
    static constexpr int STRIDE = BITS == 4 || ROTATION == 256 ? 256 : 128;
    static constexpr int GROUP_BYTES = 4 + GROUP * BITS / 8;
    static constexpr int STORED_BYTES = GROUPS * GROUP_BYTES;
    static constexpr int WORDS = BLOCK * BITS / 128;  // of a lane's codes
    using Part = typename FieldOf<4 * WORDS>::Type;
    struct Raw {
        Part codes[(WORDS + 3) / 4];
        typename FieldOf<4 * GROUPS>::Type factors;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
#pragma unroll
        for (Part& part : raw.codes) cell.template field<4>(part);
        cell.template field<1>(raw.factors);
    }
    static DEVICE Raw from_stored(const u8* block) {
        Raw raw = {};
        u32* words = (u32*)raw.codes;
        u32 none = 0;
#pragma unroll
        for (int chunk = 0; chunk < BLOCK / 32; chunk++) {
            const u8* group = block + 32 * chunk / GROUP * GROUP_BYTES;
            const u8* codes = group + 4 + 32 * chunk % GROUP * BITS / 8;
            ((u32*)&raw.factors)[32 * chunk / GROUP] = stored_word(group);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                int column = 8 * quad_lane() + i;
                if constexpr (BITS == 8)
                    words[2 * chunk + i / 4] |= (u32)codes[column] << i % 4 * 8;
                else
                    Codes<0>::put(words[chunk], none, 0, i, codes[column % 16] >> column / 16 * 4 & 15);
            }
        }
        return raw;
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        auto codes = [&](int i) { return word(raw.codes[i / 4], i % 4); };
        u32 factors = word(raw.factors, 32 * chunk / GROUP);
        u32 scale = broadcast_half(factors, 0);
        return make_words([&](int p) {
            u32 pair =
                BITS == 8 ? byte_pair(codes(2 * chunk + p / 2), p % 2, 0) : Codes<0>::pair(codes(chunk), 0, 0, p, 0);
            return hfma2(pair, scale, broadcast_half(factors, 1));
        });
    }

    // For gemv.cuh, which takes R4<256> only.
    static DEVICE u32 codes(const Raw& raw, int chunk, int p) {
        return Codes<0>::masked(word(raw.codes[chunk / 4], chunk % 4), 0, 0, p);
    }
    static DEVICE ScalesAndMinima factors(const Raw& raw) {
        u32 factors = word(raw.factors, quad_lane() / 2);
        return {broadcast_half(factors, 0), broadcast_half(factors, 1) ^ 0x8000 * BOTH};
    }
};
template <int ROTATION>
using R4 = Rotated<4, ROTATION>;
template <int ROTATION>
using R8 = Rotated<8, ROTATION>;

// For a step of one token, whose operand is not rotated yet: the matmul does that as it reads it.
template <class F>
struct HadamardOnLoad : F {};
template <class F>
constexpr int HADAMARD_ON_LOAD = 0;
template <class F>
constexpr int HADAMARD_ON_LOAD<HadamardOnLoad<F>> = F::BLOCK;
template <class F>
constexpr bool IS_GEMV<HadamardOnLoad<F>> = IS_GEMV<F>;

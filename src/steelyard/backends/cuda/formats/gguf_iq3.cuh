// GGUF's IQ3_XXS and IQ3_S. See gguf_iq.cuh.
#pragma once
#include "formats/gemv.cuh"
#include "formats/gguf_iq.cuh"

// An entry has two pairs of magnitudes, in halves: the first at bits 6 to 10, and the second at 1 to 5. Their
// signs are put at bits 15 and 11, so a mask, or a shift and a mask, leaves a pair of tiny halves.
struct Iq3 {
    static constexpr u32 SIGN_ORDER = 0x40516273;

    template <u32 (&MAGNITUDE)(u32)>
    static constexpr u32 entry(u32 levels) {
        u32 fields = 0;
        for (int i = 0; i < 4; i++) fields |= MAGNITUDE(level_of(levels, i, 3)) << (i % 2 * 16 + (i < 2 ? 6 : 1));
        return fields;
    }
    // `entry_at` gives the entry of the first four weights, or of the second.
    template <class EntryAt>
    static DEVICE uint4 signed_magnitudes(EntryAt entry_at, u32 signs, int chunk) {
        return make_words([&](int p) {
            const u32 both = masked_or(signs << (chunk % 4 + p / 2 * 8), 0x8800 * BOTH, entry_at(p / 2));
            return p % 2 ? both << 4 & 0x83e0 * BOTH : both & 0x87c0 * BOTH;
        });
    }
    // A lane's 16 index bytes, where the block has eight for each chunk.
    static DEVICE uint4 gather_indices(const u8* indices) {
        auto at = [&](int i) { return indices[i / 2 * 8 + 2 * quad_lane() + i % 2]; };
        return make_words([&](int index) { return gather_bytes(4 * index, at); });
    }
};

// F supplies `unscaled`, a chunk's tiny halves, and `small_scales`. Times their units, those halves are sixteenths of
// the magnitudes, and a weight is half its magnitude times d and its odd factor.
template <class F>
struct Iq3Format : WithGrid<F> {
    static constexpr float EVEN_UNIT = 0x1p14f;
    static constexpr float ODD_UNIT = 0x1p15f;

    template <class Raw>
    static DEVICE u32 scales(const Raw& raw, int two_chunks) {
        return odd_multiples<4, 3>(F::small_scales(raw) >> 4 * two_chunks, raw.d);
    }
    template <class Raw>
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const uint4 pairs = F::unscaled(raw, chunk, grid);
        const u32 scale = broadcast_half(scales(raw, chunk / 2), chunk % 2);
        return make_words([&](int p) {
            const u32 unit = (p % 2 ? 0x7800 : 0x7400) * BOTH;
            return hmul2(hmul2(word(pairs, p), unit), scale);
        });
    }
};

// Stored: d, 64 indices, then for each chunk a word of signs and a scale.
struct IQ3_XXS : Iq3Format<IQ3_XXS> {
    static constexpr int STORED_BYTES = 98;
    struct Raw {
        uint4 indices;
        SignsAndScales rest;
        u16 d;
    };

    static constexpr u32 magnitude(u32 level) { return level == 7 ? 31 : 4 * level + 2; }
    using Entries = Grid<IQ3_XXS_GRID, Iq3::entry<magnitude>>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.indices);
        cell.template field<1>(raw.rest.shared);
        cell.template field<4>(raw.rest.own);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        const auto rest = SignsAndScales::from_stored<Iq3::SIGN_ORDER>(block + 66, 4);
        return {Iq3::gather_indices(block + 2), rest, stored_half(block)};
    }
    static DEVICE u32 small_scales(const Raw& raw) { return raw.rest.scales(); }
    static DEVICE uint4 unscaled(const Raw& raw, int chunk, const u32* grid) {
        auto entry_at = [&](int i) { return grid[index_of(word(raw.indices, chunk / 2), chunk % 2 * 2 + i)]; };
        return Iq3::signed_magnitudes(entry_at, raw.rest.signs(chunk), chunk);
    }
};

// Stored: d, 64 index bytes, their ninth bits, 32 bytes of signs, and a scale for each chunk. Here the ninth bits of
// lane t's word j of indices are at bit 2t + j % 2 of the same bytes of word j / 2.
struct IQ3_S : Iq3Format<IQ3_S> {
    static constexpr int STORED_BYTES = 110;
    struct Raw {
        uint4 indices;
        uint2 signs, ninths;
        u32 scales;
        u16 d;
    };

    static constexpr u32 magnitude(u32 level) { return 4 * level + 2; }
    using Entries = Grid<IQ3_S_GRID, Iq3::entry<magnitude>>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.indices);
        cell.template field<4>(raw.signs);
        cell.template field<1>(raw.ninths);
        cell.template field<1>(raw.scales);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        auto signs = [&](int first) {
            return gather_signs<Iq3::SIGN_ORDER>(first, [&](int chunk) { return block[74 + 4 * chunk + quad_lane()]; });
        };
        auto ninths = [&](int byte) {
            const u8* of_chunk = block + 66 + byte / 4 * 4 + byte % 4 / 2;
            return (of_chunk[0] >> byte % 2 & 0x55) | (of_chunk[2] >> byte % 2 & 0x55) << 1;
        };
        return {Iq3::gather_indices(block + 2),
                {signs(0), signs(4)},
                {gather_bytes(0, ninths), gather_bytes(4, ninths)},
                gather_scales([&](int chunk) { return block[106 + chunk / 2] >> chunk % 2 * 4; }),
                stored_half(block)};
    }
    static DEVICE u32 small_scales(const Raw& raw) { return raw.scales; }
    static DEVICE uint4 unscaled(const Raw& raw, int chunk, const u32* grid) {
        const u32 ninths = word(raw.ninths, chunk / 4) >> (2 * quad_lane() + chunk / 2 % 2) & 0x01010101;
        auto entry_at = [&](int i) {
            const int byte = chunk % 2 * 2 + i;
            return grid[index_of(word(raw.indices, chunk / 2), byte, ninths, byte)];
        };
        return Iq3::signed_magnitudes(entry_at, word(raw.signs, chunk / 4), chunk);
    }
};

template <class F>
struct Iq3Gemv : F {
    static constexpr int RUNS = 1;
    static constexpr bool HAS_MINIMA = false;

    static DEVICE u32 codes(const typename F::Raw& raw, int chunk, int p, const u32* grid = GRID_OF<F>.entries) {
        return word(F::unscaled(raw, chunk, grid), p);
    }
    static DEVICE ScaleAndMinimum factor(const typename F::Raw& raw, int run) {
        return {Fp16::widen(F::scales(raw, quad_lane()) >> 16 * run), 0};
    }
};
template <>
struct Gemv<IQ3_XXS> : Iq3Gemv<IQ3_XXS> {};
template <>
struct Gemv<IQ3_S> : Iq3Gemv<IQ3_S> {};

// GGUF's IQ2_XXS, IQ2_XS and IQ2_S. See gguf_iq.cuh.
#pragma once
#include "formats/gguf_iq.cuh"

// An entry has a nibble for each weight, in order. With the sign above its level, a nibble selects a byte.
struct Iq2 {
    static constexpr u32 SIGN_ORDER = 0x76543210;

    static constexpr u32 entry(u32 levels) {
        u32 nibbles = 0;
        for (int i = 0; i < 8; i++) nibbles |= level_of(levels, i, 2) << 4 * i;
        return nibbles;
    }
    static DEVICE uint4 weights(u32 entry, u32 signs, int chunk, u32 scale) {
        // The magnitudes are 8, 25 and 43 eighths, and the bytes are biased by 64. An eighth is the last bit of 128.
        constexpr u32 POSITIVE = 0x404040 + (8 | 25 << 8 | 43 << 16);
        constexpr u32 NEGATIVE = 0x404040 - (8 | 25 << 8 | 43 << 16);
        const u32 selectors = masked_or(chunk % 4 ? signs << (chunk % 4 - 1) : signs >> 1, 0x44444444, entry);
        return make_words([&](int p) {
            const u32 bytes = select_bytes(POSITIVE, NEGATIVE, selectors >> p / 2 * 16);
            return hmul2(hsub2(__byte_perm(bytes, 0x58, p % 2 ? 0x4342 : 0x4140), 0x5840 * BOTH), scale);
        });
    }
};

// Stored: d, then for each chunk 4 indices, and a word of signs and a scale.
struct IQ2_XXS : WithGrid<IQ2_XXS> {
    static constexpr int STORED_BYTES = 66;
    struct Raw {
        uint2 indices;
        SignsAndScales rest;
        u16 d;
    };

    using Entries = Grid<IQ2_XXS_GRID, Iq2::entry>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<1>(raw.rest.shared);
        cell.template field<4>(raw.indices);
        cell.template field<4>(raw.rest.own);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        const auto rest = SignsAndScales::from_stored<Iq2::SIGN_ORDER>(block + 6, 8);
        return {gather_indices(block + 2, 8), rest, stored_half(block)};
    }
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const u32 entry = grid[index_of(word(raw.indices, chunk / 4), chunk % 4)];
        return Iq2::weights(entry, raw.rest.signs(chunk), chunk, chunk_scale(raw.rest.scales(), chunk, raw.d));
    }
};

// The scales that this half of a quad uses, where each chunk has a byte of two.
DEVICE u32 gather_half_chunk_scales(const u8* bytes) {
    return gather_scales([&](int chunk) { return bytes[chunk] >> quad_lane() / 2 * 4; });
}

// Stored: d, 16 bits for each 8 weights (an index of 9, then 7 signs), and a scale for each 16.
// Here a lane has two words of index bytes, and two of signs whose top nibbles hold the ninth bits.
struct IQ2_XS : WithGrid<IQ2_XS> {
    static constexpr int STORED_BYTES = 74;
    struct Raw {
        uint4 codes;
        u32 scales;
        u16 d;
    };

    using Entries = Grid<IQ2_XS_GRID, Iq2::entry>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.codes);
        cell.template field<2>(raw.scales);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        auto code = [&](int chunk) { return (u32)stored_half(block + 2 + 8 * chunk + 2 * quad_lane()); };
        auto signs = [&](int first) {
            u32 ninths = 0;
            for (int i = 0; i < 4; i++) ninths |= (code(first + i) >> 8 & 1) << (28 + i);
            auto of_chunk = [&](int chunk) { return code(chunk) >> 9; };
            return ninths | gather_signs<Iq2::SIGN_ORDER>(first, of_chunk);
        };
        const uint4 codes = {gather_bytes(0, code), gather_bytes(4, code), signs(0), signs(4)};
        return {codes, gather_half_chunk_scales(block + 66), stored_half(block)};
    }
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const u32 signs = word(raw.codes, 2 + chunk / 4);
        const u32 ninths = (signs >> 28) * 0x00204081 & 0x01010101;  // one in each byte
        const u32 entry = grid[index_of(word(raw.codes, chunk / 4), chunk % 4, ninths, chunk % 4)];
        return Iq2::weights(entry, with_parity(signs), chunk, chunk_scale(raw.scales, chunk, raw.d));
    }
};

// Stored: d, 32 index bytes, 32 bytes of signs, a byte for each chunk with two more bits of each index, and a scale for
// each 16 weights. Here a lane has two words of index bytes and two of signs.
struct IQ2_S : WithGrid<IQ2_S> {
    static constexpr int STORED_BYTES = 82;
    struct Raw {
        uint4 codes;
        uint2 high;
        u32 scales;
        u16 d;
    };

    using Entries = Grid<IQ2_S_GRID, Iq2::entry>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.codes);
        cell.template field<1>(raw.high);
        cell.template field<2>(raw.scales);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        auto signs = [&](int first) {
            return gather_signs<Iq2::SIGN_ORDER>(first, [&](int chunk) { return block[34 + 4 * chunk + quad_lane()]; });
        };
        const uint2 indices = gather_indices(block + 2, 4);
        return {{indices.x, indices.y, signs(0), signs(4)},
                {stored_word(block + 66), stored_word(block + 70)},
                gather_half_chunk_scales(block + 74),
                stored_half(block)};
    }
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const u32 high = word(raw.high, chunk / 4) >> 2 * quad_lane() & 0x03030303;
        const u32 entry = grid[index_of(word(raw.codes, chunk / 4), chunk % 4, high, chunk % 4)];
        return Iq2::weights(entry, word(raw.codes, 2 + chunk / 4), chunk, chunk_scale(raw.scales, chunk, raw.d));
    }
};

// GGUF's IQ1_S and IQ1_M. See gguf_iq.cuh.
#pragma once
#include "formats/gguf_iq.cuh"

// The levels are -1, 0 and 1, shifted up or down by an eighth. An entry is laid out as a lane's 4-bit codes are.
struct Iq1 {
    static constexpr u32 entry(u32 levels) {
        u32 nibbles = 0;
        for (int i = 0; i < 8; i++) nibbles |= level_of(levels, i, 2) << (i / 2 * 4 + i % 2 * 16);
        return nibbles;
    }
    // The last three have a half for each of two chunks: the indices' upper bits and the small scales in their lowest
    // three bits, and the shifts' signs in their highest.
    static DEVICE uint4 weights(const u32* grid, uint2 indices, int chunk, u32 d, u32 high, u32 small, u32 signs) {
        constexpr u32 EIGHTH = 0x3000 * BOTH;
        const u32 entry = grid[index_of(word(indices, chunk / 4), chunk % 4, high & 7 * BOTH, chunk % 2 * 2)];
        const u32 scales = odd_multiples<3>(small, d);
        const u32 scale = broadcast_half(scales, chunk % 2);
        const u32 shift = broadcast_half(hmul2(scales, masked_or(signs, 0x8000 * BOTH, EIGHTH)), chunk % 2);
        return make_words([&](int p) { return hfma2(Codes<0>::pair(entry, 0, 0, p, 1), scale, shift); });
    }
};

// Stored: d, 32 index bytes, then 16 bits for each chunk: 3 more for each index, a 3-bit scale, and the shift's sign.
struct IQ1_S : WithGrid<IQ1_S> {
    static constexpr int STORED_BYTES = 50;
    struct Raw {
        uint4 fields;
        uint2 indices;
        u16 d;
    };

    using Entries = Grid<IQ1_S_GRID, Iq1::entry>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<1>(raw.fields);
        cell.template field<4>(raw.indices);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        const uint4 fields = make_words([&](int i) { return stored_word(block + 34 + 4 * i); });
        return {fields, gather_indices(block + 2, 4), stored_half(block)};
    }
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const u32 fields = word(raw.fields, chunk / 2);
        return Iq1::weights(grid, raw.indices, chunk, raw.d, fields >> 3 * quad_lane(), fields >> 12, fields);
    }
};

// Stored: 32 index bytes; a nibble for each, with 3 more bits and its shift's sign; then four times 16 bits, each with
// 3-bit scales for 4 half chunks and a nibble of d. Here a lane's nibbles lie as small scales do, and each half of a
// quad has a word with 12 bits of scales for the even chunks, 12 for the odd ones, and a byte of d.
struct IQ1_M : WithGrid<IQ1_M> {
    static constexpr int STORED_BYTES = 56;
    struct Raw {
        uint2 indices, scales;
        u32 nibbles;
    };

    using Entries = Grid<IQ1_S_GRID, Iq1::entry>;
    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.indices);
        cell.template field<1>(raw.scales);
        cell.template field<4>(raw.nibbles);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        auto scales = [&](int half) {
            u32 bits = (block[49 + 4 * half] >> 4 | (block[51 + 4 * half] & 0xf0)) << 24;
            for (int chunk = 0; chunk < 8; chunk++) {
                const u32 scale = stored_half(block + 48 + chunk / 2 * 2) >> 3 * (chunk % 2 * 2 + half) & 7;
                bits |= scale << (chunk / 2 * 3 + chunk % 2 * 12);
            }
            return bits;
        };
        auto nibble = [&](int chunk) { return block[32 + 2 * chunk + quad_lane() / 2] >> quad_lane() % 2 * 4; };
        return {gather_indices(block, 4), {scales(0), scales(1)}, gather_scales(nibble)};
    }
    static DEVICE uint4 looked_up(const Raw& raw, int chunk, const u32* grid) {
        const u32 d = __byte_perm(raw.scales.x, raw.scales.y, 0x73);
        const u32 own = word(raw.scales, quad_lane() / 2);
        const u32 small = select_bits(0xffff, own, own << 4) >> chunk / 2 * 3;
        const int shift = chunk / 2 * 4;
        return Iq1::weights(grid, raw.indices, chunk, d, raw.nibbles >> shift, small, raw.nibbles << (12 - shift));
    }
};

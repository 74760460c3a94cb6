// GGUF's IQ1, IQ2 and IQ3. A lane's 8 weights of a chunk are one entry of a grid, or in IQ3 two, and a weight is its
// level's magnitude, with a sign, times the half d and an odd factor for its chunk or half chunk.
//
// Each `from_stored` is a template only so that the many kernels that do not call it need not compile it.
#pragma once
#include "formats/gemv.cuh"
#include "formats/grid.cuh"

// A word of small scales has chunk c's at this bit, so that a shift brings two chunks' to the halves of a pair.
DEVICE int bit_of_scale(int chunk) { return chunk / 2 * 4 + chunk % 2 * 16; }

// The word of the 4-bit scales that `of_chunk` gives.
template <class OfChunk>
DEVICE u32 gather_scales(OfChunk of_chunk) {
    u32 scales = 0;
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk++) scales |= (of_chunk(chunk) & 15u) << bit_of_scale(chunk);
    return scales;
}

// d * (2n + 1) * 2^SHIFT, for the number n in the low BITS of each half of `pair`.
template <int BITS, int SHIFT = 0>
DEVICE u32 odd_multiples(u32 pair, u32 d) {
    constexpr u32 POWER = (SHIFT << 10) * BOTH;
    constexpr u32 TWO = 0x4000 * BOTH;
    constexpr u32 MINUS_2047 = 0xe7ff * BOTH;
    const u32 plus_1024 = masked_or(pair, ((1 << BITS) - 1) * BOTH, PAIR_1024);
    return hmul2(hfma2(plus_1024, TWO + POWER, MINUS_2047 + POWER), broadcast_half(d, 0));
}

// A chunk's scale, twice, from a word of 4-bit ones.
DEVICE u32 chunk_scale(u32 scales, int chunk, u32 d) {
    return broadcast_half(odd_multiples<4>(scales >> chunk / 2 * 4, d), chunk % 2);
}

// The word of the bytes that `at` gives for `first` and the three after it.
template <class At>
DEVICE u32 gather_bytes(int first, At at) {
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) bytes |= (at(first + i) & 255u) << 8 * i;
    return bytes;
}

// A lane's index bytes, where the block has four for each chunk, `pitch` apart from one chunk to the next.
DEVICE uint2 gather_indices(const u8* indices, int pitch) {
    auto of_chunk = [&](int chunk) { return indices[pitch * chunk + quad_lane()]; };
    return {gather_bytes(0, of_chunk), gather_bytes(4, of_chunk)};
}

// Signs. A word holds a lane's for four chunks: each weight has a nibble, which ORDER names, with the first chunk's
// sign in its top bit. `of_chunk` gives a chunk's 8 signs as they are stored.
template <u32 ORDER, class OfChunk>
DEVICE u32 gather_signs(int first_chunk, OfChunk of_chunk) {
    u32 signs = 0;
#pragma unroll
    for (int chunk = 0; chunk < 4; chunk++) {
        const u32 stored = of_chunk(first_chunk + chunk);
#pragma unroll
        for (int i = 0; i < 8; i++) signs |= (stored >> i & 1) << (4 * (ORDER >> 4 * i & 7) + 3 - chunk);
    }
    return signs;
}

// Some formats store 7 signs, because an even number of the 8 are negative.
DEVICE u32 all_eight(u32 stored) { return (stored & 127) | (__popc(stored & 127) & 1) << 7; }

// Here those leave out the top nibble of a word of signs, and this puts it back in place of whatever is there.
DEVICE u32 with_parity(u32 signs) {
    u32 parities = signs << 4;
    parities ^= parities << 4;
    parities ^= parities << 8;
    parities ^= parities << 16;
    return select_bits(0xf0000000, parities, signs);
}

// The signs and scales of IQ2_XXS and IQ3_XXS, which store a word for each chunk: 7 signs for each lane, and a scale.
// Here a lane has a word of signs whose top nibble is a part of its second. The rest of that is its byte of three
// words that the quad shares, and a fourth has the scales.
struct SignsAndScales {
    u32 own;
    uint4 shared;

    template <u32 ORDER>
    static DEVICE SignsAndScales from_stored(const u8* words, int pitch) {
        auto signs = [&](int lane, int first_chunk) {
            return gather_signs<ORDER>(
                first_chunk, [&](int chunk) { return all_eight(stored_word(words + pitch * chunk) >> 7 * lane); });
        };
        auto byte_of_each = [&](int byte) {
            return gather_bytes(0, [&](int lane) { return signs(lane, 4) >> 8 * byte; });
        };
        const u32 scales = gather_scales([&](int chunk) { return words[pitch * chunk + 3] >> 4; });
        const u32 own = select_bits(0xf0000000, signs(quad_lane(), 4) << 4, signs(quad_lane(), 0));
        return {own, {byte_of_each(0), byte_of_each(1), byte_of_each(2), scales}};
    }
    DEVICE u32 signs(int chunk) const {
        if (chunk < 4) return with_parity(own);
        const u32 low = select_bytes(shared.x, shared.y, 0x40 + 0x11 * quad_lane());
        const u32 three = select_bytes(low, shared.z, 0x410 + 0x100 * quad_lane());
        return with_parity(select_bits(0xffffff, three, own >> 4));
    }
    DEVICE u32 scales() const { return shared.w; }
};

// IQ2. An entry has a nibble for each weight, in order. With the sign above its level, a nibble selects a byte.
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

// IQ3. An entry has two pairs of magnitudes, in halves: the first at bits 6 to 10, and the second at 1 to 5. Their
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

// IQ1. The levels are -1, 0 and 1, shifted up or down by an eighth. An entry is laid out as a lane's 4-bit codes are.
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

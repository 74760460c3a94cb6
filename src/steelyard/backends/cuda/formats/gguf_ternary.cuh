// GGUF's formats for models that were trained with ternary or binary weights. A block has one scale, the half d.
//
// As in gguf_iq.cuh, each `from_stored` is a template only to spare other kernels its compilation.
#pragma once
#include "formats/gguf.cuh"

// Stored: bit pairs as in Q2_K, each one more than its weight, and d.
struct TQ2_0 : Quantized<TQ2_0> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 66;
    struct Raw {
        uint4 codes;
        u16 d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.codes);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        return {stored_bit_pairs(block), stored_half(block + 64)};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        const u32 codes = word(raw.codes, chunk / 2) >> chunk % 2 * 8;
        return make_words([&](int p) { return hmul2(bit_field_pair(codes, 2 * p, 2, 1), broadcast_half(raw.d, 0)); });
    }
};

// Stored: 52 bytes, then d. A byte is a fraction of 256, and its first five ternary digits are each one more than a
// weight. The first 32 bytes give their first digits, then their second, and so on; so do the next 16, and the last 4.
// Here a lane has 13 such bytes of its own. Two bytes 16 bits apart make five pairs, and the last byte makes two.
struct TQ1_0 : Quantized<TQ1_0> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 54;
    static constexpr int PAIRS_IN_WORDS = 30;
    struct Raw {
        uint2 first;
        u32 third, last_bytes;  // the last byte of each lane
        u16 d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.first);
        cell.template field<4>(raw.third);
        cell.template field<1>(raw.last_bytes);
        cell.template field<1>(raw.d);
    }
    static DEVICE u32 stored_digit(const u8* block, int column) {
        const int start = column < 160 ? 0 : column < 240 ? 160 : 240;
        const int bytes = column < 160 ? 32 : column < 240 ? 16 : 4;
        u8 fraction = block[start / 5 + (column - start) % bytes];
        for (int place = (column - start) / bytes; place; place--) fraction *= 3;
        return fraction * 3 >> 8;
    }
    // The byte whose digits are the weights that `place_of` gives, among the 64 of a lane.
    template <class PlaceOf>
    static DEVICE u32 fraction_of(const u8* block, int lane, PlaceOf place_of) {
        u32 number = 0;
        for (int digit = 0; digit < 5; digit++) {
            const int place = place_of(digit);
            number = 3 * number + stored_digit(block, place / 8 * 32 + 8 * lane + place % 8);
        }
        return (number * 256 + 242) / 243;
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        auto own_word = [&](int index) {
            u32 bytes = 0;
#pragma unroll 1
            for (int byte = 0; byte < 4; byte++) {
                auto place_of = [&](int digit) { return 2 * (10 * index + byte % 2 * 5 + digit) + byte / 2; };
                bytes |= fraction_of(block, quad_lane(), place_of) << 8 * byte;
            }
            return bytes;
        };
        u32 last_bytes = 0;
#pragma unroll 1
        for (int lane = 0; lane < 4; lane++) {
            auto place_of = [](int digit) { return 2 * (PAIRS_IN_WORDS + digit % 2) + digit / 2 % 2; };
            last_bytes |= fraction_of(block, lane, place_of) << 8 * lane;
        }
        return {{own_word(0), own_word(1)}, own_word(2), last_bytes, stored_half(block + 52)};
    }
    // The two fractions, in the even bytes, whose first digits are one of the lane's 32 pairs.
    static DEVICE u32 fractions(const Raw& raw, int pair) {
        const u32 bytes = pair < 20 ? word(raw.first, pair / 10) : raw.third;
        const u32 last = raw.last_bytes >> 8 * quad_lane() & 255;
        u32 both = pair < PAIRS_IN_WORDS ? __byte_perm(bytes, 0, pair / 5 % 2 ? 0x4341 : 0x4240)
                                         : last * (1 + (9 << 16)) & 255 * BOTH;
#pragma unroll
        for (int digit = 0; digit < 4; digit++) both = digit < pair % 5 ? both * 3 & 255 * BOTH : both;
        return both;
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        return make_words([&](int p) {
            return hmul2(bit_field_pair(fractions(raw, 4 * chunk + p) * 3, 8, 2, 1), broadcast_half(raw.d, 0));
        });
    }
};

// Stored: d, then a bit for each of 128 weights, which is set where it has d's sign. Here it is set for the other
// sign, and a lane's pair n is at bits 15 - n and 31 - n.
struct Q1_0 : Quantized<Q1_0> {
    static constexpr int BLOCK = 128;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 18;
    struct Raw {
        u32 signs;
        u16 d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.signs);
        cell.template field<1>(raw.d);
    }
    template <class Byte>
    static DEVICE Raw from_stored(const Byte* block) {
        u32 signs = 0;
        for (int i = 0; i < 32; i++)
            signs |= (~block[2 + i / 8 * 4 + quad_lane()] >> i % 8 & 1u) << (15 - i / 2 + i % 2 * 16);
        return {signs, stored_half(block)};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        const u32 d = broadcast_half(raw.d, 0);
        return make_words([&](int p) { return d ^ (raw.signs << (4 * chunk + p) & 0x8000 * BOTH); });
    }
};

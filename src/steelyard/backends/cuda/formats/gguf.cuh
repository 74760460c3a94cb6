// GGUF's quantized formats.
#pragma once
#include "formats/layout.cuh"

// Stored, for each chunk: a half scale, 32 signed bytes. Here the bytes are biased by 128, and a cell joins CHUNKS.
template <int CHUNKS>
struct Q8_0 : Quantized<Q8_0<CHUNKS>> {
    static constexpr int BLOCK = 32 * CHUNKS;
    static constexpr int STRIDE = 128;
    static constexpr int STORED_BYTES = 34 * CHUNKS;
    struct Raw {
        LaneWords<2 * CHUNKS> codes;
        ByteField<2 * CHUNKS> scales;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        raw.codes.fields(cell);
        cell.template field<1>(raw.scales.bits);
    }
    static DEVICE Raw from_stored(const u8* blocks) {
        Raw raw = {};
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            const u8* block = blocks + i / 2 * 34;
            raw.codes[i] = stored_word(block + 2 + 8 * quad_lane() + i % 2 * 4) ^ 0x80808080;
            raw.scales.put(i, block[i % 2]);
        }
        return raw;
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        u32 scale = broadcast_half(raw.scales.word_of(2 * chunk), chunk % 2);
        return make_words([&](int p) { return hmul2(byte_pair(raw.codes[2 * chunk + p / 2], p % 2, 128), scale); });
    }
};

// Q4_K and Q5_K. Stored: halves d and dmin, a 6-bit scale and minimum for each chunk in 12 bytes, (32 bytes
// with chunk c's fifth bits in bit c,) then 4 runs of 32 bytes that each hold two chunks' nibbles.
template <int HIGH>
struct ScaledNibbles : Quantized<ScaledNibbles<HIGH>> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 144 + 32 * HIGH;
    struct Raw {
        uint4 low[2];
        uint2 high;
        uint4 head;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.low[0]);
        cell.template field<4>(raw.low[1]);
        if (HIGH) cell.template field<4>(raw.high);
        cell.template field<1>(raw.head);
    }
    static DEVICE Raw from_stored(const u8* block) {
        u32 low[8] = {};
        u32 high[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < 8; chunk++) {
            for (int i = 0; i < 8; i++) {
                int column = 8 * quad_lane() + i;
                u32 code = block[16 + 32 * HIGH + chunk / 2 * 32 + column] >> chunk % 2 * 4 & 15;
                if (HIGH) code |= (block[16 + column] >> chunk & 1) << 4;
                Codes<HIGH>::put(low[chunk], high[chunk / 4], chunk, i, code);
            }
        }
        uint4 head = make_words([&](int i) { return stored_word(block + 4 * i); });
        return {{{low[0], low[1], low[2], low[3]}, {low[4], low[5], low[6], low[7]}}, {high[0], high[1]}, head};
    }
    // Chunks 0 to 3 keep six bits in `low_six`; 4 to 7 keep four in `shared`, and two in the top of `low_six`.
    static DEVICE ScalesAndMinima of_two_chunks(const Raw& raw, int which) {
        auto scaled = [&](u32 low_six, u32 shared, u32 scale) {
            u32 bytes = which < 2 ? low_six & 0x3f3f3f3f : (shared & 0x0f0f0f0f) | (low_six >> 2 & 0x30303030);
            return hmul2(byte_pair(bytes, which % 2, 0), scale);
        };
        const uint4 head = raw.head;
        return {scaled(head.y, head.w, broadcast_half(head.x, 0)),
                scaled(head.z, head.w >> 4, broadcast_half(head.x, 1))};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        const auto both = of_two_chunks(raw, chunk / 2);
        u32 scale = broadcast_half(both.scales, chunk % 2);
        u32 minimum = broadcast_half(both.minima, chunk % 2);
        u32 low = word(raw.low[chunk / 4], chunk % 4);
        u32 high = HIGH ? word(raw.high, chunk / 4) : 0;
        return make_words([&](int p) { return hfms2(Codes<HIGH>::pair(low, high, chunk, p, 0), scale, minimum); });
    }

    // For gemv.cuh.
    static DEVICE u32 codes(const Raw& raw, int chunk, int p) {
        return Codes<HIGH>::masked(word(raw.low[chunk / 4], chunk % 4), HIGH ? word(raw.high, chunk / 4) : 0, chunk, p);
    }
    static DEVICE ScalesAndMinima factors(const Raw& raw) { return of_two_chunks(raw, quad_lane()); }
};
using Q4_K = ScaledNibbles<0>;
using Q5_K = ScaledNibbles<1>;

// Stored, for each half block: 64 bytes of nibbles and 32 of bit pairs; then a signed scale for each 16
// weights, and the half d. Here each half of a quad gets the 8 scales that it uses, biased by 128.
struct Q6_K : Quantized<Q6_K> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 210;
    struct Raw {
        uint4 low[2], high;
        uint2 scales;
        u16 d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.low[0]);
        cell.template field<4>(raw.low[1]);
        cell.template field<4>(raw.high);
        cell.template field<2>(raw.scales);
        cell.template field<1>(raw.d);
    }
    static DEVICE Raw from_stored(const u8* block) {
        u32 low[8] = {};
        u32 high[4] = {};
        u32 scales[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < 8; chunk++) {
            for (int i = 0; i < 8; i++) {
                int column = 8 * quad_lane() + i;
                u32 code = block[chunk / 4 * 64 + chunk % 2 * 32 + column] >> chunk % 4 / 2 * 4 & 15;
                code |= (block[128 + chunk / 4 * 32 + column] >> chunk % 4 * 2 & 3) << 4;
                Codes<2>::put(low[chunk], high[chunk / 2], chunk, i, code);
            }
            scales[chunk / 4] |= (block[192 + 2 * chunk + quad_lane() / 2] ^ 0x80u) << chunk % 4 * 8;
        }
        return {{{low[0], low[1], low[2], low[3]}, {low[4], low[5], low[6], low[7]}},
                {high[0], high[1], high[2], high[3]},
                {scales[0], scales[1]},
                stored_half(block + 208)};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        u32 scales = byte_pair(chunk < 4 ? raw.scales.x : raw.scales.y, chunk / 2 % 2, 128);
        u32 scale = broadcast_half(hmul2(scales, broadcast_half(raw.d, 0)), chunk % 2);
        u32 low = word(raw.low[chunk / 4], chunk % 4);
        u32 high = word(raw.high, chunk / 2);
        return make_words([&](int p) { return hmul2(Codes<2>::pair(low, high, chunk, p, 32), scale); });
    }
};

// Q2_K and Q3_K store, for each half block, 32 bytes whose bit pair j belongs to chunk j. Here a lane has a word
// for each two chunks, in which a pair of weights is at bits 2n and 16 + 2n.
DEVICE uint4 stored_bit_pairs(const u8* stored) {
    return make_words([&](int index) {
        u32 bits = 0;
        for (int i = 0; i < 16; i++) {
            int chunk = 2 * index + i / 8;
            u32 code = stored[chunk / 4 * 32 + 8 * quad_lane() + i % 8] >> chunk % 4 * 2 & 3;
            bits |= code << (i / 2 * 2 + i % 2 * 16);
        }
        return bits;
    });
}

DEVICE u32 bit_pairs_plus_1024(const uint4& words, int chunk, int p) {
    return masked_or(word(words, chunk / 2) >> (chunk % 2 * 8 + 2 * p), 3 * BOTH, PAIR_1024);
}

// Stored: for each 16 weights a byte with a scale and above it a minimum; the codes; halves d and dmin.
struct Q2_K : Quantized<Q2_K> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 84;
    struct Raw {
        uint4 codes;
        uint2 scales;
        u32 factors;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.codes);
        cell.template field<2>(raw.scales);
        cell.template field<1>(raw.factors);
    }
    static DEVICE Raw from_stored(const u8* block) {
        u32 scales[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < 8; chunk++)
            scales[chunk / 4] |= (u32)block[2 * chunk + quad_lane() / 2] << chunk % 4 * 8;
        return {stored_bit_pairs(block + 16), {scales[0], scales[1]}, stored_word(block + 80)};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        u32 byte = (chunk < 4 ? raw.scales.x : raw.scales.y) >> chunk % 4 * 8;
        u32 both = hmul2(hsub2((byte & 15) | (byte & 0xf0) << 12 | PAIR_1024, PAIR_1024), raw.factors);
        return make_words([&](int p) {
            u32 codes = hsub2(bit_pairs_plus_1024(raw.codes, chunk, p), PAIR_1024);
            return hfms2(codes, broadcast_half(both, 0), broadcast_half(both, 1));
        });
    }
};

// The half in the low bits of `d`, times a chunk's scale less 32, twice.
DEVICE u32 six_bit_scale(u32 nibbles, u32 tops, int chunk, u32 d) {
    u32 scale = (nibbles >> 4 * chunk & 15) | (tops >> 2 * chunk & 3) << 4;
    return hmul2(hsub2(scale * BOTH + PAIR_1024, PAIR_1024 + 32 * BOTH), broadcast_half(d, 0));
}

// Stored: 32 bytes with chunk c's third bits in bit c; the codes; a 6-bit scale for each 16 weights; the half d.
// Here each half of a quad gets the nibbles and the bit pairs of the 8 scales that it uses.
struct Q3_K : Quantized<Q3_K> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 110;
    struct Raw {
        uint4 low;
        uint2 high;
        u32 nibbles;
        u16 tops, d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.low);
        cell.template field<4>(raw.high);
        cell.template field<2>(raw.nibbles);
        cell.template field<2>(raw.tops);
        cell.template field<1>(raw.d);
    }
    static DEVICE Raw from_stored(const u8* block) {
        u32 high[2] = {};
        u32 nibbles = 0;
        u32 tops = 0;
#pragma unroll
        for (int chunk = 0; chunk < 8; chunk++) {
            for (int i = 0; i < 8; i++)
                high[chunk / 4] |= (block[8 * quad_lane() + i] >> chunk & 1u) << (chunk % 4 * 4 + i / 2 + i % 2 * 16);
            int run = 2 * chunk + quad_lane() / 2;
            nibbles |= (block[96 + run % 8] >> run / 8 * 4 & 15u) << 4 * chunk;
            tops |= (block[104 + run % 4] >> run / 4 * 2 & 3u) << 2 * chunk;
        }
        return {stored_bit_pairs(block + 32), {high[0], high[1]}, nibbles, (u16)tops, stored_half(block + 108)};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        u32 scale = six_bit_scale(raw.nibbles, raw.tops, chunk, raw.d);
        u32 high = chunk < 4 ? raw.high.x : raw.high.y;
        return make_words([&](int p) {
            u32 third = high >> (chunk % 4 * 4 + p) << 2;
            u32 codes = masked_or(third, 4 * BOTH, bit_pairs_plus_1024(raw.low, chunk, p));
            return hmul2(hsub2(codes, PAIR_1024 + 4 * BOTH), scale);
        });
    }
};

// IQ4_NL and IQ4_XS store a chunk as Q4_0 does, and a nibble stands for an entry of a table.
// Here a lane's nibbles are in order.
DEVICE u32 stored_indices(const u8* chunk) {
    u32 indices = 0;
    for (int i = 0; i < 8; i++) indices |= (chunk[quad_lane() % 2 * 8 + i] >> quad_lane() / 2 * 4 & 15u) << 4 * i;
    return indices;
}

DEVICE uint4 looked_up(u32 indices, u32 scale) {
    return make_words([&](int p) {
        u32 nibbles = indices >> p / 2 * 16;  // the entries are biased by 128
        u32 lower = __byte_perm(0x3f2d1801, 0x766a5d4f, nibbles & 0x7777);
        u32 upper = __byte_perm(0xa6998d81, 0xf1d9c5b5, nibbles & 0x7777);
        return hmul2(byte_pair(__byte_perm(lower, upper, 0x3210 | (nibbles >> 1 & 0x4444)), p % 2, 128), scale);
    });
}

template <int CHUNKS>
struct IQ4_NL : Quantized<IQ4_NL<CHUNKS>> {
    static constexpr int BLOCK = 32 * CHUNKS;
    static constexpr int STRIDE = CHUNKS == 1 ? 128 : 256;
    static constexpr int STORED_BYTES = 18 * CHUNKS;
    struct Raw {
        LaneWords<CHUNKS> indices;
        ByteField<2 * CHUNKS> scales;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        raw.indices.fields(cell);
        cell.template field<1>(raw.scales.bits);
    }
    static DEVICE Raw from_stored(const u8* blocks) {
        Raw raw = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            raw.indices[chunk] = stored_indices(blocks + 18 * chunk + 2);
            for (int i = 0; i < 2; i++) raw.scales.put(2 * chunk + i, blocks[18 * chunk + i]);
        }
        return raw;
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        return looked_up(raw.indices[chunk], broadcast_half(raw.scales.word_of(2 * chunk), chunk % 2));
    }
};

// Stored: the half d, the bit pairs and then the nibbles of a 6-bit scale for each chunk, and the chunks.
struct IQ4_XS : Quantized<IQ4_XS> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int STORED_BYTES = 136;
    struct Raw {
        uint4 indices[2];
        uint2 head;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.template field<4>(raw.indices[0]);
        cell.template field<4>(raw.indices[1]);
        cell.template field<1>(raw.head);
    }
    static DEVICE Raw from_stored(const u8* block) {
        auto half = [&](int at) {
            return make_words([&](int i) { return stored_indices(block + 8 + 16 * (at + i)); });
        };
        return {{half(0), half(4)}, {stored_word(block), stored_word(block + 4)}};
    }
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        u32 scale = six_bit_scale(raw.head.y, raw.head.x >> 16, chunk, raw.head.x);
        return looked_up(word(raw.indices[chunk / 4], chunk % 4), scale);
    }
};

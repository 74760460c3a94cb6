// The scales, indices and signs that GGUF's IQ1, IQ2 and IQ3 share. A lane's 8 weights of a chunk are one entry of a
// grid, or in IQ3 two, and a weight is its level's magnitude, with a sign, times the half d and an odd factor for its
// chunk or half chunk.
//
// Each format's `from_stored` is a template only so that the many kernels that do not call it need not compile it.
#pragma once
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

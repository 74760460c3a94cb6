// One decoder for each block format. `FORMAT` names the one that is compiled.
//
// A weight is scale * level + offset, where its level is a signed byte. A decoder gives the scales and offsets of a
// group of 32 weights, from the side fields of its block, which are as GGUF stores them. A code is its own level unless
// the decoder has `to_levels`.
#pragma once
#include "common/primitives.slang"

// For a group's first 16 weights, and for its last.
struct Scaling {
    float2 scale;
    float2 offset;
};

// The planes of side fields, as `matrix.slang` lays them out.
struct Sides {
    uint8_t* first;
    uint groups; // in all

    // The plane that follows one with so many bytes for each 256 weights.
    uint8_t* after(uint bytes) { return first + uint64_t(groups / 8) * bytes; }
};

uint read_byte(uint8_t* plane, uint index) { return plane[index]; }
uint read_half(uint8_t* plane, uint index) { return ((uint16_t*)plane)[index]; }
uint read_word(uint8_t* plane, uint index) { return ((uint*)plane)[index]; }
uint2 read_words2(uint8_t* plane, uint index) { return loadAligned<8>((uint2*)plane + index); }
uint4 read_words4(uint8_t* plane, uint index) { return loadAligned<16>((uint4*)plane + index); }

float2 two_halves(uint word) { return unpackHalf2x16ToFloat(word); }
Scaling affine(float2 scale, float2 offset) { return {scale, offset}; }
Scaling centred(float2 scale, float zero) { return {scale, -zero * scale}; }

static const uint EACH_BYTE = 0x01010101;

#if FORMAT == Q4_0 || FORMAT == Q5_0
uint4 read_side(Sides sides, uint group) { return read_half(sides.first, group); }
Scaling scaling_of(uint4 side, uint group) { return centred(two_halves(side.x).x, 8 << HIGH_BITS); }

#elif FORMAT == Q4_1 || FORMAT == Q5_1
uint4 read_side(Sides sides, uint group) { return read_word(sides.first, group); }
Scaling scaling_of(uint4 side, uint group) { return affine(two_halves(side.x).x, two_halves(side.x).y); }

#elif FORMAT == Q8_0 || FORMAT == IQ4_NL
uint4 read_side(Sides sides, uint group) { return read_half(sides.first, group); }
Scaling scaling_of(uint4 side, uint group) { return affine(two_halves(side.x).x, 0); }

#elif FORMAT == Q2_K
// A byte for each 16 weights, with a scale in its low nibble and a minimum in its high one. Then a factor for each.
uint4 read_side(Sides sides, uint group) {
    return uint4(read_half(sides.first, group), read_word(sides.after(16), group / 8), 0, 0);
}
Scaling scaling_of(uint4 side, uint group) {
    const uint2 bytes = uint2(side.x & 255, side.x >> 8);
    const float2 factors = two_halves(side.y);
    return affine(factors.x * float2(bytes & 15), -factors.y * float2(bytes >> 4));
}

#elif FORMAT == Q3_K
// Sixteen 6-bit scales, as two words of nibbles and one of bit pairs. Then their factor.
uint4 read_side(Sides sides, uint group) {
    const uint words = group / 8 * 3;
    const uint nibbles = read_word(sides.first, words + group / 2 % 2);
    return uint4(nibbles, read_word(sides.first, words + 2), read_half(sides.after(12), group / 8), 0);
}
Scaling scaling_of(uint4 side, uint group) {
    const uint2 bytes = group % 2 * 16 + uint2(0, 8);
    const uint2 low = side.x >> (bytes + (group & 4)) & 15;
    const uint2 high = side.y >> (bytes + (group & 6)) & 3;
    return centred(two_halves(side.z).x * (float2(low | high << 4) - 32), 4);
}

#elif FORMAT == Q4_K || FORMAT == Q5_K
// Two factors, and then a 6-bit scale and minimum for each group. Those of the last four groups are in pieces.
uint4 read_side(Sides sides, uint group) { return read_words4(sides.first, group / 8); }
Scaling scaling_of(uint4 side, uint group) {
    const uint shift = group % 4 * 8;
    const uint2 whole = side.yz >> shift;
    const uint2 pieced = (side.w >> (shift + uint2(0, 4)) & 15) | (whole >> 2 & 48);
    const float2 both = two_halves(side.x) * float2(select((group & 4) == 0, whole & 63, pieced));
    return affine(both.x, -both.y);
}

#elif FORMAT == Q6_K
// A signed byte for each 16 weights, and then their factor.
uint4 read_side(Sides sides, uint group) {
    return uint4(read_half(sides.first, group), read_half(sides.after(16), group / 8), 0, 0);
}
Scaling scaling_of(uint4 side, uint group) {
    return centred(two_halves(side.y).x * float2(int2(side.x << uint2(24, 16)) >> 24), 32);
}

#elif FORMAT == IQ4_XS
// A factor, and then a 6-bit scale for each group: all their high bit pairs, and all their nibbles.
uint4 read_side(Sides sides, uint group) { return uint4(read_words2(sides.first, group / 8), 0, 0); }
Scaling scaling_of(uint4 side, uint group) {
    const uint low = side.y >> (group % 8 * 4) & 15;
    const uint high = side.x >> (16 + group % 8 * 2) & 3;
    return affine(two_halves(side.x).x * (float(low | high << 4) - 32), 0);
}

#elif FORMAT == MXFP4
// An exponent. A level is 16 more than twice the code's 4-bit float, so that negating one borrows from no other.
uint4 read_side(Sides sides, uint group) { return read_byte(sides.first, group); }
Scaling scaling_of(uint4 side, uint group) { return centred(asfloat(side.x << 23) / 2, 16); }

#define HAS_LEVELS
uint to_levels(uint codes) {
    const uint large = codes >> 2 & EACH_BYTE;
    const uint mantissas = codes & large * 3;
    const uint magnitudes = (codes & 7 * EACH_BYTE) + mantissas + (mantissas & mantissas << 1); // 0 to 4, 6, 8, 12
    const uint negative = codes >> 3 & EACH_BYTE;
    return ((magnitudes + 16 * EACH_BYTE) ^ negative * 31) + negative;
}

#elif FORMAT == ROTATED
// A scale and a zero for each `ROTATION` weights, or for each 128. An 8-bit level is its code less 128.
uint4 read_side(Sides sides, uint group) { return read_word(sides.first, group / (min(ROTATION, 128) / 32)); }
Scaling scaling_of(uint4 side, uint group) {
    const float2 both = two_halves(side.x);
    return affine(both.x, LOW_BITS == 8 ? both.y + 128 * both.x : both.y);
}

#define HAS_LEVELS
uint to_levels(uint codes) { return LOW_BITS == 8 ? codes ^ 128 * EACH_BYTE : codes; }
#endif

#if FORMAT == IQ4_NL || FORMAT == IQ4_XS
static const int IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
groupshared uint level_table[16];

// Every thread of a workgroup calls this before it decodes.
void start_decoding(uint thread) {
    if (thread < 16) level_table[thread] = IQ4_LEVELS[thread] & 255;
    barrier();
}

#define HAS_LEVELS
uint to_levels(uint codes) {
    const uint low = level_table[codes & 15] | level_table[codes >> 8 & 15] << 8;
    return low | level_table[codes >> 16 & 15] << 16 | level_table[codes >> 24] << 24;
}
#else
void start_decoding(uint thread) {}
#endif

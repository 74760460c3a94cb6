// The one layout of a matrix, and the `Group` of its weights that a thread reads at once.
//
// Floats are row-major, in groups of 8. A block format has groups of 32, and keeps its size: each field has a plane of
// its own, which runs through all rows of all experts.
//
//     [low bits of the codes][their high bits][a side field][another]
//
// A group has a word in a plane of codes for each bit of the field. Shifting and masking a word leaves a *quad*: four
// neighbouring weights, a byte each. They are in the order 0, 2, 1, 3, so that one more mask leaves a pair of halves.
#pragma once
#include "formats/decoders.slang"

// Four numbers of a `FloatType`, from the words that hold them.
float4 widen(uint2 words, int type) {
    if (type == TYPE_FP16) return float4(two_halves(words.x), two_halves(words.y));
    return asfloat(uint4(words.x << 16, words.x & 0xFFFF0000, words.y << 16, words.y & 0xFFFF0000));
}

uint2 four_halves(float4 values) { return uint2(packHalf2x16(values.xy), packHalf2x16(values.zw)); }

#if FORMAT == FLOATS
static const uint GROUP = 8;

struct Group {
    uint4 words[LOW_BITS / 16];

    __init(Planes planes, uint index) {
        [ForceUnroll] for (uint i = 0; i < LOW_BITS / 16; i++) {
            words[i] = loadAligned<16>((uint4*)planes.data + uint64_t(index) * (LOW_BITS / 16) + i);
        }
    }

    float4 values(uint quad) {
#if LOW_BITS == 32
        return asfloat(words[quad]);
#else
        return widen(quad == 0 ? words[0].xy : words[0].zw, FLOAT_TYPE);
#endif
    }

    // Eight weights, rounded to halves.
    uint4 halves(uint octet) {
        return FLOAT_TYPE == TYPE_FP16 ? words[0] : uint4(four_halves(values(0)), four_halves(values(1)));
    }
};

#else
static const uint GROUP = 32;

// A group's words in a plane of codes.
void read_codes<let BITS : int>(uint8_t* plane, uint index, out uint words[BITS]) {
    uint4 read[2] = {};
    if (BITS == 1) read[0].x = read_word(plane, index);
    if (BITS == 2) read[0].xy = read_words2(plane, index);
    [ForceUnroll] for (int i = 0; i < BITS / 4; i++) read[i] = read_words4(plane, index * (BITS / 4) + i);
    [ForceUnroll] for (int i = 0; i < BITS; i++) words[i] = read[i / 4][i % 4];
}

uint quad_of<let BITS : int>(uint words[BITS], uint quad) {
    return words[quad * BITS / 8] >> (quad * BITS % 8) & ((1 << BITS) - 1) * EACH_BYTE;
}

struct Group {
    uint low[LOW_BITS];
#if HIGH_BITS
    uint high[HIGH_BITS];
#endif
    uint4 side;
    uint index;

    __init(Planes planes, uint group) {
        const uint64_t plane_of_a_bit = 4 * uint64_t(planes.groups);
        read_codes(planes.data, group, low);
#if HIGH_BITS
        read_codes(planes.data + LOW_BITS * plane_of_a_bit, group, high);
#endif
        side = read_side({planes.data + (LOW_BITS + HIGH_BITS) * plane_of_a_bit, planes.groups}, group);
        index = group;
    }

    Scaling scaling() { return scaling_of(side, index); }

    uint levels(uint quad) {
        uint codes = quad_of(low, quad);
#if HIGH_BITS
        codes |= quad_of(high, quad) << LOW_BITS;
#endif
#ifdef HAS_LEVELS
        codes = to_levels(codes);
#endif
        return codes;
    }

    float4 values(uint quad) {
        const int4 wide = int4(levels(quad) << uint4(24, 8, 16, 0)) >> 24;
        return float4(wide) * scaling().scale[quad / 4] + scaling().offset[quad / 4];
    }

    // Eight weights, rounded to halves.
    uint4 halves(uint octet) {
#if defined(COOPERATIVE) && COOPERATIVE
        // A byte under the exponent of 1,024 is a half that is 1,024 more. Flipping its sign bit adds 128.
        const half2 scale = half(scaling().scale[octet / 2]);
        const half2 offset = half(scaling().offset[octet / 2]);
        uint4 result;
        [ForceUnroll] for (uint pair = 0; pair < 4; pair++) {
            const uint biased = (levels(2 * octet + pair / 2) >> (pair % 2 * 8) & 0x00FF00FF) ^ 0x64806480;
            result[pair] = bit_cast<uint>(fma(exact_difference(bit_cast<half2>(biased), half(1152)), scale, offset));
        }
        return result;
#else
        return uint4(four_halves(values(2 * octet)), four_halves(values(2 * octet + 1)));
#endif
    }
};

#if defined(COOPERATIVE) && COOPERATIVE
// A driver may not merge this with the arithmetic that follows, which would round away the level.
half2 exact_difference(half2 a, half2 b) {
    return spirv_asm {
        %difference : $$half2 = OpFSub $a $b;
        OpDecorate %difference NoContraction;
        result : $$half2 = OpCopyObject %difference
    };
}
#endif
#endif

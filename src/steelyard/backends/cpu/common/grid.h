// What the unpackers of IQ1, IQ2 and IQ3 share. These formats store an index into a grid for each 8 or 4 weights.
//
// An entry of a grid has 16 bits, and gives each weight a level: the number of one of a few magnitudes. Its nibbles 0,
// 2, 1 and 3 are for its first four weights. In an entry of 8 those take two bits each, and the other four the two
// above.
#pragma once

#include "common/unpacker.h"

#define GRID(name, size) static const _Alignas(64) uint16_t name[size]
#include "common/grid_entries.h"
#undef GRID

// Looks up four indices. Each has a byte of `low`, and its upper bits are `stride` apart in `high`, which holds no
// more. Each byte of a result has one of the entry's nibbles in its low half.
INLINE void look_up_entries(const uint16_t* grid, int size, words low, words high, int stride, words entries[4]) {
    words both = high | high << (16 - 2 * stride);
    UNROLL for (int odd = 0; odd < 2; odd++) {
        words upper = both << (8 - odd * stride) & 0x00010001u * (size - 256);
        words pair = look_up_halves(grid, size, (low >> 8 * odd & 0x00FF00FF) | upper);
        entries[odd] = (pair & 0xFFFF) | (pair << 12 & 0xFFFF0000);
        entries[odd + 2] = pair >> 16 | (pair >> 4 & 0xFFFF0000);
    }
}

// A group's levels, from a grid whose entries are for 8 weights.
INLINE void look_up_eights(const uint16_t* grid, int size, words low, words high, int stride, Group* group) {
    words entries[4];
    look_up_entries(grid, size, low, high, stride, entries);
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
        group->codes[word] = byte_bits(entries[word / 2], word % 2 * 2, 2, 0);
    }
}

// The same from entries for 4 weights. Their indices are a block's first 16 words, with a ninth bit each in `high`.
INLINE void look_up_fours(const uint16_t* grid, int size, Block block, int number, words high, Group* group) {
    UNROLL for (int half = 0; half < 2; half++) {
        words* codes = group->codes + 4 * half;
        look_up_entries(grid, size, code_word(block, 0, 2 * number + half), high >> 4 * half & 15, 1, codes);
        UNROLL for (int word = 0; word < 4; word++) codes[word] = byte_bits(codes[word], 0, 3, 0);
    }
}

// Turns levels into codes. `table` has those of 8 positive levels and then of 8 negative. `signs` are spread.
INLINE void apply_signs(const uint8_t table[16], words signs, Group* group) {
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
        group->codes[word] = look_up(table, group->codes[word] | byte_bits(signs, bit_of_word(word), 1, 3));
    }
}

// Some formats store 7 signs for 8 weights, of which an even number are negative. That leaves a nibble of a word for
// something else. It is recoded as the parities of the four eights, with their signs spread.
INLINE uint32_t spread_with_nibble(uint32_t stored) {
    uint32_t signs = 0;
    UNROLL for (int eight = 0; eight < 4; eight++) {
        uint32_t seven = stored >> 7 * eight & 127;
        uint32_t last = __builtin_parity(seven) ^ (stored >> (28 + eight) & 1);
        signs |= (seven | last << 7) << 8 * eight;
    }
    return spread_bits(signs);
}

typedef struct {
    words signs;
    words nibble;
} SignsAndNibble;

INLINE SignsAndNibble split_signs(words spread) {
    words parities = spread ^ spread << 4;
    parities ^= parities << 8;
    parities ^= parities << 16;
    return (SignsAndNibble){spread ^ (parities & 0xF0000000), parities >> 28};
}

// What a small scale multiplies the block's by: 2 * bits + 1.
INLINE floats odd_factor(words bits) { return to_floats((ints)(2 * bits + 1)); }

// The levels of IQ2 are 8, 25 and 43, in eighths.
enum { IQ2_ZERO = 64 };
static const uint8_t IQ2_CODES[16] = {72, 89, 107, [8] = 56, 39, 21};

INLINE floats iq2_scale(Block block, words nibble) { return side_half(block, 0) * 0.125f * odd_factor(nibble & 15); }

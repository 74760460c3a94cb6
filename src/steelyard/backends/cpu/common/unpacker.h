// What a format's unpacker provides, and the tools to write one.
//
// A decoder gives one word of codes at a time, and is compiled into an unrolled GEMV and GEMM of its own. An unpacker
// gives a whole group of 32 columns, and is compiled once. That suits codes that come several at a time, as from a
// grid, and adds little to the build. The unpacker of a format NAME defines:
//
//   BLOCK_LAYOUT(NAME, ...)     its block, as in common/decoder.h, but with a side whose fields are all of one size
//   or GRID_LAYOUT(NAME, ...)   the same, for one whose codes are looked up in a grid
//   recode_NAME(stored)         rewrites one stored block at load, without loss, into that form
//   unpack_NAME(block, group)   the codes and scalings of that group of the block, for LANES rows
//
// A GGUF format's unpacker is unpackers/name.h. Nothing else lists it.
#pragma once

#include "common/decoder.h"

#define BLOCK_LAYOUT(...) DEFINE_LAYOUT(/*has_grid=*/false, __VA_ARGS__)
#define GRID_LAYOUT(...) DEFINE_LAYOUT(/*has_grid=*/true, __VA_ARGS__)
#define DEFINE_LAYOUT(has_grid, name, values, run, code_bits, side_fields, field_bytes, code_words) \
    enum {                                                                                          \
        name##_HAS_GRID = has_grid,                                                                 \
        name##_VALUES = values,                                                                     \
        name##_SIDE_BYTES = (side_fields) * (field_bytes),                                          \
        name##_FIELD_BYTES = field_bytes,                                                           \
        name##_CODE_WORDS = code_words,                                                             \
        name##_RUN = run,                                                                           \
        name##_CODE_BITS = code_bits,                                                               \
    }

enum { GROUP_WORDS = GROUP / 4 };

typedef struct {
    words codes[GROUP_WORDS];
    Scaling scalings[2];  // of each run
    int zero;             // only with half runs, which have no offsets: the code that stands for zero
} Group;

typedef uint16_t word_halves __attribute__((vector_size(sizeof(words))));
typedef uint8_t word_bytes __attribute__((vector_size(sizeof(words))));

// The byte at `offset` of the side.
INLINE words side_byte(Block block, size_t offset) {
    return (words)load_bytes(block.side + offset * block.lanes + block.first) & 0xFF;
}

// For codes in which `zero` stands for zero.
INLINE Scaling centred(floats scale, float zero) { return (Scaling){scale, scale * -zero}; }

// Every format with half runs sets their scalings this way. Its `zero` is one constant, of at most HALF_RUN_ZERO.
INLINE void centre_half_run(Group* group, int run, floats scale, int zero) {
    group->scalings[run].scale = scale;
    group->zero = zero;
}

// Moves the last `count` bytes of a stored block to its front.
INLINE void move_to_front(uint8_t* stored, int block_bytes, int count) {
    uint8_t last[16];
    memcpy(last, stored + block_bytes - count, count);
    memmove(stored + count, stored, block_bytes - count);
    memcpy(stored, last, count);
}

INLINE void set_stored_word(uint8_t* array, size_t index, uint32_t word) { memcpy(array + 4 * index, &word, 4); }

// Where `spread_bits` puts the bits of a group's word of codes, in each byte.
INLINE int bit_of_word(int word) { return word / 2 + word % 2 * 4; }

// Takes a bit for each of 32 columns, in order, and moves each to the byte that its column has in a word of codes.
INLINE uint32_t spread_bits(uint32_t bits) {
    uint32_t spread = 0;
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
        spread |= ((bits >> 4 * word & 15) * 0x00204081 & 0x01010101) << bit_of_word(word);
    }
    return spread;
}

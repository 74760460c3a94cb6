// Quantization of activations to 8 bits, for quantized matrices.
#pragma once

#include "abi.h"
#include "common/vector.h"

enum {
    CODE_LIMIT = 127,
    // Without HAS_BYTE_DOT, two products are first added in 16 bits, which 8-bit weights could overflow.
    // They cannot if the two activations' codes sum to no more than this.
    PAIR_LIMIT = 128,
    HALF_RUN_ZERO = 64,  // the weight's code for which a group has its `half_starts`
};

// Whether activations must keep to PAIR_LIMIT for codes of this many bits.
#define LIMITS_PAIRS(code_bits) (!HAS_BYTE_DOT && code_bits == 8)

// Fills `count` groups, `stride` groups apart.
// With `limit_pairs`, codes 2i and 2i + 1 keep to PAIR_LIMIT, at the price of a somewhat coarser scale.
void quantize(const float* values, int count, bool limit_pairs, Q8Group* groups, size_t stride);

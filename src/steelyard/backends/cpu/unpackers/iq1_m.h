// IQ1_M: 8 words of indices into IQ1_S's grid, then a nibble for each: 3 more bits, and the sign of its shift. Last are
// four times 16 bits, each with the 3-bit scales of 4 runs and a nibble of the half scale.
// Once recoded, the side is the half, and then the lowest, middle and highest bits of the 16 small scales.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ1_M, /*values=*/256, /*run=*/16, /*code_bits=*/5, /*side_fields=*/4, /*field_bytes=*/2,
            /*code_words=*/12);

INLINE void recode_IQ1_M(uint8_t* stored) {
    uint16_t scales[4];
    uint16_t side[4] = {0};
    memcpy(scales, stored + 48, sizeof scales);
    for (int part = 0; part < 4; part++) side[0] |= scales[part] >> 12 << 4 * part;
    KEEP_LOOP for (int run = 0; run < 16; run++) {
        for (int bit = 0; bit < 3; bit++) side[1 + bit] |= (scales[run / 4] >> (run % 4 * 3 + bit) & 1) << run;
    }
    memmove(stored + sizeof side, stored, 48);
    memcpy(stored, side, sizeof side);
}

// A run has two shifts, so they go into the codes, which are in eighths.
INLINE Group unpack_IQ1_M(Block block, int number) {
    Group group;
    words nibbles = code_word(block, 8, number / 2) >> number % 2 * 16 & 0xFFFF;
    look_up_eights(IQ1_S_GRID, 2048, code_word(block, 0, number), nibbles, 4, &group);
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
        words negative = (words)((ints)(nibbles << (28 - word / 2 * 4)) >> 31);
        group.codes[word] = group.codes[word] << 3 | (~negative & 0x02020202);
    }
    UNROLL for (int run = 0; run < 2; run++) {
        words scale = {0};
        UNROLL for (int bit = 0; bit < 3; bit++) scale |= (side_bits(block, 2 + 2 * bit) >> (2 * number + run) & 1)
                                                          << bit;
        centre_half_run(&group, run, side_half(block, 0) * 0.125f * odd_factor(scale), 9);
    }
    return group;
}

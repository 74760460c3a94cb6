// IQ2_XS: a half scale, a 9-bit index and 7 signs for each 8 weights, then a 4-bit scale for each of 16 runs.
// Once recoded, a group has two words as in IQ2_XXS, whose spare nibble holds the indices' ninth bits.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ2_XS, /*values=*/256, /*run=*/16, /*code_bits=*/7, /*side_fields=*/5, /*field_bytes=*/2,
            /*code_words=*/16);

INLINE void recode_IQ2_XS(uint8_t* stored) {
    move_to_front(stored + 2, 72, 8);
    KEEP_LOOP for (uint8_t* group = stored + 10; group < stored + 74; group += 8) {
        uint32_t indices = 0;
        uint32_t signs = 0;
        for (int eight = 0; eight < 4; eight++) {
            uint32_t high = group[2 * eight + 1];
            indices |= (uint32_t)group[2 * eight] << 8 * eight;
            signs |= high >> 1 << 7 * eight | (high & 1) << (28 + eight);
        }
        set_stored_word(group, 0, indices);
        set_stored_word(group, 1, spread_with_nibble(signs));
    }
}

INLINE Group unpack_IQ2_XS(Block block, int number) {
    Group group;
    SignsAndNibble split = split_signs(code_word(block, 0, 2 * number + 1));
    look_up_eights(IQ2_XS_GRID, 512, code_word(block, 0, 2 * number), split.nibble, 1, &group);
    apply_signs(IQ2_CODES, split.signs, &group);
    words scales = side_bits(block, 2 + number / 2 * 2) >> number % 2 * 8;
    centre_half_run(&group, 0, iq2_scale(block, scales), IQ2_ZERO);
    centre_half_run(&group, 1, iq2_scale(block, scales >> 4), IQ2_ZERO);
    return group;
}

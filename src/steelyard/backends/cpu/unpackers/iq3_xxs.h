// IQ3_XXS: a half scale, 16 words of indices, then for each group a word of 28 signs and a 4-bit scale.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ3_XXS, /*values=*/256, /*run=*/32, /*code_bits=*/7, /*side_fields=*/1, /*field_bytes=*/2,
            /*code_words=*/24);

// The levels are 4, 12, ..., 52 and 62, in quarters.
static const uint8_t IQ3_XXS_CODES[16] = {68, 76, 84, 92, 100, 108, 116, 126, 60, 52, 44, 36, 28, 20, 12, 2};

INLINE void recode_IQ3_XXS(uint8_t* stored) {
    for (int word = 16; word < 24; word++) {
        set_stored_word(stored + 2, word, spread_with_nibble(stored_word(stored + 2, word)));
    }
}

INLINE Group unpack_IQ3_XXS(Block block, int number) {
    Group group;
    SignsAndNibble split = split_signs(code_word(block, 16, number));
    look_up_fours(IQ3_XXS_GRID, 256, block, number, (words){0}, &group);
    apply_signs(IQ3_XXS_CODES, split.signs, &group);
    group.scalings[0] = centred(side_half(block, 0) * 0.25f * odd_factor(split.nibble), 64);
    return group;
}

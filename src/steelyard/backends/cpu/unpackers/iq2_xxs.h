// IQ2_XXS: a half scale, then for each group a word of 4 indices, and a word of 28 signs and a 4-bit scale.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ2_XXS, /*values=*/256, /*run=*/32, /*code_bits=*/7, /*side_fields=*/1, /*field_bytes=*/2,
            /*code_words=*/16);

INLINE void recode_IQ2_XXS(uint8_t* stored) {
    for (int word = 1; word < 16; word += 2) {
        set_stored_word(stored + 2, word, spread_with_nibble(stored_word(stored + 2, word)));
    }
}

INLINE Group unpack_IQ2_XXS(Block block, int number) {
    Group group;
    SignsAndNibble split = split_signs(code_word(block, 0, 2 * number + 1));
    look_up_eights(IQ2_XXS_GRID, 256, code_word(block, 0, 2 * number), (words){0}, 0, &group);
    apply_signs(IQ2_CODES, split.signs, &group);
    group.scalings[0] = centred(iq2_scale(block, split.nibble), IQ2_ZERO);
    return group;
}

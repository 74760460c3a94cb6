// IQ2_S: a half scale, 8 words of indices, 8 of signs, 2 of the indices' upper bit pairs, and 2 of 4-bit scales.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ2_S, /*values=*/256, /*run=*/16, /*code_bits=*/7, /*side_fields=*/1, /*field_bytes=*/2,
            /*code_words=*/20);

INLINE void recode_IQ2_S(uint8_t* stored) {
    for (int word = 8; word < 16; word++) set_stored_word(stored + 2, word, spread_bits(stored_word(stored + 2, word)));
}

INLINE Group unpack_IQ2_S(Block block, int number) {
    Group group;
    words high = code_word(block, 16, number / 4) >> number % 4 * 8 & 0xFF;
    look_up_eights(IQ2_S_GRID, 1024, code_word(block, 0, number), high, 2, &group);
    apply_signs(IQ2_CODES, code_word(block, 8, number), &group);
    words scales = code_word(block, 16, 2 + number / 4) >> number % 4 * 8;
    centre_half_run(&group, 0, iq2_scale(block, scales), IQ2_ZERO);
    centre_half_run(&group, 1, iq2_scale(block, scales >> 4), IQ2_ZERO);
    return group;
}

// IQ3_S: a half scale, 16 words of indices, 2 of their ninth bits, 8 of signs, and a 4-bit scale for each group.
// Once recoded, the small scales and then the ninth bits follow the half in the side.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ3_S, /*values=*/256, /*run=*/32, /*code_bits=*/5, /*side_fields=*/7, /*field_bytes=*/2,
            /*code_words=*/24);

// The levels are the odd numbers up to 15.
static const uint8_t IQ3_S_CODES[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

INLINE void recode_IQ3_S(uint8_t* stored) {
    move_to_front(stored + 2, 72, 8);
    move_to_front(stored + 2, 108, 4);
    uint8_t* signs = stored + 78;
    for (int word = 0; word < 8; word++) set_stored_word(signs, word, spread_bits(stored_word(signs, word)));
}

INLINE Group unpack_IQ3_S(Block block, int number) {
    Group group;
    look_up_fours(IQ3_S_GRID, 512, block, number, side_bits(block, 6 + number / 2 * 2) >> number % 2 * 8, &group);
    apply_signs(IQ3_S_CODES, code_word(block, 16, number), &group);
    words scale = side_bits(block, 2 + number / 4 * 2) >> number % 4 * 4 & 15;
    group.scalings[0] = centred(side_half(block, 0) * odd_factor(scale), 16);
    return group;
}

// IQ1_S: a half scale, 8 words of indices, then 16 bits for each group: 3 more bits for each of its indices, a 3-bit
// scale, and the sign of a shift. The levels are -1, 0 and 1, and the shift is an eighth.
#pragma once

#include "common/grid.h"

GRID_LAYOUT(IQ1_S, /*values=*/256, /*run=*/32, /*code_bits=*/2, /*side_fields=*/1, /*field_bytes=*/2,
            /*code_words=*/12);

INLINE void recode_IQ1_S(uint8_t* stored) {}

INLINE Group unpack_IQ1_S(Block block, int number) {
    Group group;
    words fields = code_word(block, 8, number / 2) >> number % 2 * 16;
    look_up_eights(IQ1_S_GRID, 2048, code_word(block, 0, number), fields & 0xFFF, 3, &group);
    floats scale = side_half(block, 0) * odd_factor(fields >> 12 & 7);
    floats shift = (floats)((words)splat(0.125f) | (fields << 16 & 0x80000000));
    group.scalings[0] = (Scaling){scale, scale * (shift - 1)};
    return group;
}

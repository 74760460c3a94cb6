// What the host writes for images, it writes only for the spans that have some. Other rows must not read it.
#pragma once
#include "common/primitives.cuh"

// Only for a program that takes images, whose step table has this word.
DEVICE bool has_images(const StepView& step, const RowEntry& row) { return step.words[row.block_table - 2]; }

// A row's part of such a buffer, whose rows are `width` long. Null without the buffer, or for a span without images.
DEVICE const float* image_input(const StepView& step, const float* buffer, int row, int width) {
    return buffer && has_images(step, step.rows[row]) ? buffer + row * width : nullptr;
}

// Learnt positions of patches, a tower's calibration, and the rows of images among those of text.
#include <math.h>

#include "common/formats.h"
#include "common/step.h"

void op_add_table_rows(const Context* ctx, const AddTableRowsArgs* op) {
    const int width = op->x.width;
    for (int row = 0; row < ctx->header->rows; row++) {
        const float* taps = row_of(&op->taps, row);
        float* x = row_of(&op->x, row);
        for (int tap = 0; tap < op->taps.width; tap += 2) {
            Weight entry = op->table;
            entry.bytes += (int)taps[tap] * entry.row_bytes;
            for (int column = 0; column < width; column += LANES) {
                floats added = taps[tap + 1] * load_vector(&entry, column);
                store_first(x + column, load_first(x + column, width - column) + added, width - column);
            }
        }
    }
}

void op_place_image_rows(const Context* ctx, const PlaceImageRowsArgs* op) {
    const int width = op->x.width;
    for (int row = 0; row < ctx->header->rows; row++) {
        if (*row_of(&op->is_image, row) == 0) continue;
        const float* piece = row_of(&op->features, row) + op->piece * width;
        float* x = row_of(&op->x, row);
        for (int column = 0; column < width; column++) x[column] = piece[column] + (op->piece ? x[column] : 0);
    }
}

static void calibrate_row(const Context* ctx, const void* argument, int row) {
    const CalibrateArgs* op = argument;
    const float least = op->least.bytes ? element_at(&op->least, 0) : -INFINITY;
    const float greatest = op->greatest.bytes ? element_at(&op->greatest, 0) : INFINITY;
    const float* x = row_of(&op->x, row);
    float* out = row_of(&op->out, row);
    for (int column = 0; column < op->x.width; column++) {
        float value = op->gain * x[column];
        if (op->bias.bytes) value -= element_at(&op->bias, column);
        if (op->scale.bytes) value *= element_at(&op->scale, column);
        out[column] = value < least ? least : value > greatest ? greatest : value;  // which keeps a NaN
    }
}

void op_calibrate(const Context* ctx, const CalibrateArgs* op) { for_each_row(ctx, calibrate_row, op, &op->x); }

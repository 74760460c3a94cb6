// RMS norms and layer norms, with what is fused into them.
#include "ops/norm.h"

#include <math.h>

#include "common/activation.h"
#include "common/formats.h"
#include "common/step.h"
#include "ops/elementwise.h"

INLINE float sum_squares(const float* x, int width) {
    floats squares = {0};
    for (int column = 0; column < width; column += LANES) {
        floats value = load_first(x + column, width - column);
        squares = multiply_add(value, value, squares);
    }
    return sum_lanes(squares);
}

// Norms `width` values by a mean square that is known. They meet the norm's scale from channel `first` on.
INLINE void write_scaled(const RmsNorm* norm, int first, int width, float mean_square, const float* x, float* out,
                         bool add) {
    const Weight scale = {.bytes = norm->scale.bytes, .format = norm->scale.format};
    const float offset = norm->offset;
    const float factor = 1 / sqrtf(mean_square + norm->eps);
    for (int column = 0; column < width; column += LANES) {
        floats value = load_first(x + column, width - column) * factor * (load_vector(&scale, first + column) + offset);
        store_first(out + column, add ? value + load_first(out + column, width - column) : value, width - column);
    }
}

INLINE void write_normed(const RmsNorm* norm, const float* x, float* out, bool add) {
    const int width = norm->scale.width;
    write_scaled(norm, 0, width, sum_squares(x, width) / width, x, out, add);
}

void rms_norm(const RmsNorm* norm, const float* x, float* out) { write_normed(norm, x, out, false); }

void rms_norm_part(const RmsNorm* norm, int first, int width, const float* x, float* out) {
    write_scaled(norm, first, width, sum_squares(x, width) / width, x, out, false);
}

float reciprocal_rms(float eps, const float* x, int width) { return 1 / sqrtf(sum_squares(x, width) / width + eps); }

void unit_rms_norm(float eps, const float* x, float* out, int width) {
    const float factor = reciprocal_rms(eps, x, width);
    for (int column = 0; column < width; column++) out[column] = x[column] * factor;
}

static void normalize_row(const Context* ctx, const void* argument, int row) {
    const NormalizeArgs* op = argument;
    int x_row = op->out.output_rows && !op->x.output_rows ? ctx->outputs[row].row : row;
    rms_norm(&op->norm, row_of(&op->x, x_row), row_of(&op->out, row));
}

void op_normalize(const Context* ctx, const NormalizeArgs* op) { for_each_row(ctx, normalize_row, op, &op->out); }

// The mean is taken off before anything is squared: a difference of two large sums would lose its digits.
static void layer_normalize_row(const Context* ctx, const void* argument, int row) {
    const LayerNormalizeArgs* op = argument;
    const int width = op->x.width;
    const float* x = row_of(&op->x, op->out.output_rows && !op->x.output_rows ? ctx->outputs[row].row : row);
    float* out = row_of(&op->out, row);
    floats sum = {0};
    for (int column = 0; column < width; column += LANES) sum += load_first(x + column, width - column);
    const float mean = op->centered ? sum_lanes(sum) / width : 0;
    for (int column = 0; column < width; column += LANES) {
        store_first(out + column, load_first(x + column, width - column) - mean, width - column);
    }
    const float factor = 1 / sqrtf(sum_squares(out, width) / width + op->eps);
    for (int column = 0; column < width; column += LANES) {
        floats value = load_first(out + column, width - column) * factor;
        if (op->scale.bytes) value *= load_vector(&op->scale, column);
        if (op->bias.bytes) value += load_vector(&op->bias, column);
        store_first(out + column, value, width - column);
    }
}

void op_layer_normalize(const Context* ctx, const LayerNormalizeArgs* op) {
    for_each_row(ctx, layer_normalize_row, op, &op->out);
}

static void normalize_add_row(const Context* ctx, const void* argument, int row) {
    const NormalizeAddArgs* op = argument;
    for (int first = 0; first < op->x.width; first += op->norm.scale.width) {
        write_normed(&op->norm, row_of(&op->x, row) + first, row_of(&op->residual, row) + first, true);
    }
}

void op_normalize_add(const Context* ctx, const NormalizeAddArgs* op) {
    for_each_row(ctx, normalize_add_row, op, &op->residual);
}

static void normalize_then_gate_row(const Context* ctx, const void* argument, int row) {
    const NormalizeThenGateArgs* op = argument;
    float* out = row_of(&op->out, row);
    for (int first = 0; first < op->x.width; first += op->norm.scale.width) {
        rms_norm(&op->norm, row_of(&op->x, row) + first, out + first);
    }
    activate_and_mul(op->activation, row_of(&op->gate, row), out, out, op->out.width);
}

void op_normalize_then_gate(const Context* ctx, const NormalizeThenGateArgs* op) {
    for_each_row(ctx, normalize_then_gate_row, op, &op->out);
}

static void normalize_groups_row(const Context* ctx, const void* argument, int row) {
    const NormalizeGroupsArgs* op = argument;
    const int width = op->out.width / op->groups;
    float* out = row_of(&op->out, row);
    if (op->gate.values) activate_and_mul(SILU, row_of(&op->gate, row), row_of(&op->x, row), out, op->out.width);
    const float* x = op->gate.values ? out : row_of(&op->x, row);
    for (int group = 0; group < op->groups; group++) {
        const int first = group * width;
        float squares = op->squares.values ? row_of(&op->squares, row)[group] : sum_squares(x + first, width);
        write_scaled(&op->norm, first, width, squares / (op->ranks * width), x + first, out + first, false);
    }
}

void op_normalize_groups(const Context* ctx, const NormalizeGroupsArgs* op) {
    for_each_row(ctx, normalize_groups_row, op, &op->out);
}

static void sum_squares_row(const Context* ctx, const void* argument, int row) {
    const SumSquaresArgs* op = argument;
    const int width = op->x.width;
    floats squares = {0};
    for (int column = 0; column < width; column += LANES) {
        floats value = load_first(row_of(&op->x, row) + column, width - column);
        if (op->gate.values) value *= activate(SILU, load_first(row_of(&op->gate, row) + column, width - column));
        squares = multiply_add(value, value, squares);
    }
    *row_of(&op->out, row) = sum_lanes(squares);
}

void op_sum_squares(const Context* ctx, const SumSquaresArgs* op) { for_each_row(ctx, sum_squares_row, op, &op->x); }

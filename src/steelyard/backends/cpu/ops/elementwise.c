// Ops that change or move each value by itself.
#include "ops/elementwise.h"

#include "common/activation.h"
#include "common/formats.h"
#include "common/step.h"

void add_scaled(float* restrict sum, float factor, const float* restrict x, int count) {
    for (int column = 0; column < count; column++) sum[column] += factor * x[column];
}

float dot_product(const float* x, const float* y, int count) {
    floats sum = {0};
    for (int column = 0; column < count; column += LANES) {
        sum = multiply_add(load_first(x + column, count - column), load_first(y + column, count - column), sum);
    }
    return sum_lanes(sum);
}

float dot_weight(const float* x, const Weight* weight, int first, int count) {
    floats sum = {0};
    int column = 0;
    for (; column + LANES <= count; column += LANES) {
        sum = multiply_add(load(x + column), load_vector(weight, first + column), sum);
    }
    float total = sum_lanes(sum);
    for (; column < count; column++) total += x[column] * element_at(weight, first + column);
    return total;
}

void activate_and_mul(Activation activation, const float* gate, const float* up, float* out, int count) {
    for (int column = 0; column < count; column += LANES) {
        floats value = activate(activation, load_first(gate + column, count - column));
        store_first(out + column, up ? value * load_first(up + column, count - column) : value, count - column);
    }
}

static void elementwise_row(const Context* ctx, const void* argument, int row) {
    const ElementwiseArgs* op = argument;
    const int width = op->out.width;
    const float scale = op->factor.bytes ? op->scale * element_at(&op->factor, 0) : op->scale;
    const float* x = op->x.values ? row_of(&op->x, row) : NULL;
    const float* other = op->other.values ? row_of(&op->other, row) + op->piece * width : NULL;
    float* out = row_of(&op->out, row);
    for (int column = 0; column < width; column += LANES) {
        floats value = x ? load_first(x + column, width - column) : splat(1);
        if (op->activates) value = activate(op->activation, value);
        value *= scale;
        if (other) value *= load_first(other + column, width - column);
        store_first(out + column, value, width - column);
    }
}

void op_elementwise(const Context* ctx, const ElementwiseArgs* op) { for_each_row(ctx, elementwise_row, op, &op->out); }

static void activate_row(const Context* ctx, const void* argument, int row) {
    const ActivateArgs* op = argument;
    const float* x = row_of(&op->x, row);
    const int width = op->out.width;
    float* out = row_of(&op->out, row);
    if (!op->up.values && op->x.width == width) {
        activate_and_mul(op->activation, x, NULL, out, width);
        return;
    }
    const float* ups = op->up.values ? row_of(&op->up, row) : x + width;
    for (int column = 0; column < width; column += LANES) {
        const floats gate = load_first(x + column, width - column);
        const floats up = load_first(ups + column, width - column);
        store_first(out + column, gated_product(op->activation, op->offset_swiglu, op->limit, gate, up),
                    width - column);
    }
}

void op_activate(const Context* ctx, const ActivateArgs* op) { for_each_row(ctx, activate_row, op, &op->out); }

static void mul_gate_row(const Context* ctx, const void* argument, int row) {
    const MulGateArgs* op = argument;
    float* gate = row_of(&op->gate, row);
    float* x = row_of(&op->x, row);
    const int run = op->x.width / op->gate.width;
    if (run == 1) {
        activate_and_mul(op->activation, gate, x, x, op->x.width);
        return;
    }
    for (int index = 0; index < op->gate.width; index++) {
        float factor;
        activate_and_mul(op->activation, gate + index, NULL, &factor, 1);
        for (int column = index * run; column < (index + 1) * run; column++) x[column] *= factor;
    }
}

void op_mul_gate(const Context* ctx, const MulGateArgs* op) { for_each_row(ctx, mul_gate_row, op, &op->x); }

static void soft_cap_row(const Context* ctx, const void* argument, int row) {
    const SoftCapArgs* op = argument;
    float* x = row_of(&op->x, row);
    const int width = op->x.width;
    for (int column = 0; column < width; column += LANES) {
        store_first(x + column, soft_cap(load_first(x + column, width - column), op->cap), width - column);
    }
}

void op_soft_cap(const Context* ctx, const SoftCapArgs* op) { for_each_row(ctx, soft_cap_row, op, &op->x); }

static void capture_row(const Context* ctx, const void* argument, int row) {
    const CaptureArgs* op = argument;
    memcpy(row_of(&op->out, row) + op->index * op->x.width, row_of(&op->x, row), op->x.width * sizeof(float));
}

void op_capture(const Context* ctx, const CaptureArgs* op) { for_each_row(ctx, capture_row, op, &op->x); }

static void split_row(const Context* ctx, const void* argument, int row) {
    const SplitArgs* op = argument;
    const float* x = row_of(&op->x, row);
    for (int turn = 0; turn < op->turns; turn++) {
        for (const Buffer* out = op->outs; out < op->outs + op->count; out++) {
            int width = out->width / op->turns;
            memcpy(row_of(out, row) + turn * width, x, width * sizeof *x);
            x += width;
        }
    }
}

void op_split(const Context* ctx, const SplitArgs* op) { for_each_row(ctx, split_row, op, &op->x); }

static void take_output_row(const Context* ctx, const void* argument, int row) {
    const TakeOutputRowsArgs* op = argument;
    memcpy(row_of(&op->out, row), row_of(&op->x, ctx->outputs[row].row), op->x.width * sizeof(float));
}

void op_take_output_rows(const Context* ctx, const TakeOutputRowsArgs* op) {
    for_each_row(ctx, take_output_row, op, &op->out);
}

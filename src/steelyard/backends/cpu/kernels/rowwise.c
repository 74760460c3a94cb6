// Activate, Weigh, SoftCap, Capture, Unfuse and Clear.
#include "functions.h"
#include "step.h"

enum { MAX_PIECES = 4 };

typedef struct {
    Buffer x, out;
    Activation activation;
    float cap;
    int32_t piece;
} Rowwise;

typedef struct {
    Buffer x;
    int32_t turns, count;
    Buffer outs[MAX_PIECES];
} Unfuse;

void apply_gate(Activation activation, const float *gate, const float *up, float *out, int count) {
    for (int column = 0; column < count; column += LANES) {
        floats value = activate(activation, load_first(gate + column, count - column));
        store_first(out + column, up ? value * load_first(up + column, count - column) : value, count - column);
    }
}

static void activate_row(const Context *context, const void *argument, int row) {
    (void)context;
    const Rowwise *op = argument;
    const float *x = row_of(&op->x, row), *up = op->x.width > op->out.width ? x + op->out.width : NULL;
    apply_gate(op->activation, x, up, row_of(&op->out, row), op->out.width);
}

// `x` is the gate.
static void weigh_row(const Context *context, const void *argument, int row) {
    (void)context;
    const Rowwise *op = argument;
    float *gate = row_of(&op->x, row), *out = row_of(&op->out, row), factor;
    if (op->x.width > 1) {
        apply_gate(op->activation, gate, out, out, op->out.width);
        return;
    }
    apply_gate(op->activation, gate, NULL, &factor, 1);
    for (int column = 0; column < op->out.width; column++) out[column] *= factor;
}

static void cap_row(const Context *context, const void *argument, int row) {
    (void)context;
    const Rowwise *op = argument;
    float *x = row_of(&op->out, row);
    for (int column = 0, width = op->out.width; column < width; column += LANES) {
        store_first(x + column, soft_cap(load_first(x + column, width - column), op->cap), width - column);
    }
}

static void capture_row(const Context *context, const void *argument, int row) {
    (void)context;
    const Rowwise *op = argument;
    memcpy(row_of(&op->out, row) + op->piece * op->x.width, row_of(&op->x, row), op->x.width * sizeof(float));
}

static void unfuse_row(const Context *context, const void *argument, int row) {
    (void)context;
    const Unfuse *op = argument;
    const float *x = row_of(&op->x, row);
    for (int turn = 0; turn < op->turns; turn++) {
        for (const Buffer *out = op->outs; out < op->outs + op->count; out++) {
            int width = out->width / op->turns;
            memcpy(row_of(out, row) + turn * width, x, width * sizeof *x);
            x += width;
        }
    }
}

EXPORT void op_activate(const Context *context, const Rowwise *op) { each_row(context, activate_row, op, &op->out); }
EXPORT void op_weigh(const Context *context, const Rowwise *op) { each_row(context, weigh_row, op, &op->out); }
EXPORT void op_soft_cap(const Context *context, const Rowwise *op) { each_row(context, cap_row, op, &op->out); }
EXPORT void op_capture(const Context *context, const Rowwise *op) { each_row(context, capture_row, op, &op->x); }
EXPORT void op_unfuse(const Context *context, const Unfuse *op) { each_row(context, unfuse_row, op, &op->x); }

EXPORT void op_clear(const Context *context, const Buffer *out) {
    memset(out->values, 0, (size_t)live_rows(context, out) * out->width * sizeof(float));
}

// From the logits of some tokens to those of all.
#include "common/step.h"

static void scatter_row(const Context* ctx, const void* argument, int row) {
    const ScatterLogitsArgs* op = argument;
    float* out = row_of(&op->out, row);
    for (int token = 0; token < op->out.width; token++) out[token] = op->unlisted;
    for (int index = 0; index < op->x.width; index++) {
        const uint64_t token = index + (uint64_t)op->offsets[index];
        if (token < (uint64_t)op->out.width) out[token] = row_of(&op->x, row)[index];
    }
}

void op_scatter_logits(const Context* ctx, const ScatterLogitsArgs* op) { for_each_row(ctx, scatter_row, op, &op->x); }

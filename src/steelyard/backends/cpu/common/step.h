// Helpers for the rows of a step. The structs that ops receive are in abi.h, which header.py generates.
#pragma once

#include "abi.h"
#include "common/pool.h"

static inline int live_rows(const Context* ctx, const Buffer* buffer) {
    return buffer->output_rows ? ctx->header->outputs : ctx->header->rows;
}

static inline float* row_of(const Buffer* buffer, int row) { return buffer->values + (size_t)row * buffer->width; }

// The slot that gets a snapshot of the recurrent state after a row of the step, or -1. See step_table.py.
static inline int slot_after(const Context* ctx, int row) {
    return ((const int32_t*)(ctx->rows + ctx->header->rows))[1 + row];
}

// Calls task(ctx, op, row) for each live row of `buffer`. Threads take rows in runs long enough to repay the hand-over.
typedef void RowTask(const Context* ctx, const void* op, int row);
void for_each_row(const Context* ctx, RowTask* task, const void* op, const Buffer* buffer);

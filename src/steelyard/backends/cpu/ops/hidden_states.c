// The hidden states that a prediction layer carries: [page][place][channel], in BF16 whatever the KV cache's type.
#include "common/kv_cache.h"

static uint16_t* state_at(const Context* ctx, const Cache* recent, const RowEntry* row, int position) {
    return (uint16_t*)keys_at(ctx, recent, row, position, 0) + position % RECENT * recent->head_size;
}

static void keep_row(const Context* ctx, const void* argument, int index) {
    const KeepRecentArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    const SpanEntry* span = &ctx->spans[row->span];
    const bool is_replaced = index + RECENT < span->first_row + span->rows && row->position % PAGE + RECENT < PAGE;
    if (is_replaced) return;
    uint16_t* state = state_at(ctx, &op->recent, row, row->position);
    for (int channel = 0; channel < op->x.width; channel++) {
        uint32_t bits;
        memcpy(&bits, row_of(&op->x, index) + channel, sizeof bits);
        state[channel] = (bits + 0x8000) >> 16;
    }
}

void op_keep_recent(const Context* ctx, const KeepRecentArgs* op) { for_each_row(ctx, keep_row, op, &op->x); }

static void recall_row(const Context* ctx, const void* argument, int index) {
    const RecallPreviousArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    float* out = row_of(&op->out, index);
    if (index > ctx->spans[row->span].first_row) {
        memcpy(out, row_of(&op->x, index - 1), op->out.width * sizeof *out);
        return;
    }
    const int position = row->position - op->lag;
    const uint16_t* state = position >= 0 ? state_at(ctx, &op->recent, row, position) : NULL;
    for (int channel = 0; channel < op->out.width; channel++) {
        const uint32_t bits = state ? (uint32_t)state[channel] << 16 : 0;
        memcpy(out + channel, &bits, sizeof bits);
    }
}

void op_recall_previous(const Context* ctx, const RecallPreviousArgs* op) {
    for_each_row(ctx, recall_row, op, &op->out);
}

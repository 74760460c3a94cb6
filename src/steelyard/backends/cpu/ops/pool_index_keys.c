// An indexer's queries, and its keys for runs of tokens, which are means.
//
// A span's rows are summed in order, so it makes no difference where a sequence is cut into steps.
#include "common/kv_cache.h"
#include "ops/elementwise.h"
#include "ops/rope.h"

typedef struct {
    const Context* ctx;
    const PoolIndexKeysArgs* op;
} Job;

static void turn_queries(const Context* ctx, const void* argument, int index) {
    const PoolIndexKeysArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    CosSin table;
    shifted_cos_sin(&op->rope, &ctx->spans[row->span], row->position, &op->shifts, index, &table);
    float* q = row_of(&op->q, index);
    memcpy(q, row_of(&op->queries, index), op->q.width * sizeof *q);
    for (int head = 0; head < op->head_weights.width; head++) {
        norm_and_rope(&op->q_norm, &table, q + head * op->cache.head_size);
        row_of(&op->head_weights, index)[head] = 1;
    }
}

// An item is one span.
static void pool_span(const void* argument, int item) {
    const Context* ctx = ((const Job*)argument)->ctx;
    const PoolIndexKeysArgs* op = ((const Job*)argument)->op;
    const SpanEntry* span = &ctx->spans[item];
    const int size = op->cache.head_size;
    const int run = op->cache.ratio;
    const size_t bytes = size * sizeof(float);
    float sum[MAX_HEAD_SIZE] = {0};
    if (span->source_slot >= 0) memcpy(sum, op->pending + span->source_slot * size, bytes);
    for (int done = 1; done <= span->rows; done++) {
        const int index = span->first_row + done - 1;
        const RowEntry* row = &ctx->rows[index];
        add_scaled(sum, 1, row_of(&op->keys, index) + op->keys.width - size, size);
        if ((row->position + 1) % run == 0) {
            CosSin table;
            shifted_cos_sin(&op->rope, span, row->position + 1 - run, &op->run_shifts, index, &table);
            for (int channel = 0; channel < size; channel++) sum[channel] /= run;
            norm_and_rope(&op->k_norm, &table, sum);
            store_value(ctx, &op->cache, row, row->position, 0, sum);
            memset(sum, 0, bytes);
        }
        const int snapshot = slot_after(ctx, index);
        if (snapshot >= 0) memcpy(op->pending + snapshot * size, sum, bytes);
    }
    memcpy(op->pending + span->own_slot * size, sum, bytes);
}

void op_pool_index_keys(const Context* ctx, const PoolIndexKeysArgs* op) {
    for_each_row(ctx, turn_queries, op, &op->q);
    pool_run(ctx->pool, pool_span, &(Job){ctx, op}, ctx->header->spans);
}

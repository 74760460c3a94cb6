// Attention over a sliding window and a compressed past, in which one entry is every head's key and value.
#include "ops/rope.h"
#include "ops/sparse_attention.h"

static void rope_index_queries_row(const Context* ctx, const void* argument, int index) {
    const RopeIndexQueriesArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], row->position, &table);
    rope_last(&table, row_of(&op->q, index), op->q.width, op->head_size);
}

void op_rope_index_queries(const Context* ctx, const RopeIndexQueriesArgs* op) {
    for_each_row(ctx, rope_index_queries_row, op, &op->q);
}

// The values were turned by their own positions. Turning a result back by its row's leaves only their distances.
static void turn_back_row(const Context* ctx, const void* argument, int index) {
    const PagedCompressedAttentionArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    const Buffer* out = &op->attention.out;
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], -row->position, &table);
    rope_last(&table, row_of(out, index), out->width, op->attention.window.head_size);
}

void op_paged_compressed_attention(const Context* ctx, const PagedCompressedAttentionArgs* op) {
    sparse_attention(ctx, &op->attention);
    for_each_row(ctx, turn_back_row, op, &op->attention.out);
}

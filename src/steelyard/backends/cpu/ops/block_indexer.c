// The indexer that chooses blocks of tokens for each KV head. Like the other, it takes SPLIT_ROWS rows at a time.
#include <math.h>

#include "common/kv_cache.h"
#include "ops/indexer.h"

typedef struct {
    const Context* ctx;
    const IndexerTopBlocksArgs* op;
    int first_row;
    int top_k;
    int longest;  // the most blocks that one of the rows in hand scores
} Job;

static int blocks_seen(const Job* job, int index) { return job->ctx->rows[index].position / job->op->block + 1; }

// A row that sees no more blocks than it may choose scores none.
static int blocks_scored(const Job* job, int index) {
    return blocks_seen(job, index) > job->top_k ? blocks_seen(job, index) : 0;
}

static float* scores_of(const Job* job, int index, int head) {
    return job->op->scores + ((size_t)(index - job->first_row) * job->op->heads + head) * job->longest;
}

// The product of a query with the first of `keys`.
static float product_with(const float* q, const Entries keys, int size) {
    floats sum = {0};
    for (int channel = 0; channel < size; channel += LANES) {
        const floats key = load_first(keys[channel / PANEL][0] + channel % PANEL, size - channel);
        sum = multiply_add(load_first(q + channel, size - channel), key, sum);
    }
    return sum_lanes(sum);
}

// An item is one block of one row. Heads are too few to fill a panel, so a vector's lanes are channels.
static void score_block(const void* argument, int item) {
    const Job* job = argument;
    const IndexerTopBlocksArgs* op = job->op;
    const int index = job->first_row + item / job->longest;
    const int block = item % job->longest;
    if (block >= blocks_scored(job, index)) return;

    const bool is_local = blocks_seen(job, index) - block <= op->local_blocks;
    for (int head = 0; head < op->heads; head++) scores_of(job, index, head)[block] = is_local ? INFINITY : -INFINITY;
    if (is_local) return;
    const RowEntry* row = &job->ctx->rows[index];
    const int size = op->cache.head_size;
    const int end = min_int((block + 1) * op->block, row->position + 1);
    for (int entry = block * op->block; entry < end; entry++) {
        _Alignas(CACHE_LINE) Entries keys;
        load_entry(job->ctx, &op->cache, row, entry, keys, 0);
        for (int head = 0; head < op->heads; head++) {
            const float product = product_with(row_of(&op->q, index) + head * size, keys, size);
            float* score = scores_of(job, index, head) + block;
            if (product > *score) *score = product;
        }
    }
}

// An item is one head of one row.
static void choose_blocks(const void* argument, int item) {
    const Job* job = argument;
    const int index = job->first_row + item / job->op->heads;
    const int head = item % job->op->heads;
    int32_t* chosen = (int32_t*)row_of(&job->op->topk_indices, index) + head * job->top_k;
    choose_best(scores_of(job, index, head), blocks_seen(job, index), job->top_k, chosen);
}

void op_indexer_top_blocks(const Context* ctx, const IndexerTopBlocksArgs* op) {
    Job job = {.ctx = ctx, .op = op, .top_k = op->topk_indices.width / op->heads};
    for (; job.first_row < ctx->header->rows; job.first_row += SPLIT_ROWS) {
        const int rows = min_int(SPLIT_ROWS, ctx->header->rows - job.first_row);
        job.longest = 0;
        for (int index = job.first_row; index < job.first_row + rows; index++) {
            job.longest = max_int(job.longest, blocks_scored(&job, index));
        }
        pool_run(ctx->pool, score_block, &job, rows * job.longest);
        pool_run(ctx->pool, choose_blocks, &job, rows * op->heads);
    }
}

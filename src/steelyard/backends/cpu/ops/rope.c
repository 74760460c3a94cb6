// RoPE on queries and keys, fused with their norms and with the write to the KV cache.
// A work item is one row of a few KV heads, with the query heads that read them.
#include "ops/rope.h"

#include <math.h>

#include "common/kv_cache.h"
#include "ops/norm.h"

enum { ITEM_HEADS = 8 };

typedef struct {
    const Context* ctx;
    const RopeAndCacheArgs* op;
} Job;

void shifted_cos_sin(const Rope* rope, const SpanEntry* span, int position, const Buffer* shifts, int row,
                     CosSin* table) {
    const float* own = shifts && shifts->values ? row_of(shifts, row) : NULL;
    const RopeFactors* factors = &rope->factors[span->long_rope];
    table->pairs = rope->pairs;
    table->interleaved = rope->interleaved;
    for (int pair = 0; pair < rope->pairs; pair++) {
        float frequency = factors->frequencies[pair];
        if (factors->divisors.bytes) frequency /= load_vector(&factors->divisors, pair)[0];
        float angle = (own ? position + own[pair] : position) * frequency;
        table->cos[pair] = cosf(angle) * rope->magnitude;
        table->sin[pair] = sinf(angle) * rope->magnitude;
    }
}

void compute_cos_sin(const Rope* rope, const SpanEntry* span, int position, CosSin* table) {
    shifted_cos_sin(rope, span, position, NULL, 0, table);
}

// Pair i is channels i * step and i * step + gap.
INLINE void rope_pairs(const CosSin* restrict table, float* restrict head, int step, int gap) {
    for (int pair = 0; pair < table->pairs; pair++) {
        float first = head[pair * step];
        float second = head[pair * step + gap];
        head[pair * step] = first * table->cos[pair] - second * table->sin[pair];
        head[pair * step + gap] = second * table->cos[pair] + first * table->sin[pair];
    }
}

static void apply_rope(const CosSin* table, float* head) {
    if (table->interleaved) {
        rope_pairs(table, head, 2, 1);
    } else {
        rope_pairs(table, head, 1, table->pairs);
    }
}

void rope_last(const CosSin* table, float* heads, int width, int size) {
    for (int end = size; end <= width; end += size) apply_rope(table, heads + end - 2 * table->pairs);
}

void norm_and_rope(const RmsNorm* norm, const CosSin* table, float* head) {
    if (norm->scale.bytes) rms_norm(norm, head, head);
    apply_rope(table, head);
}

// Rows vary fastest, so that one thread fills a page: its tokens share every cache line of the keys.
static void rope_and_cache(const void* argument, int item) {
    const Context* ctx = ((const Job*)argument)->ctx;
    const RopeAndCacheArgs* op = ((const Job*)argument)->op;
    const Cache* cache = &op->cache;
    int index = item % ctx->header->rows;
    int first_head = item / ctx->header->rows * ITEM_HEADS;
    int size = cache->head_size;
    int gqa_ratio = op->q.width / op->k.width;
    const RowEntry* row = &ctx->rows[index];

    CosSin table;
    shifted_cos_sin(&op->rope, &ctx->spans[row->span], row->position, &op->shifts, index, &table);
    for (int head = first_head; head < min_int(first_head + ITEM_HEADS, cache->heads); head++) {
        for (int query = head * gqa_ratio; query < (head + 1) * gqa_ratio; query++) {
            float* q = row_of(&op->q, index) + query * size;
            norm_and_rope(&op->q_norm, &table, q);
            if (op->norms_late) unit_rms_norm(op->late_norm_eps, q, q, size);
        }
        float key[MAX_HEAD_SIZE];
        memcpy(key, row_of(&op->k, index) + head * size, size * sizeof *key);
        norm_and_rope(&op->k_norm, &table, key);
        if (op->norms_late) unit_rms_norm(op->late_norm_eps, key, key, size);
        const float* value = row_of(&op->v, index) + head * cache->value_size;
        float normed[MAX_HEAD_SIZE];
        if (op->norms_v) {
            unit_rms_norm(op->v_norm_eps, value, normed, cache->value_size);
            value = normed;
        }
        store_key(ctx, cache, row, row->position, head, key);
        store_value(ctx, cache, row, row->position, head, value);
    }
}

void op_rope_and_cache(const Context* ctx, const RopeAndCacheArgs* op) {
    int items = ctx->header->rows * ceil_div(op->cache.heads, ITEM_HEADS);
    pool_run(ctx->pool, rope_and_cache, &(Job){ctx, op}, items);
}

static void rope_queries_row(const Context* ctx, const void* argument, int index) {
    const RopeQueriesArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], row->position + op->offset, &table);
    for (int first = 0; first < op->q.width; first += op->head_size) {
        norm_and_rope(&op->q_norm, &table, row_of(&op->q, index) + first);
    }
}

void op_rope_queries(const Context* ctx, const RopeQueriesArgs* op) { for_each_row(ctx, rope_queries_row, op, &op->q); }

static void rope_and_cache_entry_row(const Context* ctx, const void* argument, int index) {
    const RopeAndCacheEntryArgs* op = argument;
    const Cache* cache = &op->cache;
    const RowEntry* row = &ctx->rows[index];
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], row->position, &table);
    float* q = row_of(&op->q, index);
    for (int first = 0; op->norms_q && first < op->q.width; first += op->head_size) {
        unit_rms_norm(op->norm.eps, q + first, q + first, op->head_size);
    }
    rope_last(&table, q, op->q.width, op->head_size);

    float entry[MAX_HEAD_SIZE];
    memcpy(entry, row_of(&op->kv, index), cache->head_size * sizeof *entry);
    rms_norm(&op->norm, entry, entry);
    rope_last(&table, entry, cache->head_size, cache->head_size);
    store_value(ctx, cache, row, row->position, 0, entry);
}

void op_rope_and_cache_entry(const Context* ctx, const RopeAndCacheEntryArgs* op) {
    for_each_row(ctx, rope_and_cache_entry_row, op, &op->q);
}

static void rope_and_cache_index_key_row(const Context* ctx, const void* argument, int index) {
    const RopeAndCacheIndexKeyArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    const int size = op->cache.head_size;
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], row->position, &table);
    for (int first = 0; first < op->q.width; first += size) apply_rope(&table, row_of(&op->q, index) + first);

    float key[MAX_HEAD_SIZE];
    memcpy(key, row_of(&op->k, index), size * sizeof *key);
    if (op->norm.scale.bytes) {
        float sum = 0;
        for (int channel = 0; channel < size; channel++) sum += key[channel];
        for (int channel = 0; channel < size; channel++) key[channel] -= sum / size;
        rms_norm(&op->norm, key, key);
        for (int channel = 0; channel < size; channel++) key[channel] += element_at(&op->bias, channel);
    }
    apply_rope(&table, key);
    store_value(ctx, &op->cache, row, row->position, 0, key);
}

void op_rope_and_cache_index_key(const Context* ctx, const RopeAndCacheIndexKeyArgs* op) {
    for_each_row(ctx, rope_and_cache_index_key_row, op, &op->q);
}

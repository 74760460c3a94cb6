// The indexer of sparse attention: it scores a small key of every entry, and chooses the best.
//
// It takes SPLIT_ROWS rows at a time, so that their scores fit a small region however long the step is.
#include "ops/indexer.h"

#include "common/rank.h"
#include "ops/sparse_attention.h"

enum {
    ITEM_ENTRIES = 16 * PAGE,  // enough to repay gathering the queries
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS,
};

typedef struct {
    const Context* ctx;
    const IndexerTopKArgs* op;
    int first_row;
    int longest;  // the most entries that one of the rows in hand scores
} Job;

// A row that sees no more entries than it may choose scores none.
static int entries_scored(const Job* job, int index) {
    const int seen = entries_seen(&job->op->cache, &job->ctx->rows[index]);
    return seen > job->op->topk_indices.width ? seen : 0;
}

static float* scores_of(const Job* job, int index) {
    return job->op->scores + (size_t)(index - job->first_row) * job->longest;
}

// The sum over a panel's heads of weight * relu(product).
INLINE float weigh_heads(const float products[PANEL], const float weights[PANEL]) {
    floats sum = {0};
    UNROLL for (int lane = 0; lane < PANEL; lane += LANES) {
        sum = multiply_add(maximum(splat(0), load(products + lane)), load(weights + lane), sum);
    }
    return sum_lanes(sum);
}

// An item is a run of one row's entries.
static void score_run(const void* argument, int item) {
    const Job* job = argument;
    const IndexerTopKArgs* op = job->op;
    const int runs = ceil_div(job->longest, ITEM_ENTRIES);
    const int index = job->first_row + item / runs;
    const int start = item % runs * ITEM_ENTRIES;
    const int end = min_int(start + ITEM_ENTRIES, entries_scored(job, index));
    if (end <= start) return;

    const int size = op->cache.head_size;
    float* scores = scores_of(job, index);
    memset(scores + start, 0, (end - start) * sizeof *scores);
    for (int first_head = 0; first_head < op->head_weights.width; first_head += PANEL) {
        const int heads = min_int(PANEL, op->head_weights.width - first_head);
        _Alignas(CACHE_LINE) QueryPanel queries;
        float weights[PANEL] = {0};
        gather_queries(row_of(&op->q, index) + first_head * size, heads, size, 1, queries);
        memcpy(weights, row_of(&op->head_weights, index) + first_head, heads * sizeof *weights);
        for (int first = start; first < end; first += PAGE) {
            const int count = min_int(PAGE, end - first);
            _Alignas(CACHE_LINE) Entries keys;
            _Alignas(CACHE_LINE) float products[PAGE][PANEL];
            for (int place = 0; place < count; place++) {
                load_entry(job->ctx, &op->cache, &job->ctx->rows[index], first + place, keys, place);
            }
            score_entries(queries, size, keys, count, products);
            for (int place = 0; place < count; place++) scores[first + place] += weigh_heads(products[place], weights);
        }
    }
}

INLINE uint32_t unsigned_rank(float score) { return (uint32_t)rank_of(score) ^ 0x80000000; }

// The lowest rank that is chosen, and how many of the entries with just that rank are.
typedef struct {
    uint32_t rank;
    int ties;
} Threshold;

// A radix select: each pass over the scores settles one more digit of the threshold, from the highest.
static Threshold find_threshold(const float* scores, int count, int top_k) {
    Threshold threshold = {0, top_k};
    uint32_t settled = 0;  // a mask
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int histogram[DIGITS] = {0};
        for (int entry = 0; entry < count; entry++) {
            const uint32_t rank = unsigned_rank(scores[entry]);
            if ((rank & settled) == threshold.rank) histogram[(rank >> shift) % DIGITS]++;
        }
        uint32_t digit = DIGITS - 1;
        for (; histogram[digit] < threshold.ties; digit--) threshold.ties -= histogram[digit];
        threshold.rank |= digit << shift;
        settled |= (uint32_t)(DIGITS - 1) << shift;
    }
    return threshold;
}

void choose_best(const float* scores, int seen, int top_k, int32_t* chosen) {
    if (seen <= top_k) {
        for (int place = 0; place < top_k; place++) chosen[place] = place < seen ? place : -1;
        return;
    }
    Threshold threshold = find_threshold(scores, seen, top_k);
    for (int entry = 0; entry < seen; entry++) {
        const uint32_t rank = unsigned_rank(scores[entry]);
        if (rank > threshold.rank || (rank == threshold.rank && threshold.ties-- > 0)) *chosen++ = entry;
    }
}

// An item is one row.
static void choose_entries(const void* argument, int item) {
    const Job* job = argument;
    const Buffer* lists = &job->op->topk_indices;
    const int index = job->first_row + item;
    const int seen = entries_seen(&job->op->cache, &job->ctx->rows[index]);
    choose_best(scores_of(job, index), seen, lists->width, (int32_t*)row_of(lists, index));
}

void op_indexer_top_k(const Context* ctx, const IndexerTopKArgs* op) {
    for (Job job = {.ctx = ctx, .op = op}; job.first_row < ctx->header->rows; job.first_row += SPLIT_ROWS) {
        const int rows = min_int(SPLIT_ROWS, ctx->header->rows - job.first_row);
        job.longest = 0;
        for (int index = job.first_row; index < job.first_row + rows; index++) {
            job.longest = max_int(job.longest, entries_scored(&job, index));
        }
        pool_run(ctx->pool, score_run, &job, rows * ceil_div(job.longest, ITEM_ENTRIES));
        pool_run(ctx->pool, choose_entries, &job, rows);
    }
}

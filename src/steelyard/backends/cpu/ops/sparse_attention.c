// Attention to a list of entries, which are latents or else tokens' keys and values. It reads no other entry.
//
// A list is cut into segments, each with its own softmax maximum. Threads share out the segments of SPLIT_ROWS rows at
// a time, and then merge them in order. A row's arithmetic depends on nothing but its own list.
#include "ops/sparse_attention.h"

#include <math.h>

#include "common/matmul_float.h"
#include "ops/matmul.h"

typedef struct {
    const Context* ctx;
    const SparseAttention* op;
    int heads;
    int kv_heads;
    int panels;  // of the heads that share one
    int size;    // of an entry
    int value_size;
    int first_row;
    int segments;  // of the longest list, among the rows in hand
} Job;

void gather_queries(const float* q, int heads, int size, float scale, QueryPanel panel) {
    if (heads < PANEL) memset(panel, 0, size * sizeof *panel);
    for (int head = 0; head < heads; head++, q += size) {
        for (int channel = 0; channel < size; channel++) panel[channel][head] = q[channel] * scale;
    }
}

void score_entries(const QueryPanel queries, int size, const Entries entries, int count, float (*scores)[PANEL]) {
    memset(scores, 0, count * sizeof *scores);
    for (int first = 0; first < size; first += PANEL) {
        const Tile slab = {.rows = count, .values = entries[first / PANEL][0]};
        dequantized_gemm(queries + first, 0, min_int(PANEL, size - first), PANEL, &slab, scores);
    }
}

static int window_entries(const SparseAttention* op, const RowEntry* row) {
    return op->window.data ? min_int(row->position + 1, op->window.window) : 0;
}

static int top_k(const SparseAttention* op) { return op->topk_indices.width / (op->by_kv_head ? op->past.heads : 1); }

// The runs that the step's row `index` chose for a KV head, or null if it takes all of the past.
static const int32_t* chosen_runs(const SparseAttention* op, int index, int kv_head) {
    if (!op->topk_indices.values) return NULL;
    return (const int32_t*)row_of(&op->topk_indices, index) + op->by_kv_head * kv_head * top_k(op);
}

// The entries of the runs that were chosen, among the `seen` entries of a row's past.
static int entries_chosen(const SparseAttention* op, const int32_t* chosen, int seen) {
    if (!op->chooses_unfinished) return min_int(seen / op->run, top_k(op)) * op->run;
    const int last = min_int(ceil_div(seen, op->run), top_k(op)) - 1;
    return last * op->run + min_int(op->run, seen - chosen[last] * op->run);
}

static int list_length(const Job* job, int index, int kv_head) {
    const SparseAttention* op = job->op;
    const RowEntry* row = &job->ctx->rows[index];
    const int32_t* chosen = chosen_runs(op, index, kv_head);
    int past = op->past.data ? entries_seen(&op->past, row) : 0;
    if (chosen) past = entries_chosen(op, chosen, past) + (op->tail ? past % op->run : 0);
    return window_entries(op, row) + past;
}

// The number in the past of the i-th entry that a row takes from there.
static int past_entry(const SparseAttention* op, const RowEntry* row, const int32_t* chosen, int i) {
    if (!chosen) return i;
    const int seen = entries_seen(&op->past, row);
    const int run = i < entries_chosen(op, chosen, seen) ? chosen[i / op->run] : seen / op->run;
    return run * op->run + i % op->run;
}

// Reads `count` entries of the list of the step's row `index`, from `first` on. Of two planes, `keys` chooses one.
static void gather_entries(const Job* job, int index, int kv_head, bool keys, int first, int count, Entries entries) {
    const SparseAttention* op = job->op;
    const RowEntry* row = &job->ctx->rows[index];
    const int32_t* chosen = chosen_runs(op, index, kv_head);
    const int recent = window_entries(op, row);
    for (int place = 0; place < count; place++) {
        const int in_past = first + place - recent;
        if (in_past < 0) {
            load_entry(job->ctx, &op->window, row, row->position + 1 + in_past, entries, place);
            continue;
        }
        const int position = entry_position(&op->past, past_entry(op, row, chosen, in_past));
        (keys ? load_key : load_value)(job->ctx, &op->past, row, position, kv_head, entries, place);
    }
}

// Turns each head's scores into weights, as [head][entry], and gives its largest score and the weights' sum.
static void softmax_heads(float (*scores)[PANEL], int count, float (*weights)[LIST_SEGMENT], float* largest,
                          float* sums) {
    for (int lane = 0; lane < PANEL; lane += LANES) {
        floats top = splat(-INFINITY);
        floats sum = {0};
        for (int entry = 0; entry < count; entry++) top = maximum(load(scores[entry] + lane), top);
        for (int entry = 0; entry < count; entry++) {
            floats weight = exp_negative(load(scores[entry] + lane) - top);
            UNROLL for (int head = 0; head < LANES; head++) weights[lane + head][entry] = weight[head];
            sum += weight;
        }
        store(largest + lane, top);
        store(sums + lane, sum);
    }
}

// A partial is a head's largest score in one segment, the sum of its weights, and then the values under them.
static float* partial_of(const Job* job, int index, int segment, int head) {
    const size_t number = ((size_t)(index - job->first_row) * job->segments + segment) * job->heads + head;
    return job->op->partials + number * (PARTIAL_HEADER + job->value_size);
}

// An item is one segment of one row, with one panel of heads.
static void attend_segment(const void* argument, int item) {
    const Job* job = argument;
    const int panels = job->kv_heads * job->panels;
    const int sharing = job->heads / job->kv_heads;
    const int kv_head = item % panels / job->panels;
    const int skipped = item % job->panels * PANEL;
    const int first_head = kv_head * sharing + skipped;
    const int segment = item / panels % job->segments;
    const int index = job->first_row + item / panels / job->segments;
    const int heads = min_int(PANEL, sharing - skipped);
    const int count = min_int(LIST_SEGMENT, list_length(job, index, kv_head) - segment * LIST_SEGMENT);
    const bool has_keys = job->op->past.planes == 2;
    if (count <= 0) return;

    _Alignas(CACHE_LINE) QueryPanel queries;
    _Alignas(CACHE_LINE) Entries entries[LIST_SEGMENT / PAGE];
    _Alignas(CACHE_LINE) float scores[LIST_SEGMENT][PANEL];
    gather_queries(row_of(&job->op->q, index) + first_head * job->size, heads, job->size, job->op->scale, queries);
    for (int first = 0; first < count; first += PAGE) {
        const int here = min_int(PAGE, count - first);
        const int start = segment * LIST_SEGMENT + first;
        gather_entries(job, index, kv_head, has_keys, start, here, entries[first / PAGE]);
        score_entries(queries, job->size, entries[first / PAGE], here, scores + first);
        if (has_keys) gather_entries(job, index, kv_head, false, start, here, entries[first / PAGE]);
    }

    _Alignas(CACHE_LINE) float weights[PANEL][LIST_SEGMENT];
    float largest[PANEL];
    float sums[PANEL];
    softmax_heads(scores, count, weights, largest, sums);
    for (int head = 0; head < heads; head++) {
        float* partial = partial_of(job, index, segment, first_head + head);
        partial[0] = largest[head];
        partial[1] = sums[head];
    }

    const Tile tile = {.rows = heads, .values = weights[0]};
    float* out = partial_of(job, index, segment, first_head) + PARTIAL_HEADER;
    for (int channel = 0; channel < job->value_size; channel += PANEL) {
        _Alignas(CACHE_LINE) Sums values;
        memset(values, 0, heads * sizeof *values);
        for (int first = 0; first < count; first += PAGE) {
            const int here = min_int(PAGE, count - first);
            dequantized_gemm(entries[first / PAGE][channel / PANEL], first, here, LIST_SEGMENT, &tile, values);
        }
        write_sums(out + channel, PARTIAL_HEADER + job->value_size, job->value_size - channel, heads, values, false);
    }
}

// An item is one head of one row. A sink has no value, so it only adds to the weights' sum.
static void merge_segments(const void* argument, int item) {
    const Job* job = argument;
    const SparseAttention* op = job->op;
    const int index = job->first_row + item / job->heads;
    const int head = item % job->heads;
    const int size = job->value_size;
    const int segments = ceil_div(list_length(job, index, head * job->kv_heads / job->heads), LIST_SEGMENT);
    float top = -INFINITY;
    for (int segment = 0; segment < segments; segment++) top = fmaxf(top, partial_of(job, index, segment, head)[0]);

    float* restrict out = row_of(&op->out, index) + head * size;
    float sum = op->sinks.bytes ? expf(element_at(&op->sinks, head) - top) : 0;
    memset(out, 0, size * sizeof *out);
    for (int segment = 0; segment < segments; segment++) {
        const float* restrict partial = partial_of(job, index, segment, head);
        const float share = exp_negative(splat(partial[0] - top))[0];
        sum += share * partial[1];
        for (int channel = 0; channel < size; channel++) out[channel] += share * partial[PARTIAL_HEADER + channel];
    }
    const float reciprocal = segments ? 1 / sum : 0;
    for (int channel = 0; channel < size; channel++) out[channel] *= reciprocal;
}

void sparse_attention(const Context* ctx, const SparseAttention* op) {
    Job job = {.ctx = ctx, .op = op, .size = (op->past.data ? op->past : op->window).head_size};
    job.heads = op->q.width / job.size;
    job.kv_heads = op->past.data ? op->past.heads : 1;
    job.panels = ceil_div(job.heads / job.kv_heads, PANEL);
    job.value_size = op->out.width / job.heads;
    for (; job.first_row < ctx->header->rows; job.first_row += SPLIT_ROWS) {
        const int rows = min_int(SPLIT_ROWS, ctx->header->rows - job.first_row);
        job.segments = 0;
        for (int index = job.first_row; index < job.first_row + rows; index++) {
            for (int kv_head = 0; kv_head < job.kv_heads; kv_head++) {
                job.segments = max_int(job.segments, ceil_div(list_length(&job, index, kv_head), LIST_SEGMENT));
            }
        }
        pool_run(ctx->pool, attend_segment, &job, rows * job.segments * job.kv_heads * job.panels);
        pool_run(ctx->pool, merge_segments, &job, rows * job.heads);
    }
}

void op_paged_sparse_attention(const Context* ctx, const PagedSparseAttentionArgs* op) {
    sparse_attention(ctx, &op->attention);
}

// The compressor, which pools each run of tokens into one entry of its cache.
//
// A work item of the pooling is a strip of one span's channels. It takes the span's rows in order, so it makes no
// difference where a sequence is cut into steps. The norm needs whole entries, and is a second pass.
#include <math.h>

#include "common/kv_cache.h"
#include "ops/norm.h"
#include "ops/rope.h"

enum { STRIP = 64 };  // channels

typedef struct {
    const Context* ctx;
    const CompressArgs* op;
    int strips;  // of each span
} Job;

// Some channels of an entry, in the states. There a run is a line of kv and a line of gates for each of its tokens.
typedef struct {
    const CompressArgs* op;
    int first;
    int count;
    int size;    // of an entry, and so of a line
    int ratio;   // tokens of a run
    int halves;  // 2 where runs overlap, else 1
} Strip;

static size_t run_floats(const Strip* strip) { return (size_t)strip->ratio * 2 * strip->size; }

static float* pending_run(const Strip* strip, int slot, int half) {
    return strip->op->pending + (slot * strip->halves + half) * run_floats(strip) + strip->first;
}

static float* overlap_run(const Strip* strip, int slot) {
    return strip->op->overlap + slot * run_floats(strip) + strip->first;
}

static void copy_tokens(const Strip* strip, const float* from, float* to, int tokens) {
    for (size_t line = 0; line < 2 * (size_t)tokens; line++) {
        memcpy(to + line * strip->size, from + line * strip->size, strip->count * sizeof *to);
    }
}

// Copies the state of a sequence of `length` tokens. The rest of a slot is written before it is read.
static void copy_state(const Strip* strip, int from, int to, int length) {
    if (from == to) return;
    for (int half = 0; half < strip->halves; half++) {
        copy_tokens(strip, pending_run(strip, from, half), pending_run(strip, to, half), length % strip->ratio);
    }
    if (strip->op->overlap && length >= strip->ratio) {
        copy_tokens(strip, overlap_run(strip, from), overlap_run(strip, to), strip->ratio);
    }
}

// Makes the step's row `index` the pending run's token number `token`.
static void append_token(const Strip* strip, int slot, int index, int token) {
    const CompressArgs* op = strip->op;
    for (int half = 0; half < strip->halves; half++) {
        const int first = half * strip->size + strip->first;
        float* kv = pending_run(strip, slot, half) + (size_t)token * 2 * strip->size;
        memcpy(kv, row_of(&op->kv, index) + first, strip->count * sizeof *kv);
        for (int channel = 0; channel < strip->count; channel += LANES) {
            const int left = strip->count - channel;
            floats gate = load_first(row_of(&op->gate, index) + first + channel, left);
            gate += load_vector(&op->position_bias, token * op->gate.width + first + channel);
            store_first(kv + strip->size + channel, gate, left);
        }
    }
}

// out = sum(softmax(gate) * kv), over the tokens of `count` runs.
static void pool_runs(const Strip* strip, const float* const* runs, int count, float* out) {
    const size_t end = run_floats(strip);
    const size_t step = 2 * strip->size;
    for (int channel = 0; channel < strip->count; channel += LANES) {
        const int left = strip->count - channel;
        floats top = splat(-INFINITY);
        for (int run = 0; run < count; run++) {
            const float* gates = runs[run] + strip->size + channel;
            for (size_t at = 0; at < end; at += step) top = maximum(load_first(gates + at, left), top);
        }
        floats sum = {0};
        floats pooled = {0};
        for (int run = 0; run < count; run++) {
            const float* kv = runs[run] + channel;
            for (size_t at = 0; at < end; at += step) {
                const floats weight = exp_negative(load_first(kv + strip->size + at, left) - top);
                sum += weight;
                pooled = multiply_add(weight, load_first(kv + at, left), pooled);
            }
        }
        store_first(out + channel, pooled / sum, left);
    }
}

static void finish_run(const Strip* strip, int slot, bool is_first_run, float* out) {
    const float* runs[2] = {pending_run(strip, slot, strip->halves - 1)};
    int count = 1;
    if (strip->op->overlap && !is_first_run) runs[count++] = overlap_run(strip, slot);
    pool_runs(strip, runs, count, out);
    if (strip->op->overlap) copy_tokens(strip, pending_run(strip, slot, 0), overlap_run(strip, slot), strip->ratio);
}

static void pool_strip(const void* argument, int item) {
    const Job* job = argument;
    const CompressArgs* op = job->op;
    const SpanEntry* span = &job->ctx->spans[item / job->strips];
    const int size = op->cache.head_size;
    const int ratio = op->cache.ratio;
    const int first = item % job->strips * STRIP;
    const Strip strip = {op, first, min_int(STRIP, size - first), size, ratio, op->overlap ? 2 : 1};

    const int start = job->ctx->rows[span->first_row].position;
    if (span->source_slot >= 0) copy_state(&strip, span->source_slot, span->own_slot, start);
    for (int row = 0; row < span->rows; row++) {
        const int index = span->first_row + row;
        const int length = start + row + 1;
        append_token(&strip, span->own_slot, index, (length - 1) % ratio);
        if (length % ratio == 0)
            finish_run(&strip, span->own_slot, length == ratio, row_of(&op->pooled, index) + first);
        const int snapshot = slot_after(job->ctx, index);
        if (snapshot >= 0) copy_state(&strip, span->own_slot, snapshot, length);
    }
}

static void cache_entry(const Context* ctx, const void* argument, int index) {
    const CompressArgs* op = argument;
    const RowEntry* row = &ctx->rows[index];
    const int length = row->position + 1;
    if (length % op->cache.ratio) return;

    float* entry = row_of(&op->pooled, index);
    CosSin table;
    compute_cos_sin(&op->rope, &ctx->spans[row->span], length - op->cache.ratio, &table);
    if (op->norm.scale.bytes) rms_norm(&op->norm, entry, entry);
    rope_last(&table, entry, op->pooled.width, op->pooled.width);
    store_value(ctx, &op->cache, row, row->position, 0, entry);
}

void op_compress(const Context* ctx, const CompressArgs* op) {
    const Job job = {ctx, op, ceil_div(op->cache.head_size, STRIP)};
    pool_run(ctx->pool, pool_strip, &job, ctx->header->spans * job.strips);
    for_each_row(ctx, cache_entry, op, &op->pooled);
}

// What comes before attention with a bias for each distance.
// A work item is one row of one KV head, with the query heads that read it.
#include <math.h>

#include "common/kv_cache.h"
#include "ops/elementwise.h"
#include "ops/norm.h"
#include "ops/skip_convolution.h"

typedef struct {
    const Context* ctx;
    const ClipAndCacheArgs* op;
} Job;

// out = factor * clip(x), for the head of that number. `out` may be x.
static void clip_head(const Clip* clip, int head, float factor, const float* x, float* out, int size) {
    for (int channel = 0; channel < size; channel += LANES) {
        const floats scale = clip->scale.bytes ? load_vector(&clip->scale, head * size + channel) : splat(1);
        store_first(out + channel, scale * load_first(x + channel, size - channel), size - channel);
    }
    const float shrink = clip->length / (sqrtf(dot_product(out, out, size)) + clip->eps);
    if (!(shrink > 1)) factor *= shrink;
    for (int channel = 0; channel < size; channel++) out[channel] *= factor;
}

// bias = state @ profiles
static void write_bias(const ClipAndCacheArgs* op, const float* state, int size, float* bias, int extent) {
    if (op->by_distance) {
        for (int distance = 0; distance < extent; distance++) {
            bias[distance] = dot_weight(state, &op->profiles, distance * size, size);
        }
        return;
    }
    for (int distance = 0; distance < extent; distance += LANES) {
        floats sum = {0};
        for (int channel = 0; channel < size; channel++) {
            sum = multiply_add(splat(state[channel]), load_vector(&op->profiles, channel * extent + distance), sum);
        }
        store_first(bias + distance, sum, extent - distance);
    }
}

// Rows vary fastest, so that one thread fills a page: its tokens share every cache line of the keys.
static void clip_and_cache(const void* argument, int item) {
    const Context* ctx = ((const Job*)argument)->ctx;
    const ClipAndCacheArgs* op = ((const Job*)argument)->op;
    const int index = item % ctx->header->rows;
    const int kv_head = item / ctx->header->rows;
    const RowEntry* row = &ctx->rows[index];
    const int size = op->cache.head_size;

    float values[MAX_HEAD_SIZE];
    convolve_row(ctx, &op->k, index, kv_head * size, size, values);
    clip_head(&op->k_clip, kv_head, 1, values, values, size);
    store_key(ctx, &op->cache, row, row->position, kv_head, values);
    convolve_row(ctx, &op->v, index, kv_head * size, size, values);
    unit_rms_norm(op->v_norm_eps, values, values, size);
    store_value(ctx, &op->cache, row, row->position, kv_head, values);

    const int heads = op->q.width / size;
    const int sharing = heads / op->cache.heads;
    const int state_size = op->relative.width / heads;
    const int extent = op->distance_bias.width / heads;
    const float grown = 1 + op->log_alpha * logf(fmaxf((row->position + 1) / op->log_floor, 1));
    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++) {
        float* q = row_of(&op->q, index) + head * size;
        clip_head(&op->q_clip, head, grown, q, q, size);
        clip_head(&op->relative_clip, head, grown, row_of(&op->relative, index) + head * state_size, values,
                  state_size);
        write_bias(op, values, state_size, row_of(&op->distance_bias, index) + head * extent, extent);
    }
}

void op_clip_and_cache(const Context* ctx, const ClipAndCacheArgs* op) {
    pool_run(ctx->pool, clip_and_cache, &(Job){ctx, op}, ctx->header->rows * op->cache.heads);
    keep_history(ctx, &op->k);
    keep_history(ctx, &op->v);
}

#include "common/quantize.h"

#include <math.h>

enum {
    SCALES_TRIED = 4,  // a power of two
    BATCH = 16,
};

// Magnitudes are compared as integers, where a NaN is the largest: it reaches the scale, and so the logits.
static int32_t magnitude_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & INT32_MAX;
}

// The magnitude that must fit CODE_LIMIT. For a pair, rounding adds at most 1 more, which makes PAIR_LIMIT.
static float find_range(const float* values, bool limit_pairs) {
    int32_t largest = magnitude_bits(1e-30f);  // keeps the reciprocal finite
    KEEP_LOOP for (int index = 0; index < GROUP; index++) largest = max_int(largest, magnitude_bits(values[index]));
    if (limit_pairs) {
        KEEP_LOOP for (int pair = 0; pair < GROUP / 2; pair++) {
            largest = max_int(largest, magnitude_bits(values[2 * pair] + values[2 * pair + 1]));
        }
    }
    float range;
    memcpy(&range, &largest, sizeof range);
    return range;
}

// Chooses the code that the largest magnitude maps to. Values lie closer to some grids than to others, so the best
// of the few finest grids has less error than the finest alone.
static float choose_top_code(const float* values, float per_range) {
    int32_t least = INT32_MAX;
    UNROLL for (int coarser = 0; coarser < SCALES_TRIED; coarser++) {
        const float top = CODE_LIMIT - coarser;
        floats factor = splat(top * per_range);
        floats squares = {0};
        UNROLL for (int index = 0; index < GROUP; index += LANES) {
            floats value = load(values + index);
            floats code = multiply_add(value, factor, splat(ROUNDER)) - ROUNDER;
            floats error = multiply_add(value, factor, -code);
            squares = multiply_add(error, error, squares);
        }
        // The candidate's number goes in the loss's lowest bits, which spares an unpredictable branch.
        int32_t loss = magnitude_bits(sum_lanes(squares) * (1 / (top * top)));
        least = min_int(least, (loss & -SCALES_TRIED) | coarser);
    }
    return CODE_LIMIT - (least & (SCALES_TRIED - 1));
}

static void encode(const float* values, float factor, float scale, Q8Group* group) {
    floats totals[2] = {0};
    UNROLL for (int index = 0; index < GROUP; index += LANES) {
        floats shifted = multiply_add(load(values + index), splat(factor), splat(ROUNDER));
        store_bytes(group->codes + index, (ints)((words)shifted << 24) >> 24);
        totals[index / (GROUP / 2)] += shifted - ROUNDER;
    }
    UNROLL for (int half = 0; half < 2; half++) {
        const float total = sum_lanes(totals[half]);
        group->half_sums[half] = scale * total;
        group->half_starts[half] = isnan(total) ? 0 : (int32_t)total * -HALF_RUN_ZERO;
    }
    group->scale = scale;
    group->sum = group->half_sums[0] + group->half_sums[1];
}

// Stage by stage over a batch: one group alone is a single long chain of dependent steps.
void quantize(const float* values, int count, bool limit_pairs, Q8Group* groups, size_t stride) {
    for (; count > 0; count -= BATCH) {
        const int batch = min_int(count, BATCH);
        float ranges[BATCH];
        float per_ranges[BATCH];
        float tops[BATCH];
        for (int index = 0; index < batch; index++) {
            __builtin_prefetch(groups + index * stride, 1);
            ranges[index] = find_range(values + index * GROUP, limit_pairs);
            per_ranges[index] = 1 / ranges[index];
        }
        for (int index = 0; index < batch; index++) {
            tops[index] = choose_top_code(values + index * GROUP, per_ranges[index]);
        }
        for (int index = 0; index < batch; index++, values += GROUP, groups += stride) {
            encode(values, tops[index] * per_ranges[index], ranges[index] / tops[index], groups);
        }
    }
}

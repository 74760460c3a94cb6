// The choice of each row's experts. A warp takes a row, and lane l holds experts l, l + 32 and so on.
#pragma once
#include "common/tokens.cuh"

// The router's matmul for few rows. Its matrix is too small to fill the card with tiles of 32 rows, so each of its
// rows gets a block, which holds all its weights before x is ready. The grid is (expert, row).
template <class T>
__global__ __launch_bounds__(1024) void route_logits(const int* live_rows, Operand x, Vector matrix, Vector bias,
                                                     int width, float* logits) {
    pdl_launch_dependents();
    const int column = 8 * threadIdx.x;
    const bool live = blockIdx.y < *live_rows;
    const Vec8 weights = column < width ? load_vec8(matrix, blockIdx.x * width + column) : Vec8{};
    const float added = load_value(bias, blockIdx.x, 0);
    pdl_wait();
    if (!live) return;
    const Vec8 values =
        Vec8::unpack<T>(column < width ? *(const uint4*)(x.data + blockIdx.y * width + column) : uint4{});
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += weights.at[i] * values.at[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) logits[blockIdx.y * gridDim.x + blockIdx.x] = sum * x.scale + added;
}

// Keys sort as their values do. A NaN gets one too, so every choice is an expert.
constexpr u32 NO_KEY = 0;  // of an expert that does not exist, or is chosen already
constexpr u32 LOWEST_KEY = 1;

DEVICE u32 key_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);  // which makes the two zeros one
    return max(LOWEST_KEY, bits >> 31 ? ~bits : bits | 1u << 31);
}

DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// An expert's score. A softmax's is relative to the logit `top`, and is yet to be divided by a sum.
template <int SCORING>
DEVICE float score_of(float logit, float top) {
    if (SCORING == BY_SOFTMAX) return __expf(logit - top);
    if (SCORING == BY_SIGMOID) return apply_activation<SIGMOID>(logit);
    return sqrtf((logit < 0 ? 0 : logit) + log1pf(expf(-fabsf(logit))));
}

template <int EACH>
DEVICE float softmax_sum(const float (&logits)[EACH], float top) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < EACH; j++) sum += __expf(logits[j] - top);
    return warp_sum(sum);
}

// merits += the scores.
template <int SCORING, int EACH>
DEVICE void add_scores(const float (&logits)[EACH], float (&merits)[EACH]) {
    float top = NEGATIVE_INFINITY;
    float factor = 1;
    if (SCORING == BY_SOFTMAX) {
#pragma unroll
        for (int j = 0; j < EACH; j++) top = fmaxf(top, logits[j]);
        top = warp_max(top);
        factor = 1 / softmax_sum(logits, top);
    }
#pragma unroll
    for (int j = 0; j < EACH; j++) merits[j] += factor * score_of<SCORING>(logits[j], top);
}

// Gives the lowest key to every expert outside the best groups of SIZE.
template <int GROUPS, int SIZE, int EACH>
DEVICE void drop_groups(const RoutingRule& rule, u32 (&keys)[EACH]) {
    u32 group_keys[GROUPS];
    u32 own = NO_KEY;  // lane g's is group g's
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        u32 first = NO_KEY;
        u32 second = NO_KEY;
#pragma unroll
        for (int j = group * SIZE / 32; j <= (group * SIZE + SIZE - 1) / 32; j++) {
            const u32 key = (lane() + 32 * j) / SIZE == group ? keys[j] : NO_KEY;
            second = max(second, min(first, key));
            first = max(first, key);
        }
        const u32 best = __reduce_max_sync(FULL_MASK, first);
        const int holder = __ffs(__ballot_sync(FULL_MASK, first == best)) - 1;
        const u32 next = __reduce_max_sync(FULL_MASK, lane() == holder ? second : first);
        group_keys[group] = key_of(value_of(best) + (rule.group_top_k > 1 && SIZE > 1 ? value_of(next) : 0));
        if (lane() == group) own = group_keys[group];
    }
    int rank = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        rank += group_keys[group] > own || (group_keys[group] == own && group < lane());
    }
    const u32 kept = __ballot_sync(FULL_MASK, rank < rule.kept_groups);
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        if (!(kept >> (lane() + 32 * j) / SIZE % 32 & 1)) keys[j] = min(keys[j], LOWEST_KEY);
    }
}

// Lane p gets the expert with the p-th best key. Among equal keys the lower expert comes first.
template <int EACH>
DEVICE int take_best(u32 (&keys)[EACH], int top_k) {
    int chosen = 0;
    for (int place = 0; place < top_k; place++) {
        u32 key = NO_KEY;
        u32 expert = 0;
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            if (keys[j] > key) {
                key = keys[j];
                expert = lane() + 32 * j;
            }
        }
        const u32 best = __reduce_max_sync(FULL_MASK, key);
        expert = __reduce_min_sync(FULL_MASK, key == best ? expert : 32 * EACH);
#pragma unroll
        for (int j = 0; j < EACH; j++) keys[j] = expert == lane() + 32 * j ? NO_KEY : keys[j];
        if (lane() == place) chosen = expert;
    }
    return chosen;
}

// Lane p gets the table's p-th expert for a token. It gets -1 for no token, or for an entry that names no expert.
DEVICE int look_up_expert(const ExpertsByToken& table, int token, int top_k, int experts) {
    if (token < 0) return -1;
    const u64 index = (u64)token * top_k + min(lane(), top_k - 1);
    const long long expert = table.wide ? ((const long long*)table.entries)[index] : ((const int*)table.entries)[index];
    return expert >= 0 && expert < experts ? expert : -1;
}

template <int EXPERTS, int GROUPS, int SCORING>
__global__ void route_top_k(StepView step, const float* all_logits, RoutingRule rule, ExpertsByToken table,
                            Choice* routes) {
    constexpr int EACH = (EXPERTS + 31) / 32;
    pdl_launch_dependents();
    const u64 row = blockIdx.x * (blockDim.x / 32) + warp();
    const bool live = row < num_rows(step);
    float merits[EACH];
#pragma unroll
    for (int j = 0; j < EACH; j++) merits[j] = load_value(rule.correction, min(lane() + 32 * j, EXPERTS - 1), 0);
    pdl_wait();
    if (!live) return;

    const float* of_row = all_logits + row * EXPERTS;
    float logits[EACH];
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        logits[j] = lane() + 32 * j < EXPERTS ? of_row[lane() + 32 * j] * rule.inverse_temperature : NEGATIVE_INFINITY;
    }

    int expert;
    float scale = rule.scale;
    if (table.entries) {
        expert = look_up_expert(table, token_of_row(step, table.last, row), rule.top_k, EXPERTS);
        if (__any_sync(FULL_MASK, expert < 0)) scale = NOT_A_NUMBER;
        expert = max(expert, 0);
    } else {
        // Logits rank as their scores do, without the ties of scores that underflow.
        const bool by_logits = GROUPS == 1 && !rule.correction.data;
        if (!by_logits) add_scores<SCORING>(logits, merits);
        u32 keys[EACH];
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            keys[j] = lane() + 32 * j < EXPERTS ? key_of(by_logits ? logits[j] : merits[j]) : NO_KEY;
        }
        if constexpr (GROUPS > 1) drop_groups<GROUPS, EXPERTS / GROUPS>(rule, keys);
        expert = take_best(keys, rule.top_k);
    }

    const bool chosen = lane() < rule.top_k;
    const float logit = of_row[expert] * rule.inverse_temperature;
    const float top = value_of(__reduce_max_sync(FULL_MASK, chosen ? key_of(logit) : NO_KEY));
    float weight = chosen ? score_of<SCORING>(logit, top) : 0;
    if (rule.renormalize)
        weight /= warp_sum(weight) + 1e-20f;
    else if (SCORING == BY_SOFTMAX)
        weight /= softmax_sum(logits, top);
    if (chosen) routes[row * rule.top_k + lane()] = {expert, weight * scale * load_value(rule.gains, expert, 1)};
}

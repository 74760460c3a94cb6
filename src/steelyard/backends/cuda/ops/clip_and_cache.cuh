// What comes before attention with a bias for each distance. Each task of a row calls `pdl_wait` itself.
#pragma once
#include "common/kv_cache.cuh"
#include "common/skip_convolution.cuh"

// The factor on a head whose squares have this sum. A NaN stays one.
DEVICE float clipping(const Clip& clip, float squares) {
    const float factor = clip.length / (sqrtf(squares) + clip.eps);
    return factor > 1 ? 1 : factor;
}

DEVICE float log_scale(const RelativeHeads& rule, const StepView& step) {
    return 1 + rule.log_alpha * logf(fmaxf((step.rows[blockIdx.x].position + 1) / rule.log_floor, 1));
}

// One head of the keys or of the values, with a thread for each channel.
template <int TAPS, class C, int HEAD_SIZE>
DEVICE void cache_head(const StepView& step, const Convolved& x, const RelativeHeads& rule,
                       const KvCache<C, HEAD_SIZE>& cache, int head, bool are_values) {
    const BlockRows<TAPS> rows(step);
    if (rows.first == rows.end) return pdl_wait();
    const bool real = threadIdx.x < HEAD_SIZE;
    const ChannelConvolution<TAPS, 1> convolution(x, rows, head * HEAD_SIZE + (real ? threadIdx.x : 0));
    const RowEntry first = step.rows[blockIdx.x];
    const int* block_table = cache.block_table_of(step, first);
    pdl_wait();
    for (int number = rows.first; number < rows.end; number++) {
        const int position = first.position + number - rows.first;
        u8* page = cache.keys(block_table, head, position) + are_values * cache.keys_to_values();
        const u64 row = rows.span.first_row + number;
        const float* token_taps = x.token_taps ? x.token_taps + (row * cache.heads + head) * TAPS : nullptr;
        const float value = real ? convolution.result(number, token_taps).at[0] : 0;
        const float squares = block_sum(value * value);
        const float factor =
            are_values ? rsqrtf(squares / HEAD_SIZE + rule.v_norm_eps) : clipping(rule.k_clip, squares);
        if (warp() < cache.GROUPS) cache.store_group(page, position % PAGE, warp(), factor * value);
    }
    if (real) convolution.keep_history();
}

// Every head's bias, with a thread for each of the distances from `first` on.
template <int SIZE>
DEVICE void bias_distances(const StepView& step, const float* relative, const RelativeHeads& rule, int first,
                           float* bias) {
    extern __shared__ float states[];  // [head][channel]
    const int distance = min(first + (int)threadIdx.x, rule.extent - 1);
    const float grown = log_scale(rule, step);
    float profile[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; i++)
        profile[i] = load_value(rule.profiles, rule.by_distance ? distance * SIZE + i : i * rule.extent + distance, 0);
    const int width = rule.heads * SIZE;
    for (int i = threadIdx.x; i < width; i += blockDim.x) states[i] = load_value(rule.relative_clip.scale, i, 1);
    __syncthreads();
    pdl_wait();
    for (int head = threadIdx.x; head < rule.heads; head += blockDim.x) {
        float state[SIZE];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            state[i] = states[head * SIZE + i] * relative[(u64)blockIdx.x * width + head * SIZE + i];
            squares += state[i] * state[i];
        }
        const float factor = grown * clipping(rule.relative_clip, squares);
#pragma unroll
        for (int i = 0; i < SIZE; i++) states[head * SIZE + i] = factor * state[i];
    }
    __syncthreads();
#pragma unroll 4
    for (int head = 0; head < rule.heads; head++) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) sum += states[head * SIZE + i] * profile[i];
        bias[((u64)blockIdx.x * rule.heads + head) * rule.extent + distance] = sum;
    }
}

// One head of the queries, for one warp.
template <int HEAD_SIZE>
DEVICE void clip_query(const StepView& step, const RelativeHeads& rule, int head, float* q) {
    constexpr int EACH = (HEAD_SIZE + 31) / 32;
    if (head >= rule.heads) return pdl_wait();
    float* own = q + ((u64)blockIdx.x * rule.heads + head) * HEAD_SIZE + lane();
    auto is_real = [](int i) { return 32 * i + lane() < HEAD_SIZE; };
    const float grown = log_scale(rule, step);
    float values[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        values[i] = is_real(i) ? load_value(rule.q_clip.scale, head * HEAD_SIZE + 32 * i + lane(), 1) : 0;
    pdl_wait();
    float squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (is_real(i)) values[i] *= own[32 * i];
        squares += values[i] * values[i];
    }
    const float factor = grown * clipping(rule.q_clip, warp_sum(squares));
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (is_real(i)) own[32 * i] = factor * values[i];
}

// The grid is (row, task). The tasks are the heads of k, those of v, runs of distances, and runs of q's heads.
template <class C, int HEAD_SIZE, int TAPS, int RELATIVE_SIZE>
__global__ void clip_and_cache(StepView step, Convolved k, Convolved v, const float* relative, RelativeHeads rule,
                               KvCacheView cache_view, float* distance_bias, float* q) {
    const KvCache<C, HEAD_SIZE> cache{cache_view};
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    int task = blockIdx.y;
    if (task < cache.heads) return cache_head<TAPS>(step, k, rule, cache, task, false);
    task -= cache.heads;
    if (task < cache.heads) return cache_head<TAPS>(step, v, rule, cache, task, true);
    task -= cache.heads;
    const int runs = (rule.extent + blockDim.x - 1) / blockDim.x;
    if (task < runs) return bias_distances<RELATIVE_SIZE>(step, relative, rule, task * blockDim.x, distance_bias);
    clip_query<HEAD_SIZE>(step, rule, (task - runs) * (blockDim.x / 32) + warp(), q);
}

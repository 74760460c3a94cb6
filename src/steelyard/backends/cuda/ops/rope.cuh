// RoPE, and the store into the KV cache.
#pragma once
#include "common/images.cuh"
#include "common/kv_cache.cuh"

// A lane's part of a head: EACH pairs of channels, which RoPE turns together. Pairs past the head's end are zeros.
template <int HEAD_SIZE>
struct Pairs {
    static constexpr int EACH = (HEAD_SIZE / 2 + 31) / 32;
    float at[EACH][2];

    static DEVICE bool holds(int j, int size) { return lane() + 32 * j < size / 2; }

    DEVICE void normalize(float eps, int size) {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < EACH; j++) squares += at[j][0] * at[j][0] + at[j][1] * at[j][1];
        const float inverse = rsqrtf(warp_sum(squares) / size + eps);
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++) at[i / 2][i % 2] *= inverse;
    }
};

// The grid is (row, warps). A warp takes up to HEADS heads, which share their sines: first q's, then k's, then v's.
// Without a cache there are only queries, and without queries there is only the store.
template <class C, int HEAD_SIZE, int VALUE_SIZE, int WARPS, int HEADS>
__global__ __launch_bounds__(32 * WARPS) void rope_and_cache(StepView step, Heads q, Heads k, Heads v, Rope rope,
                                                             const float* shifts, KvCacheView cache_view) {
    using Head = Pairs<HEAD_SIZE>;
    constexpr int EACH = Head::EACH;
    constexpr bool QUANTIZED = KvCache<C, HEAD_SIZE>::QUANTIZED;
    using Cache = KeysAndValues<C, HEAD_SIZE, VALUE_SIZE>;
    const Cache cache{cache_view};
    pdl_launch_dependents();
    const int q_warps = (q.count + HEADS - 1) / HEADS;
    const int k_warps = (k.count + HEADS - 1) / HEADS;
    const int index = blockIdx.y * WARPS + warp();
    const bool is_q = index < q_warps;
    const bool is_v = index >= q_warps + k_warps;
    const Heads heads = is_q ? q : is_v ? v : k;
    const int size = is_v ? VALUE_SIZE : HEAD_SIZE;
    const int first_head = HEADS * (index - (is_q ? 0 : q_warps) - (is_v ? k_warps : 0));
    const bool live = blockIdx.x < num_rows(step) && first_head < heads.count;
    auto head_of = [&](int n) { return min(first_head + n, heads.count - 1); };

    int channels[EACH][2];
    float cosines[EACH];
    float sines[EACH];
    float scales[EACH][2];
    u8* pages[HEADS] = {};
    int place = 0;
    if (live) {
        RowEntry row = step.rows[blockIdx.x];
        row.position += q.offset;
        place = row.position % PAGE;
#pragma unroll
        for (int n = 0; n < HEADS; n++) {
            if (is_q) continue;
            pages[n] = cache.keys(cache.block_table_of(step, row), head_of(n), row.position);
            pages[n] += is_v ? cache.keys_to_values(head_of(n)) : 0;
        }
        const bool is_long = rope.long_factors.frequencies && step.spans[row.span].long_rope;
        const RopeFactors factors = is_long ? rope.long_factors : rope.factors;
        shifts = image_input(step, shifts, blockIdx.x, rope.pairs);  // which was uploaded before the step began
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            int pair = min(lane() + 32 * j, size / 2 - 1);
            bool rotates = !is_v && pair < rope.pairs;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                channels[j][i] = rope.interleaved || !rotates ? 2 * pair + i : pair + i * rope.pairs;
                scales[j][i] = norm_scale(heads.norm, channels[j][i]) * (rotates ? rope.magnitude : 1);
            }
            const float position = row.position + (shifts && rotates ? shifts[pair] : 0);
            float angle = rotates ? position * (factors.frequencies[pair] / load_value(factors.divisors, pair, 1)) : 0;
            sincosf(angle, &sines[j], &cosines[j]);
        }
    }
    pdl_wait();
    if (!live) return;

    auto values_of = [&](int n) { return heads.data + ((u64)blockIdx.x * heads.count + head_of(n)) * size; };
    Head loaded[HEADS];
#pragma unroll
    for (int n = 0; n < HEADS; n++) {
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++)
            loaded[n].at[i / 2][i % 2] = Head::holds(i / 2, size) ? values_of(n)[channels[i / 2][i % 2]] : 0;
    }
    __shared__ float in_order[WARPS][QUANTIZED ? HEAD_SIZE : 1];  // a group's channels are spread over the lanes' pairs
#pragma unroll
    for (int n = 0; n < HEADS; n++) {
        if (first_head + n >= heads.count) break;
        Head& head = loaded[n];
        if (heads.normed) head.normalize(heads.norm.eps, size);
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const float a = head.at[j][0] * scales[j][0];
            const float b = head.at[j][1] * scales[j][1];
            head.at[j][0] = a * cosines[j] - b * sines[j];
            head.at[j][1] = b * cosines[j] + a * sines[j];
        }
        if (heads.normed_late) head.normalize(heads.late_eps, size);
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++) {
            const int channel = channels[i / 2][i % 2];
            const float value = head.at[i / 2][i % 2];
            if (!Head::holds(i / 2, size)) continue;
            if (is_q)
                values_of(n)[channel] = value;
            else if (QUANTIZED)
                in_order[warp()][channel] = value;
            else
                ((u16*)pages[n])[place * size + channel] = C::narrow(value);
        }
        if (is_q || !QUANTIZED) continue;
        __syncwarp();
#pragma unroll
        for (int first = 0; first < HEAD_SIZE; first += 32) {
            const float value = first + lane() < size ? in_order[warp()][first + lane()] : 0;
            if (size == HEAD_SIZE)
                Cache::store_group(pages[n], place, first / 32, value);
            else if (first < VALUE_SIZE)
                Cache::Values::store_group(pages[n], place, first / 32, value);
        }
        __syncwarp();
    }
}

// Prefill attention for any card: FlashAttention-2 (arXiv 2307.08691) over pages.
#pragma once
#include "common/attention.cuh"

// A block takes one of the `PrefillTiles`, and each of its warps 16 * TILES queries. Of a head that is too wide for one
// warp's registers, PARTS warps score the same queries and each sums a part of the channels. The block walks the keys
// KEYS at a time, copying values while it scores, and the next keys while it sums.
template <class T, class C, int HEAD_SIZE, bool CAPPED, bool SINKS, bool BIASED, int VALUE_SIZE, int TILES, int PARTS,
          int KEYS, int SHARED_BYTES>
__global__ __launch_bounds__(PREFILL_THREADS) void attention_prefill(StepView step, Attention attention,
                                                                     KvCacheView cache_view) {
    const KeysAndValues<C, HEAD_SIZE, VALUE_SIZE> cache{cache_view};
    constexpr int QUERIES = 16 * (PREFILL_THREADS / 32 / PARTS) * TILES;
    constexpr int PART_SLICES = (HEAD_SIZE + 16 * PARTS - 1) / (16 * PARTS);
    constexpr int SLICES = PARTS * PART_SLICES;
    constexpr int PIECES = 2 * SLICES;
    constexpr int PITCH = 16 * SLICES + 8;  // the padding keeps ldmatrix free of bank conflicts
    extern __shared__ __align__(16) u16 shared[];
    static_assert(SHARED_BYTES == (QUERIES + 2 * KEYS) * PITCH * sizeof(u16));
    u16* q = shared;
    u16* keys = q + QUERIES * PITCH;
    u16* values = keys + KEYS * PITCH;

    const PrefillTiles<QUERIES> tiles(step, attention, cache.heads);
    if (blockIdx.x >= tiles.total) return;
    const Queries queries = tiles.at(step, attention, cache, blockIdx.x);
    const Seen by_all = queries.seen_by_all(attention);
    const Seen by_any = queries.seen_by_any(attention);
    const int begin = by_any.first / PAGE * PAGE;
    const int latest = by_any.last;

    auto copy_tile = [&](u16* to, int first_key, bool of_values) {
        using Values = KvCache<C, VALUE_SIZE>;
        const int offset = of_values ? cache.keys_to_values(queries.kv_head) : 0;
        const int size = of_values ? VALUE_SIZE : HEAD_SIZE;
        constexpr int ROUNDS = (PAGE * PIECES + PREFILL_THREADS - 1) / PREFILL_THREADS;
        uint4 coded[KEYS / PAGE][ROUNDS];  // every load is under way before any is widened
#pragma unroll
        for (int page = 0; page < KEYS / PAGE; page++) {
            int base = first_key + page * PAGE;
            const u8* from = cache.keys(queries.block_table, queries.kv_head, base <= latest ? base : begin) + offset;
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                int i = threadIdx.x + PREFILL_THREADS * round;
                int key = i / PIECES;
                int channel = i % PIECES * 8;
                bool live = key < PAGE && base + key <= latest && channel < size;
                if (cache.QUANTIZED)
                    coded[page][round] =
                        of_values ? Values::load(from, key, channel, live) : cache.load(from, key, channel, live);
                else if (key < PAGE)
                    cp_async_or_zero(to + (page * PAGE + key) * PITCH + channel,
                                     live ? from + 2 * (key * size + channel) : from, live);
            }
        }
#pragma unroll
        for (int n = 0; n < cache.QUANTIZED * KEYS / PAGE * ROUNDS; n++) {
            int i = threadIdx.x + PREFILL_THREADS * (n % ROUNDS);
            int key = i / PIECES;
            if (key >= PAGE) continue;
            *(uint4*)(to + (n / ROUNDS * PAGE + key) * PITCH + i % PIECES * 8) =
                cache.pairs(coded[n / ROUNDS][n % ROUNDS]);
        }
    };
    copy_tile(keys, begin, false);
    for (int i = threadIdx.x; i < QUERIES * PIECES; i += PREFILL_THREADS) {
        int query = i / PIECES;
        int channel = i % PIECES * 8;
        bool live = query < queries.count && channel < HEAD_SIZE;
        *(uint4*)(q + query * PITCH + channel) =
            live ? Vec8::load(attention.q + queries.index(attention, query) * HEAD_SIZE + channel).pack<C>() : uint4{};
    }

    // A lane holds two queries of each of its warp's tiles, 8 apart; element i of a fragment is query i / 2's.
    const int warp_first = 16 * TILES * (warp() / PARTS);
    const int first_channel = 16 * PART_SLICES * (warp() % PARTS);
    float sums[TILES][2 * PART_SLICES][4] = {};
    float largest[TILES][2];
    float weight[TILES][2] = {};
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        largest[tile][0] = NO_SCORE;
        largest[tile][1] = NO_SCORE;
    }

    for (int first_key = begin; first_key <= latest; first_key += KEYS) {
        cp_async_wait_all();
        copy_tile(values, first_key, true);
        float scores[TILES][KEYS / 8][4] = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            uint4 a[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                a[tile] = ldmatrix(q + (warp_first + 16 * tile + lane() % 16) * PITCH + 16 * slice + lane() / 16 * 8);
            }
#pragma unroll
            for (int n = 0; n < KEYS / 16; n++) {
                uint4 b =
                    ldmatrix(keys + (16 * n + lane() / 16 * 8 + lane() % 8) * PITCH + 16 * slice + lane() / 8 % 2 * 8);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    C::mma(scores[tile][2 * n], a[tile], b.x, b.y);
                    C::mma(scores[tile][2 * n + 1], a[tile], b.z, b.w);
                }
            }
        }
        cp_async_wait_all();
        if (first_key + KEYS <= latest) copy_tile(keys, first_key + KEYS, false);

#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                auto score = [&](int i) -> float& { return scores[tile][i / 2][2 * half + i % 2]; };
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) score(i) = soft_capped<CAPPED>(attention, score(i));
                if (BIASED && by_all.last - first_key < attention.extent + KEYS) {
                    const int query = min(warp_first + 16 * tile + 8 * half + quad(), queries.count - 1);
                    const u64 index = queries.index(attention, query);
                    const int furthest = queries.seen_by(attention, query).last - first_key - 2 * quad_lane();
#pragma unroll
                    for (int i = 0; i < KEYS / 4; i++)
                        score(i) += product_bias<BIASED>(attention, index, furthest - i / 2 * 8 - i % 2);
                }
                if (first_key + KEYS - 1 > by_all.last || first_key < by_all.first) {
                    const Seen seen = queries.seen_by(attention, warp_first + 16 * tile + 8 * half + quad());
#pragma unroll
                    for (int i = 0; i < KEYS / 4; i++) {
                        const int position = first_key + i / 2 * 8 + 2 * quad_lane() + i % 2;
                        if (position < seen.first || position > seen.last) score(i) = NEGATIVE_INFINITY;
                    }
                }
                float top = largest[tile][half];
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, score(i));
                top = warp_max<4>(top);
                float shrink = fast_exp2((largest[tile][half] - top) * attention.outer);
                float total = 0;
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) {
                    score(i) = fast_exp2((score(i) - top) * attention.outer);
                    total += score(i);
                }
                largest[tile][half] = top;
                weight[tile][half] = weight[tile][half] * shrink + total;
#pragma unroll
                for (int n = 0; n < 2 * PART_SLICES; n++) {
                    sums[tile][n][2 * half] *= shrink;
                    sums[tile][n][2 * half + 1] *= shrink;
                }
            }
        }
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) {
            uint4 p[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const float* left = scores[tile][2 * n];
                const float* right = scores[tile][2 * n + 1];
                p[tile] = {C::pack(left[0], left[1]), C::pack(left[2], left[3]), C::pack(right[0], right[1]),
                           C::pack(right[2], right[3])};
            }
#pragma unroll
            for (int slice = 0; slice < PART_SLICES; slice++) {
                if (16 * slice >= VALUE_SIZE) break;
                uint4 b = ldmatrix_transposed(values + (16 * n + lane() % 16) * PITCH + first_channel + 16 * slice +
                                              lane() / 16 * 8);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    C::mma(sums[tile][2 * slice], p[tile], b.x, b.y);
                    C::mma(sums[tile][2 * slice + 1], p[tile], b.z, b.w);
                }
            }
        }
    }

#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = warp_first + 16 * tile + 8 * half + quad();
            int sunk = BIASED ? queries.index(attention, min(query, queries.count - 1)) : queries.head(query);
            float sink = sink_weight<SINKS>(attention, sunk, largest[tile][half] * attention.outer);
            float inverse = 1 / (warp_sum<4>(weight[tile][half]) + sink);
            if (query >= queries.count) continue;
            u16* to = (u16*)attention.out.data + queries.index(attention, query) * VALUE_SIZE + first_channel +
                      2 * quad_lane();
#pragma unroll
            for (int n = 0; n < 2 * PART_SLICES; n++) {
                if (first_channel + 8 * n >= VALUE_SIZE) break;
                *(u32*)(to + 8 * n) = T::pack(sums[tile][n][2 * half] * inverse, sums[tile][n][2 * half + 1] * inverse);
            }
        }
    }
}

// Attention for few rows, where reading the cache is the cost. Each row stands alone.
//
// The grid is (split, group, row). A group is up to 8 query heads of one cache head, and they are the rows of
// the tensor-core products. Warps take turns over tiles of 16 positions, straight from global memory. A long
// context is shared out among splits, and the block that arrives last merges them. A short one leaves splits
// with nothing to do, and memory too, so those fetch weights ahead.
#pragma once
#include "ahead.cuh"
#include "cache.cuh"
#include "every_format.cuh"
#include "hadamard.cuh"

// Softmax in base 2 over some of the positions: the largest score, the weights' sum, four weighted channels.
struct Partial {
    float largest = NEGATIVE_INFINITY, weight = 0;
    float4 values = {};

    // The first one merged must have seen a position.
    DEVICE void merge(float other_largest, float other_weight, float4 others) {
        float top = fmaxf(largest, other_largest), own = exp2f(largest - top), other = exp2f(other_largest - top);
        largest = top;
        weight = weight * own + other_weight * other;
        values = {values.x * own + others.x * other, values.y * own + others.y * other,
                  values.z * own + others.z * other, values.w * own + others.w * other};
    }
};

template <class T, class C, int HEAD_SIZE, bool CAPPED, int WARPS, int ROTATION, class Gate, class Up>
__global__ __launch_bounds__(32 * WARPS, 2) void attend_rows(Step step, const float* q, int heads,
                                                             Cache<C, HEAD_SIZE> cache, Scoring<CAPPED> scoring,
                                                             u16* out, float* partials, u32* arrivals,
                                                             Ahead<Gate> gate, Ahead<Up> up) {
    constexpr int CHUNKS = (HEAD_SIZE + 31) / 32, SLABS = (HEAD_SIZE + 63) / 64, TILE = 16,
                  TILES_BEFORE_A_SPLIT = 2 * WARPS, MERGED_AT_ONCE = 16;
    static_assert(HEADS_AT_ONCE == 8 && PAGE % TILE == 0);
    let_next_start();
    const int split = blockIdx.x, sharing = heads / cache.heads, groups = gridDim.y / cache.heads;
    const int cache_head = blockIdx.y / groups, skipped = blockIdx.y % groups * HEADS_AT_ONCE;
    const int own_heads = min(HEADS_AT_ONCE, sharing - skipped);
    const u64 first_head = (u64)blockIdx.z * heads + cache_head * sharing + skipped;

    Row row = blockIdx.z < step.row_count() ? step.rows[blockIdx.z] : Row{0, -1, 0, 0};
    if (scoring.whole_span && row.position >= 0) {
        row = step.rows[step.spans[row.span].first_row + step.spans[row.span].rows - 1];
    }
    const int* pages = cache.pages_of(step, row);
    const int earliest = cache.first_seen(row.position), tiles = (row.position + TILE) / TILE;
    const int splits = min((int)gridDim.x, (tiles - earliest / TILE + TILES_BEFORE_A_SPLIT - 1) / TILES_BEFORE_A_SPLIT);
    const int first_tile = earliest / TILE + split * WARPS + warp(), stride = splits * WARPS;
    auto prefetch_tile = [&](int tile) {
        if (tile >= tiles || split >= splits) return;
        const u8* keys = cache.keys(pages, cache_head, tile * TILE);
        auto prefetch_both = [&](int first, int bytes) {
            for (int offset = 64 * lane(); offset < bytes; offset += 64 * 32) {
                prefetch(keys + first + offset);
                prefetch(keys + first + offset + cache.keys_to_values());
            }
        };
        prefetch_both(tile * TILE % PAGE * cache.PITCH, TILE * cache.PITCH);
        if (cache.CODED) prefetch_both(cache.scale_offset(tile * TILE % PAGE, 0), 2 * TILE * cache.GROUPS);
    };
    prefetch_tile(first_tile);
    prefetch_tile(first_tile + stride);
    const int group = blockIdx.z * gridDim.y + blockIdx.y, all_groups = gridDim.z * gridDim.y;
    if (split >= max(splits, 1)) {
        const int share = (gridDim.x - 1 - split) * all_groups + group, shares = (gridDim.x - 1) * all_groups;
        gate.fetch(share, shares);
        up.fetch(share, shares);
    }
    await_previous();
    if (split >= splits) return;

    uint4 query[CHUNKS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        int channel = 32 * chunk + 8 * quad_lane();
        bool live = quad() < own_heads && channel < HEAD_SIZE;
        query[chunk] = live ? Eight::load(q + (first_head + quad()) * HEAD_SIZE + channel).pack<C>() : uint4{};
    }

    // Eight heads fill half of a product's 16 rows, so both halves serve the same heads, for different channels.
    // sums[slab][j][i] is channel 64 * slab + 16 * quad_lane + 8 * (i % 2) + 2 * j + i / 2 of the quad's head.
    float largest = NEGATIVE_INFINITY, weight = 0, sums[SLABS][4][4] = {};
    for (int tile = first_tile; tile < tiles; tile += stride) {
        const u8* keys = cache.keys(pages, cache_head, tile * TILE);
        const int first = earliest - tile * TILE, last = row.position - tile * TILE;
        auto load = [&](const u8* page, int position, int channel) {
            return cache.load(page, tile * TILE % PAGE + position, channel, position <= last && channel < HEAD_SIZE);
        };
        uint4 k[2][CHUNKS], v[SLABS][4];
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                k[half][chunk] = load(keys, 8 * half + quad(), 32 * chunk + 8 * quad_lane());
            }
        }
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            UNROLL for (int i = 0; i < 4; i++) {
                v[slab][i] =
                    load(keys + cache.keys_to_values(), i / 2 * 8 + 2 * quad_lane() + i % 2, 64 * slab + 8 * quad());
            }
        }
        prefetch_tile(tile + 2 * stride);

        float scores[2][2], top = largest;
        UNROLL for (int half = 0; half < 2; half++) {
            float upper[4] = {}, lower[4] = {};
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                uint4 a = {query[chunk].x, query[chunk].z, query[chunk].y, query[chunk].w};
                uint4 b = cache.pairs(k[half][chunk]);
                C::mma(upper, a, b.x, b.y);
                C::mma(lower, a, b.z, b.w);
            }
            UNROLL for (int i = 0; i < 2; i++) {
                int position = 8 * half + 2 * quad_lane() + i;
                float score = scoring.capped(upper[i] + lower[2 + i]) * scoring.outer;
                scores[half][i] = position >= first && position <= last ? score : NEGATIVE_INFINITY;
                top = fmaxf(top, scores[half][i]);
            }
        }
        top = max_across<4>(top);
        float shrink = exp2f(largest - top);
        largest = top;
        weight *= shrink;
        u32 p[2];
        UNROLL for (int half = 0; half < 2; half++) {
            float first = exp2f(scores[half][0] - top), second = exp2f(scores[half][1] - top);
            weight += first + second;
            p[half] = C::pack(first, second);
        }
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            UNROLL for (int i = 0; i < 4; i++)
                v[slab][i] = cache.pairs(v[slab][i]);
            UNROLL for (int j = 0; j < 4; j++) {
                // The product wants two positions of one channel in a word.
                auto paired = [&](int i, u32 selector) {
                    return __byte_perm(word(v[slab][i], j), word(v[slab][i + 1], j), selector);
                };
                UNROLL for (int i = 0; i < 4; i++)
                    sums[slab][j][i] *= shrink;
                C::mma(sums[slab][j], {p[0], 0, p[1], 0}, paired(0, 0x5410), paired(2, 0x5410));
                C::mma(sums[slab][j], {0, p[0], 0, p[1]}, paired(0, 0x7632), paired(2, 0x7632));
            }
        }
    }

    __shared__ __align__(16) float warp_sums[WARPS][HEADS_AT_ONCE][64 * SLABS + 4];
    __shared__ float warp_largest[WARPS][HEADS_AT_ONCE], warp_weight[WARPS][HEADS_AT_ONCE];
    weight = sum_across<4>(weight);
    if (quad() < own_heads) {
        warp_largest[warp()][quad()] = largest, warp_weight[warp()][quad()] = weight;
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            UNROLL for (int i = 0; i < 2; i++) {
                Eight channels;
                UNROLL for (int j = 0; j < 8; j++)
                    channels.at[j] = sums[slab][j / 2][j % 2 * 2 + i];
                channels.store(&warp_sums[warp()][quad()][64 * slab + 16 * quad_lane() + 8 * i]);
            }
        }
    }
    __syncthreads();

    // partials is [row and group][split][head][channels, largest, weight, two of padding].
    auto stored = [&](int of_split, int head) {
        return partials + ((group * gridDim.x + of_split) * HEADS_AT_ONCE + head) * (HEAD_SIZE + 4);
    };
    // Values that are to be rotated wait in shared memory until the block has them all.
    __shared__ __align__(16) float unrotated[ROTATION ? HEADS_AT_ONCE * HEAD_SIZE : 1];
    auto write = [&](int i, const Partial& all) {
        const float share = 1 / all.weight;
        const float4 v = {all.values.x * share, all.values.y * share, all.values.z * share, all.values.w * share};
        if (ROTATION) *(float4*)(unrotated + i) = v;
        else *(uint2*)(out + first_head * HEAD_SIZE + i) = {T::pack(v.x, v.y), T::pack(v.z, v.w)};
    };
    auto finish = [&] {
        if (!ROTATION) return;
        __syncthreads();
        for (int i = 8 * threadIdx.x; i < own_heads * HEAD_SIZE; i += 8 * 32 * WARPS)
            *(uint4*)(out + first_head * HEAD_SIZE + i) = rotated<ROTATION>(Eight::load(unrotated + i)).template pack<T>();
    };
    for (int i = 4 * threadIdx.x; i < own_heads * HEAD_SIZE; i += 4 * 32 * WARPS) {
        int head = i / HEAD_SIZE, channel = i % HEAD_SIZE;
        Partial all;
        UNROLL for (int from = 0; from < WARPS; from++) {
            all.merge(warp_largest[from][head], warp_weight[from][head], *(float4*)&warp_sums[from][head][channel]);
        }
        if (splits == 1) {
            write(i, all);
        } else {
            float* to = stored(split, head);
            *(float4*)(to + channel) = all.values;
            if (channel == 0) to[HEAD_SIZE] = all.largest, to[HEAD_SIZE + 1] = all.weight;
        }
    }
    if (splits == 1) return finish();

    __threadfence();
    __syncthreads();
    bool arrived_last = threadIdx.x == 0 && atomicInc(arrivals + group, splits - 1) == splits - 1;
    if (!__syncthreads_or(arrived_last)) return;
    __threadfence();
    for (int i = 4 * threadIdx.x; i < own_heads * HEAD_SIZE; i += 4 * 32 * WARPS) {
        Partial all;
        for (int first = 0; first < splits; first += MERGED_AT_ONCE) {
            float2 softmax[MERGED_AT_ONCE];
            float4 values[MERGED_AT_ONCE];
            UNROLL for (int j = 0; j < MERGED_AT_ONCE; j++) {
                const float* part = stored(min(first + j, splits - 1), i / HEAD_SIZE);
                softmax[j] = __ldcg((const float2*)(part + HEAD_SIZE));
                values[j] = __ldcg((const float4*)(part + i % HEAD_SIZE));
            }
            UNROLL for (int j = 0; j < MERGED_AT_ONCE; j++)
                all.merge(first + j < splits ? softmax[j].x : NEGATIVE_INFINITY, softmax[j].y, values[j]);
        }
        write(i, all);
    }
    finish();
}

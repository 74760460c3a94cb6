// Sorting pairs by expert, and adding up each row's results. Grids are sized for the worst routing, so the host never
// sees it.
//
// The experts' first matmul lets later kernels start only once its own wait is over. So those kernels may read the
// routing before they wait, with `__ldcg`, since their SM's L1 may still hold an earlier layer's.
#pragma once
#include "common/primitives.cuh"

// A pair's expert among this rank's, or -1.
DEVICE int expert_of(const Routing& routing, int pair) {
    const int expert = __ldcg(&routing.choices[pair].expert) - routing.first_expert;
    return expert >= 0 && expert < routing.experts ? expert : -1;
}

DEVICE ExpertTile tile_at(const Routing& routing, int index) {
    const int4 words = __ldcg((const int4*)(routing.tiles + index));
    return {words.x, words.y, words.z};
}

// This block's tile, which is empty past the last. One row needs no sorting: each of its pairs is a tile.
template <bool SORTED>
DEVICE ExpertTile tile_of_block(const Routing& routing, bool live) {
    if (SORTED) {
        const ExpertTile tile = tile_at(routing, blockIdx.y);
        return {tile.expert, tile.first, blockIdx.y < __ldcg(routing.tile_count) ? tile.count : 0};
    }
    const int expert = expert_of(routing, blockIdx.y);
    return {expert, (int)blockIdx.y, live && expert >= 0};
}

// The expert of a thread's pair in one share, each of which has a pair for every thread of a block.
DEVICE int expert_in_share(const Routing& routing, int pairs, int share) {
    const int pair = share * blockDim.x + threadIdx.x;
    return pair < pairs ? expert_of(routing, pair) : -1;
}

// counts[block][expert] = how many of a block's share of the pairs go to an expert.
template <int EXPERTS>
__global__ __launch_bounds__(1024) void moe_count_pairs(Routing routing, int* counts) {
    __shared__ int own[EXPERTS];
    pdl_launch_dependents();
    const int pairs = *routing.live_rows * routing.top_k;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) own[expert] = 0;
    __syncthreads();
    pdl_wait();
    const int expert = expert_in_share(routing, pairs, blockIdx.x);
    if (expert >= 0) atomicAdd(own + expert, 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        counts[blockIdx.x * EXPERTS + expert] = own[expert];
    }
}

// The sum of `term` over the experts before this lane's, where a warp has 32 neighbours from `first` on.
template <class Term>
DEVICE int sum_before(int first, Term term) {
    int earlier = 0;
    for (int expert = lane(); expert < first; expert += 32) earlier += term(expert);
    const int own = term(first + lane());
    int sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const int below = __shfl_up_sync(FULL_MASK, sum, step);
        if (lane() >= step) sum += below;
    }
    return __reduce_add_sync(FULL_MASK, earlier) + sum - own;
}

// A counting sort, in which each block places one share of the pairs. It counts all of up to SHARES shares itself, or
// with 0 reads the `counts` of `moe_count_pairs`. The order within an expert is left to chance, which no pair's result
// depends on.
template <int EXPERTS, int SHARES>
__global__ __launch_bounds__(1024) void moe_sort_pairs(Routing routing, const int* counts, int tile_size,
                                                       int tile_step) {
    constexpr int PADDED = (EXPERTS + 31) / 32 * 32;
    __shared__ int totals[PADDED];
    __shared__ int next[PADDED];  // the place of this block's next pair
    pdl_launch_dependents();
    const int pairs = *routing.live_rows * routing.top_k;
    for (int expert = threadIdx.x; expert < PADDED; expert += blockDim.x) totals[expert] = next[expert] = 0;
    __syncthreads();
    pdl_wait();

    const auto count = [&](int share, int expert, int found) {
        atomicAdd(totals + expert, found);
        if (share < blockIdx.x) atomicAdd(next + expert, found);
    };
    const int own = expert_in_share(routing, pairs, blockIdx.x);
    if constexpr (SHARES > 0) {
        int experts[SHARES];
#pragma unroll
        for (int share = 0; share < SHARES; share++) experts[share] = expert_in_share(routing, pairs, share);
#pragma unroll
        for (int share = 0; share < SHARES; share++) {
            if (experts[share] >= 0) count(share, experts[share], 1);
        }
    } else {
#pragma unroll 4
        for (int index = threadIdx.x; index < gridDim.x * EXPERTS; index += blockDim.x)
            count(index / EXPERTS, index % EXPERTS, __ldcg(counts + index));
    }
    __syncthreads();

    const auto tiles_of = [&](int expert) { return (totals[expert] + tile_size - 1) / tile_size; };
    for (int expert = threadIdx.x; expert < PADDED; expert += blockDim.x) {
        const int first = sum_before(expert - lane(), [&](int other) { return totals[other]; });
        next[expert] += first;
        if (blockIdx.x > 0) continue;
        const int first_tile = sum_before(expert - lane(), tiles_of);
        const int tiles = tiles_of(expert);
        if (expert == EXPERTS - 1) *routing.tile_count = first_tile + tiles;
        const int size = tiles > 1 ? ((totals[expert] - 1) / (tiles * tile_step) + 1) * tile_step : tile_size;
        for (int tile = 0; tile < tiles; tile++) {
            routing.tiles[first_tile + tile] = {expert, first + tile * size, min(size, totals[expert] - tile * size)};
        }
    }
    __syncthreads();

    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    const int place = own < 0 ? -1 : atomicAdd(next + own, 1);
    if (pair < pairs) routing.places[pair] = place;
    if (place >= 0) routing.pairs[place] = pair;
}

// The grid is (row, part of the row). A row adds its pairs in its own order, so the same step gives the same bits.
template <int TOP_K>
__global__ void moe_combine(Routing routing, const u16* results, int width, bool weighted, float* out) {
    pdl_launch_dependents();
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (blockIdx.x >= *routing.live_rows || column >= width) return pdl_wait();

    int places[TOP_K];
    float weights[TOP_K];
#pragma unroll
    for (int choice = 0; choice < TOP_K; choice++) {
        const int pair = blockIdx.x * TOP_K + choice;
        places[choice] = __ldcg(routing.places + pair);
        weights[choice] = weighted ? __ldcg(&routing.choices[pair].weight) : 1;
    }
    pdl_wait();

    float* to = out + (u64)blockIdx.x * width + column;
    Vec8 sums = Vec8::load(to);
    uint4 words[TOP_K];
#pragma unroll
    for (int choice = 0; choice < TOP_K; choice++) {
        words[choice] = places[choice] < 0 ? uint4{} : *(const uint4*)(results + (u64)places[choice] * width + column);
    }
#pragma unroll
    for (int choice = 0; choice < TOP_K; choice++) {
        const Vec8 result = Vec8::unpack<Bf16>(words[choice]);
#pragma unroll
        for (int i = 0; i < 8; i++) sums.at[i] += weights[choice] * result.at[i];
    }
    sums.store(to);
}

// What indexers share: choosing the best of a row's scores.
#pragma once
#include "common/fragments.cuh"

// An integer that sorts as the score does, with both zeros alike. It is never 0, which stands for no entry.
DEVICE u32 rank_of(float score) {
    const u32 bits = score == 0 ? 0 : __float_as_uint(score);
    return bits >> 31 ? max(~bits, 1u) : bits | 0x80000000;
}

// The sum of `value` over the block's earlier threads, and over all of them.
DEVICE int2 block_prefix_sum(int value) {
    __shared__ int totals[SELECTING_THREADS / 32];
    const int through = warp_prefix_sum(value);
    __syncthreads();
    if (lane() == 31) totals[warp()] = through;
    __syncthreads();
    const int total = lane() < SELECTING_THREADS / 32 ? totals[lane()] : 0;
    const int before = __reduce_add_sync(FULL_MASK, lane() < warp() ? total : 0);
    return {before + through - value, __reduce_add_sync(FULL_MASK, total)};
}

// A block lists the best `top_k` of `seen` ranks in rising order of index, and then -1. Zeros follow the ranks, up to a
// multiple of 8. A radix select finds the last rank to be chosen, 11 bits at a time, and a fourth pass writes the list.
DEVICE void select_best(const u32* all_ranks, int seen, int top_k, int* chosen) {
    constexpr int BINS = 2048;
    constexpr int EACH = BINS / SELECTING_THREADS;
    constexpr int STRIDE = 8 * SELECTING_THREADS;
    __shared__ int histogram[BINS];
    __shared__ int2 found;  // a bin, and how many of its entries are wanted
    if (seen <= top_k) {
        for (int i = threadIdx.x; i < top_k; i += SELECTING_THREADS) chosen[i] = i < seen ? i : -1;
        return;
    }

    struct alignas(16) Ranks {
        u32 at[8];
    };
    auto ranks_from = [&](int first) { return first < seen ? *(const Ranks*)(all_ranks + first) : Ranks{}; };
    u32 threshold = 0;
    int wanted = top_k;  // among the entries whose leading bits are the threshold's
#pragma unroll
    for (int pass = 0; pass < 3; pass++) {
        const int shift = pass < 2 ? 21 - 11 * pass : 0;
        const u32 known = pass ? ~0u << (32 - 11 * pass) : 0;
        for (int bin = threadIdx.x; bin < BINS; bin += SELECTING_THREADS) histogram[bin] = 0;
        __syncthreads();
        Ranks next = ranks_from(8 * threadIdx.x);
        for (int first = 8 * threadIdx.x; first < seen; first += STRIDE) {
            const Ranks ranks = next;
            next = ranks_from(first + STRIDE);
#pragma unroll
            for (u32 rank : ranks.at)
                if ((rank & known) == threshold) atomicAdd(&histogram[(rank & ~known) >> shift], 1);
        }
        __syncthreads();
        const int top_bin = BINS - 1 - EACH * threadIdx.x;
        int count = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) count += histogram[top_bin - i];
        int better = block_prefix_sum(count).x;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int here = histogram[top_bin - i];
            if (better < wanted && wanted <= better + here) found = {top_bin - i, wanted - better};
            better += here;
        }
        __syncthreads();
        threshold |= (u32)found.x << shift;
        wanted = found.y;
    }

    // Of the entries that equal the threshold, the first `wanted` are chosen. Both kinds are counted in one word.
    int earlier_better = 0;
    int earlier_equal = 0;
    Ranks next = ranks_from(8 * threadIdx.x);
    for (int start = 0; start < seen; start += STRIDE) {
        const int first = start + 8 * threadIdx.x;
        const Ranks ranks = next;
        next = ranks_from(first + STRIDE);
        u32 are_better = 0;
        u32 are_equal = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (ranks.at[i] > threshold) are_better |= 1 << i;
            if (ranks.at[i] == threshold) are_equal |= 1 << i;
        }
        const int2 counts = block_prefix_sum(__popc(are_better) | __popc(are_equal) << 16);
        int better = earlier_better + (counts.x & 0xffff);
        int equal = earlier_equal + (counts.x >> 16);
        for (u32 left = are_better | are_equal; left; left &= left - 1) {
            const int i = __ffs(left) - 1;
            const bool is_better = are_better >> i & 1;
            if (is_better || equal < wanted) chosen[better + min(equal, wanted)] = first + i;
            better += is_better;
            equal += !is_better;
        }
        earlier_better += counts.y & 0xffff;
        earlier_equal += counts.y >> 16;
    }
}

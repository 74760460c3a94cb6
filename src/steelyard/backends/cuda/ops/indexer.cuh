// The indexer of sparse attention: it scores a small key of every entry, and chooses the best.
// Both kernels work on a batch of the step's rows, from `op.first_row` on, whose scores fit the scratch.
#pragma once
#include "common/entry_cache.cuh"
#include "common/fragments.cuh"
#include "ops/indexer_heads.cuh"

// An integer that sorts as the score does, with both zeros alike. It is never 0, which stands for no entry.
DEVICE u32 rank_of(float score) {
    const u32 bits = score == 0 ? 0 : __float_as_uint(score);
    return bits >> 31 ? max(~bits, 1u) : bits | 0x80000000;
}

// The grid is (share of the entries, tile of ROWS rows). A warp holds 32 keys in registers, straight from global
// memory, and the tile's queries pass by them from shared memory.
template <class Cache, template <class, int, int> class Multiplier, int HEADS, int ROWS>
__global__ __launch_bounds__(SCORING_THREADS, 2) void score_entries(StepView step, Indexer op) {
    using T = typename Cache::Type;
    using Heads = Multiplier<T, HEADS, Cache::WIDTH>;
    constexpr int CHUNKS = Heads::CHUNKS;
    constexpr int HEAD_TILES = Heads::TILES;
    constexpr int BLOCK_KEYS = SCORING_THREADS;
    struct Shared {
        Heads heads[ROWS];
        float head_weights[ROWS][8 * HEAD_TILES];
    };
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *(Shared*)memory;

    pdl_launch_dependents();
    const int first_row = op.first_row + blockIdx.y * ROWS;
    const int rows = min(ROWS, num_rows(step) - first_row);
    // A row that sees no more entries than it may choose scores none.
    auto scored_by = [&](const RowEntry& row) {
        const int seen = (row.position + 1) / Cache::RATIO;
        return seen > op.top_k ? seen : 0;
    };
    int most = 0;
    for (int i = 0; i < rows; i++) most = max(most, scored_by(step.rows[first_row + i]));
    const int shares = min((int)gridDim.x, (most + op.least_share - 1) / op.least_share);
    pdl_wait();
    if (blockIdx.x >= shares) return;

#pragma unroll 4
    for (int i = warp(); i < rows * HEAD_TILES * CHUNKS; i += SCORING_THREADS / 32) {
        const int row = i / (HEAD_TILES * CHUNKS);
        const int head = i / CHUNKS % HEAD_TILES * 8 + quad();
        const int channel = i % CHUNKS * 32 + 8 * quad_lane();
        const float* from = op.q + ((u64)(first_row + row) * HEADS + head) * Cache::WIDTH + channel;
        Vec8 values = {};
        if constexpr (Cache::WIDTH % 8 == 0) {
            if (head < HEADS && channel < Cache::WIDTH) values = Vec8::load(from);
        } else {
#pragma unroll
            for (int j = 0; j < 8; j++) values.at[j] = head < HEADS && channel + j < Cache::WIDTH ? from[j] : 0;
        }
        shared.heads[row].put(head / 8, i % CHUNKS, values.pack<T>());
    }
    Heads::publish();
    for (int i = threadIdx.x; i < rows * 8 * HEAD_TILES; i += SCORING_THREADS) {
        const int row = i / (8 * HEAD_TILES);
        const int head = i % (8 * HEAD_TILES);
        shared.head_weights[row][head] = head < HEADS ? op.head_weights[(u64)(first_row + row) * HEADS + head] : 0;
    }
    __syncthreads();

    for (int start = blockIdx.x * BLOCK_KEYS; start < most; start += shares * BLOCK_KEYS) {
        const int first = start + 32 * warp();
        typename Heads::Keys keys[2];
        int loaded_span = -1;
        for (int r = 0; r < rows; r++) {
            const RowEntry row = step.rows[first_row + r];
            if (first - first % Heads::KEYS_TOGETHER >= scored_by(row)) continue;
            if (row.span != loaded_span) {
                loaded_span = row.span;
                const Cache cache(op.cache, step, row);
                const SpanEntry& span = step.spans[row.span];
                const int stored = (row.position + span.first_row + span.rows - first_row - r) / Cache::RATIO;
                Entry entries[4];
#pragma unroll
                for (int i = 0; i < 4; i++) entries[i] = cache[min(first + 8 * i + quad(), stored - 1)];
#pragma unroll
                for (int i = 0; i < 2 * CHUNKS; i++) {
                    const int channel = i % CHUNKS * 32 + 8 * quad_lane();
                    const uint4 upper = Cache::pairs(Cache::load_present(entries[i / CHUNKS * 2], channel));
                    const uint4 lower = Cache::pairs(Cache::load_present(entries[i / CHUNKS * 2 + 1], channel));
                    keys[i / CHUNKS][i % CHUNKS * 2] = {upper.x, lower.x, upper.y, lower.y};
                    keys[i / CHUNKS][i % CHUNKS * 2 + 1] = {upper.z, lower.z, upper.w, lower.w};
                }
            }
            float2 scores[2] = {};
            shared.heads[r].score(keys, shared.head_weights[r], scores);
            float own = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float score = warp_sum<4>(i % 2 ? scores[i / 2].y : scores[i / 2].x);
                if (i == quad_lane()) own = score;
            }
            const int entry = first + 8 * quad_lane() + quad();
            if (first < scored_by(row))
                op.ranks[(u64)(blockIdx.y * ROWS + r) * op.pitch + entry] = entry < scored_by(row) ? rank_of(own) : 0;
        }
    }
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

// The grid is (row). A radix select finds the score of the last entry to be chosen, 11 bits at a time, and a fourth
// pass writes the indices in order.
__global__ __launch_bounds__(SELECTING_THREADS) void select_entries(StepView step, Indexer op, int ratio) {
    constexpr int BINS = 2048;
    constexpr int EACH = BINS / SELECTING_THREADS;
    constexpr int STRIDE = 8 * SELECTING_THREADS;
    __shared__ int histogram[BINS];
    __shared__ int2 found;  // a bin, and how many of its entries are wanted
    pdl_launch_dependents();
    const int row = op.first_row + blockIdx.x;
    if (row >= num_rows(step)) return pdl_wait();
    const int seen = (step.rows[row].position + 1) / ratio;
    pdl_wait();
    int* chosen = op.chosen + (u64)row * op.top_k;
    if (seen <= op.top_k) {
        for (int i = threadIdx.x; i < op.top_k; i += SELECTING_THREADS) chosen[i] = i < seen ? i : -1;
        return;
    }

    struct alignas(16) Ranks {
        u32 at[8];
    };
    auto ranks_from = [&](int first) {
        return first < seen ? *(const Ranks*)(op.ranks + (u64)blockIdx.x * op.pitch + first) : Ranks{};
    };
    u32 threshold = 0;
    int wanted = op.top_k;  // among the entries whose leading bits are the threshold's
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

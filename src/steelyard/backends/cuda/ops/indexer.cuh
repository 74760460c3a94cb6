// The indexer of sparse attention: it scores a small key of every entry, and chooses the best.
// Both kernels work on a batch of the step's rows, from `op.first_row` on, whose scores fit the scratch.
#pragma once
#include "common/entry_cache.cuh"
#include "common/select_best.cuh"
#include "ops/indexer_heads.cuh"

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

// The grid is (row).
__global__ __launch_bounds__(SELECTING_THREADS) void select_entries(StepView step, Indexer op, int ratio) {
    pdl_launch_dependents();
    const int row = op.first_row + blockIdx.x;
    if (row >= num_rows(step)) return pdl_wait();
    const int seen = (step.rows[row].position + 1) / ratio;
    pdl_wait();
    select_best(op.ranks + (u64)blockIdx.x * op.pitch, seen, op.top_k, op.chosen + (u64)row * op.top_k);
}

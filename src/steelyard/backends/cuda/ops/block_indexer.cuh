// The indexer that chooses blocks of tokens for each KV head.
#pragma once
#include "common/entry_cache.cuh"
#include "common/select_best.cuh"

// A warp scores one block of keys after another, for `rows` rows of one span. Their heads are its 8 * TILES queries,
// which stay in registers. A lane loads eight neighbouring channels of a key or a query at once, and those make two
// fragments as they lie, since the order of a sum's terms is free.
template <class Cache, int TILES>
DEVICE void score_blocks_of_span(const StepView& step, const BlockIndexer& op, int first_row, int rows) {
    using T = typename Cache::Type;
    constexpr int CHUNKS = (Cache::WIDTH + 31) / 32;
    constexpr int WARPS = SCORING_THREADS / 32;
    const RowEntry row = step.rows[first_row];
    const int last = row.position + rows - 1;
    const int blocks = last / op.block + 1;
    const int first_block = blockIdx.x * WARPS + warp();
    const int end_block = (blocks + 7) / 8 * 8;
    if (blocks <= op.top_k || first_block >= end_block) return;

    const Cache cache(op.cache, step, row);
    const u64 first_query = (u64)first_row * op.heads;
    uint4 queries[TILES][CHUNKS];
    int positions[TILES][2];  // of the queries whose products this lane gets
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const float* q = op.q + (first_query + min(8 * tile + quad(), rows * op.heads - 1)) * Cache::WIDTH;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const int channel = 32 * chunk + 8 * quad_lane();
            queries[tile][chunk] = channel < Cache::WIDTH ? Vec8::load(q + channel).pack<T>() : uint4{};
        }
#pragma unroll
        for (int i = 0; i < 2; i++) positions[tile][i] = row.position + (8 * tile + 2 * quad_lane() + i) / op.heads;
    }

    for (int block = first_block; block < end_block; block += gridDim.x * WARPS) {
        const int end = min((block + 1) * op.block, last + 1);
        float best[TILES][2];
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) best[i / 2][i % 2] = NEGATIVE_INFINITY;
#pragma unroll 2
        for (int first = block * op.block; first < end; first += 16) {
            const int keys[2] = {min(first + quad(), end - 1), min(first + quad() + 8, end - 1)};
            const Entry entries[2] = {cache[keys[0]], cache[keys[1]]};
            float products[TILES][4] = {};
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const uint4 upper = Cache::pairs(Cache::load_present(entries[0], 32 * chunk + 8 * quad_lane()));
                const uint4 lower = Cache::pairs(Cache::load_present(entries[1], 32 * chunk + 8 * quad_lane()));
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    const uint4 q = queries[tile][chunk];
                    T::mma(products[tile], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
                    T::mma(products[tile], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                float& top = best[i / 4][i % 2];
                if (keys[i / 2 % 2] <= positions[i / 4][i % 2]) top = fmaxf(top, products[i / 4][i % 4]);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            float top = best[i / 2][i % 2];
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                top = fmaxf(top, __shfl_xor_sync(FULL_MASK, top, distance));
            const int query = i / 2 * 8 + 2 * quad_lane() + i % 2;
            const int later_blocks = positions[i / 2][i % 2] / op.block - block;
            const u32 rank = later_blocks < 0 ? 0 : rank_of(later_blocks < op.local_blocks ? -NEGATIVE_INFINITY : top);
            if (!quad() && query < rows * op.heads) op.ranks[(first_query + query) * op.pitch + block] = rank;
        }
    }
}

// The grid is (share of the blocks, tile of rows). A tile's rows may be of several spans.
template <class Cache, int TILES>
__global__ __launch_bounds__(SCORING_THREADS) void score_blocks(StepView step, BlockIndexer op, int tile_rows) {
    pdl_launch_dependents();
    const int end = min((int)(blockIdx.y + 1) * tile_rows, num_rows(step));
    pdl_wait();
    for (int first = blockIdx.y * tile_rows; first < end;) {
        const SpanEntry& span = step.spans[step.rows[first].span];
        const int rows = min(end, span.first_row + span.rows) - first;
        score_blocks_of_span<Cache, TILES>(step, op, first, rows);
        first += rows;
    }
}

// The grid is (row, head).
__global__ __launch_bounds__(SELECTING_THREADS) void select_blocks(StepView step, BlockIndexer op) {
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const int seen = step.rows[blockIdx.x].position / op.block + 1;
    const u64 list = (u64)blockIdx.x * op.heads + blockIdx.y;
    pdl_wait();
    select_best(op.ranks + list * op.pitch, seen, op.top_k, op.chosen + list * op.top_k);
}

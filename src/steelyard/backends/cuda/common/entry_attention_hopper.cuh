// Attention to entries that every head shares, on Hopper's warpgroup matmul. entry_lists.cuh says what a block is
// given.
#pragma once
#include "common/entry_lists.cuh"
#include "common/hopper.cuh"

// A block has 64 queries and walks the list 64 entries at a time. Its 64 x 512 sums need the registers of two
// warpgroups, so each has half of the channels. The first also scores the entries and does the softmax, and hands the
// weights to the second, which meanwhile gathers the next entries. FlashMLA divides the work in the same way.
//
// In shared memory, queries and entries are slabs of 64 rows by 64 channels, swizzled as wgmma wants them.
template <class Tile, int SHARED_BYTES>
__global__ __launch_bounds__(ENTRY_THREADS, 1) void attend_to_entries_wgmma(StepView step, EntryAttention op) {
    using T = typename Tile::T;
    using Copy = EntryCopy<typename Tile::Past>;
    constexpr int KEYS = 64;
    constexpr int SLABS = Copy::SLABS;
    constexpr int SLAB_BYTES = 64 * 128;
    constexpr int ROUNDS = 8 * KEYS / WARPGROUP_THREADS;  // in which a warpgroup copies a tile
    struct Shared {
        u8 queries[SLABS][SLAB_BYTES];
        u8 entries[2][SLABS][SLAB_BYTES];
        uint4 weights[KEYS / 16][WARPGROUP_THREADS];  // each thread's fragments, for its like in the second warpgroup
        float2 factors[WARPGROUP_THREADS];
    };
    static_assert(SHARED_BYTES == sizeof(Shared) && Tile::QUERIES == 64 && Tile::VALUES == 512);
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *(Shared*)memory;

    pdl_launch_dependents();
    const Tile tile(step, op, KEYS);
    pdl_wait();
    if (!tile.rows) return;
    const int group = warpgroup();
    const int member = threadIdx.x % WARPGROUP_THREADS;
    auto row_in = [&](int round) { return 16 * round + member / 8; };
    auto place_in = [&](u8(*slabs)[SLAB_BYTES], int round) {
        u8* first = slabs[0] + 128 * row_in(round) + 16 * (member % 8 ^ member / 8 % 8);
        return [first](int slab) { return first + slab * SLAB_BYTES; };
    };

    Entry next[ROUNDS];
    auto find_entries = [&](int first) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) next[round] = tile.entry(first + row_in(round));
    };
    auto copy_entries = [&](int stage) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round += 2) {
            Copy copies[2];
#pragma unroll
            for (int i = 0; i < 2; i++)
                copies[i].start(next[round + i], op.q, place_in(shared.entries[stage], round + i));
#pragma unroll
            for (int i = 0; i < 2; i++) copies[i].finish(place_in(shared.entries[stage], round + i));
        }
    };
    auto await_copies = [&] {
        asm volatile("cp.async.wait_all;" ::: "memory");
        fence_async_proxy();
        sync_threads(1, ENTRY_THREADS);
    };

    // A thread has two queries, 8 apart. Element i of `sums` or `scores` is that of the query i / 2 % 2.
    const int first_query = member / 32 * 16 + quad();
    float sums[128] = {};
    auto add_values = [&](int stage, const uint4(&weights)[KEYS / 16], float2 shrink) {
        if (__any_sync(FULL_MASK, shrink.x != 1 || shrink.y != 1)) {
#pragma unroll
            for (int i = 0; i < 128; i++) sums[i] *= i / 2 % 2 ? shrink.y : shrink.x;
        }
        const u64 values = tile_descriptor(shared_address(shared.entries[stage][4 * group]), 1024, SLAB_BYTES);
        pin(sums);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) wgmma<T, true>(sums, weights[k], values + 128 * k);
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
    };

    float2 factors;
    if (group == 0) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                tile.copy_query(place_in(shared.queries, round)(slab), row_in(round), 64 * slab + member % 8 * 8);
        }
        float largest[2], weight[2];
        int limit[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float2 softmax = tile.first_softmax(first_query + 8 * half);
            largest[half] = softmax.x;
            weight[half] = quad_lane() ? 0 : softmax.y;
            limit[half] = tile.limit_of(first_query + 8 * half) - 2 * quad_lane();
        }
        const int seen_by_all = tile.limit_of(0);
        const u64 queries = tile_descriptor(shared_address(shared.queries));
        for (int first = tile.begin, stage = 0; first < tile.end; first += KEYS, stage ^= 1) {
            await_copies();
            const u64 keys = tile_descriptor(shared_address(shared.entries[stage]));
            float scores[KEYS / 2];
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4 * SLABS; k++) {
                const int offset = k / 4 * (SLAB_BYTES / 16) + k % 4 * 2;
                wgmma<T>(scores, queries + offset, keys + offset, k > 0);
            }
            wgmma_commit();
            wgmma_wait<0>();
            pin(scores);

            if (first + KEYS > seen_by_all) {
#pragma unroll
                for (int i = 0; i < KEYS / 2; i++)
                    if (first + i / 4 * 8 + i % 2 >= limit[i / 2 % 2]) scores[i] = NEGATIVE_INFINITY;
            }
            float shrink[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * half + i % 2]; };
                float top = score(0);
#pragma unroll
                for (int i = 1; i < KEYS / 4; i++) top = fmaxf(top, score(i));
                top = fmaxf(largest[half], warp_max<4>(top) * op.scale);
                shrink[half] = fast_exp2(largest[half] - top);
                largest[half] = top;
                weight[half] *= shrink[half];
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) {
                    score(i) = fast_exp2(score(i) * op.scale - top);
                    weight[half] += score(i);
                }
            }
            uint4 weights[KEYS / 16];
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) {
                weights[k] =
                    make_words([&](int p) { return T::pack(scores[8 * k + 2 * p], scores[8 * k + 2 * p + 1]); });
                shared.weights[k][member] = weights[k];
            }
            shared.factors[member] = {shrink[0], shrink[1]};
            arrive_threads(2, ENTRY_THREADS);
            add_values(stage, weights, {shrink[0], shrink[1]});
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            weight[half] = warp_sum<4>(weight[half]);
            if (!quad_lane()) weight[half] = tile.end_softmax(first_query + 8 * half, largest[half], weight[half]);
        }
        factors = {__shfl_sync(FULL_MASK, weight[0], 0, 4), __shfl_sync(FULL_MASK, weight[1], 0, 4)};
        await_copies();
        shared.factors[member] = factors;
        arrive_threads(2, ENTRY_THREADS);
    } else {
        find_entries(tile.begin);
        copy_entries(0);
        find_entries(tile.begin + KEYS);
        for (int first = tile.begin, stage = 0; first < tile.end; first += KEYS, stage ^= 1) {
            await_copies();
            if (first + KEYS < tile.end) copy_entries(stage ^ 1);
            find_entries(first + 2 * KEYS);
            sync_threads(2, ENTRY_THREADS);
            uint4 weights[KEYS / 16];
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) weights[k] = shared.weights[k][member];
            add_values(stage, weights, shared.factors[member]);
        }
        await_copies();
        sync_threads(2, ENTRY_THREADS);
        factors = shared.factors[member];
    }

    // Each warp's results pass through its own part of shared memory, so that they leave in whole lines.
    constexpr int PITCH = 256 + 8;
    u16* staged = (u16*)shared.entries + warp() * 16 * PITCH;
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
        const float factor = i / 2 % 2 ? factors.y : factors.x;
        u16* to = staged + (i / 2 % 2 * 8 + quad()) * PITCH + i / 4 * 8 + 2 * quad_lane();
        *(u32*)to = tile.pack_result(sums[i] * factor, sums[i + 1] * factor);
    }
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < 16; i++) {
        const int query = member / 32 * 16 + i;
        if (tile.is_live(query))
            *(uint4*)(tile.result_of(query) + 256 * group + 8 * lane()) =
                *(const uint4*)(staged + i * PITCH + 8 * lane());
    }
}

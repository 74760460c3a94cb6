// One row's query heads in shared memory, and their scores for the 32 keys that a warp holds in registers.
//
// A lane loads eight neighbouring channels of a key at once. The order of a sum's terms is free, so those make two
// fragments as they lie, and the queries are stored to match.
#pragma once
#include "common/wgmma.cuh"

template <class T, int HEADS, int WIDTH>
struct IndexHeads {
    static constexpr int CHUNKS = (WIDTH + 31) / 32;
    static constexpr int TILES = (HEADS + 7) / 8;
    using Keys = uint4[2 * CHUNKS];  // the fragments of 16 keys

    // The score of the quad's two keys, 8 apart, by the lane's two heads of one tile.
    static DEVICE void add(float2& scores, const float* products, const float* weights, int tile) {
        const float2 w = *(const float2*)(weights + 8 * tile + 2 * quad_lane());
        scores.x += w.x * fmaxf(products[0], 0) + w.y * fmaxf(products[1], 0);
        scores.y += w.x * fmaxf(products[2], 0) + w.y * fmaxf(products[3], 0);
    }
};

// For any card. Each warp works alone.
template <class T, int HEADS, int WIDTH>
struct MmaHeads : IndexHeads<T, HEADS, WIDTH> {
    using Base = IndexHeads<T, HEADS, WIDTH>;
    static constexpr int KEYS_TOGETHER = 32;
    uint4 queries[Base::TILES][Base::CHUNKS][32];

    // Takes a lane's eight channels of its quad's head.
    DEVICE void put(int tile, int chunk, uint4 channels) { queries[tile][chunk][lane()] = channels; }
    static DEVICE void publish() {}

    DEVICE void score(const typename Base::Keys (&keys)[2], const float* weights, float2 (&scores)[2]) const {
#pragma unroll 2
        for (int tile = 0; tile < Base::TILES; tile++) {
            float products[2][4] = {};
#pragma unroll
            for (int chunk = 0; chunk < Base::CHUNKS; chunk++) {
                const uint4 b = queries[tile][chunk][lane()];
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    T::mma(products[m], keys[m][2 * chunk], b.x, b.y);
                    T::mma(products[m], keys[m][2 * chunk + 1], b.z, b.w);
                }
            }
#pragma unroll
            for (int m = 0; m < 2; m++) Base::add(scores[m], products[m], weights, tile);
        }
    }
};

// For Hopper, where one instruction takes every head. The four warps of a warpgroup work together.
template <class T, int HEADS, int WIDTH>
struct WgmmaHeads : IndexHeads<T, HEADS, WIDTH> {
    using Base = IndexHeads<T, HEADS, WIDTH>;
    static constexpr int KEYS_TOGETHER = WARPGROUP_THREADS;
    u32 queries[WIDTH / 64][HEADS][8][4];  // slabs of 64 channels, with swizzled pieces of 16 bytes

    DEVICE void put(int tile, int chunk, uint4 channels) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            queries[chunk / 2][8 * tile + quad()][(chunk % 2 * 4 + i) ^ quad()][quad_lane()] = word(channels, i);
    }
    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

    DEVICE void score(const typename Base::Keys (&keys)[2], const float* weights, float2 (&scores)[2]) const {
        const u64 heads = tile_descriptor(shared_address(queries));
#pragma unroll
        for (int m = 0; m < 2; m++) {
            float products[HEADS / 2];
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < WIDTH / 16; k++)
                wgmma<T>(products, keys[m][k], moved(heads, k / 4 * sizeof(queries[0]) + k % 4 * 32), k > 0);
            wgmma_commit();
            wgmma_wait<0>();
            pin(products);
#pragma unroll
            for (int tile = 0; tile < Base::TILES; tile++) Base::add(scores[m], products + 4 * tile, weights, tile);
        }
    }
};

// A ring of buffers in shared memory, which producers fill through TMA while consumer warps multiply from them.
#pragma once
#include "common/hopper.cuh"

constexpr int SWIZZLED_ROW = 128;  // bytes
constexpr int SWIZZLE_ALIGNMENT = 8 * SWIZZLED_ROW;

// Each thread walks the ring by itself. The launch gives STAGES * STAGE_BYTES bytes and 2 KiB of dynamic
// shared memory. In a cluster, producers write to every block's buffer, so each waits for every block's consumers.
template <int STAGE_BYTES, int STAGES, int CLUSTER = 1>
struct Pipeline {
    static_assert(STAGE_BYTES % SWIZZLE_ALIGNMENT == 0);

    u32 buffers;
    u32 first_descriptor;  // its low word
    int previous = 0;      // the stage before the last `advance`
    Barrier *full, *empty;
    Ring<STAGES> ring;

    // All of a block's threads call this together. Each of `producers` threads arrives once at each stage.
    DEVICE Pipeline(int producers, int consumer_warps) {
        extern __shared__ u8 dynamic_shared[];
        // Through a shuffle, or the compiler would work the address out again at each use, from a slow register.
        const u32 start = __shfl_sync(FULL_MASK, shared_address(dynamic_shared), 0);
        buffers = (start + SWIZZLE_ALIGNMENT - 1) & ~(SWIZZLE_ALIGNMENT - 1u);
        first_descriptor = __shfl_sync(FULL_MASK, (u32)tile_descriptor(buffers), 0);
        full = (Barrier*)__cvta_shared_to_generic(buffers + STAGES * STAGE_BYTES);
        empty = full + STAGES;
        if (threadIdx.x < STAGES) {
            full[threadIdx.x].init(producers);
            empty[threadIdx.x].init(consumer_warps * CLUSTER);
            fence_barrier_init();
        }
        if constexpr (CLUSTER > 1)
            cluster_sync();
        else
            __syncthreads();
    }

    DEVICE u32 buffer() const { return buffers + ring.stage * STAGE_BYTES; }
    // The rest of the dynamic shared memory, where a launch gives more.
    DEVICE u8* spare() const {
        return (u8*)__cvta_shared_to_generic(buffers + STAGES * STAGE_BYTES + SWIZZLE_ALIGNMENT);
    }
    // Of the tile at the start of the buffer.
    DEVICE u64 descriptor() const {
        return moved(tile_descriptor(0) >> 32 << 32 | first_descriptor, ring.stage * STAGE_BYTES);
    }
    DEVICE void advance() {
        previous = ring.stage;
        ring.advance();
    }

    // For a producer: waits until the buffer is free, and gives the barrier that its copies count towards.
    DEVICE Barrier& acquire() {
        empty[ring.stage].wait(ring.parity ^ 1);
        return full[ring.stage];
    }

    // For a consumer warp.
    DEVICE void wait() { full[ring.stage].wait(ring.parity); }
    // The condition is no branch: with one among its wgmmas, ptxas may run them one at a time.
    DEVICE void release_previous(bool condition = true) {
        if constexpr (CLUSTER > 1)
            empty[previous].arrive_in_block_if(condition && lane() < CLUSTER, lane() % CLUSTER);
        else
            empty[previous].arrive_if(elect_one() && condition);
    }

    // A block must outlive the arrivals that its neighbours send to it. Every thread calls this last.
    DEVICE void close() {
        if constexpr (CLUSTER > 1) cluster_sync();
    }
};

// Hopper's own instructions: barriers in shared memory, the copy engine (TMA), clusters and register budgets.
// A kernel that includes this file is lowered only where `ctx.hopper` holds.
#pragma once
#include "common/wgmma.cuh"

// True in one lane of a warp, all of whose lanes must ask.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// A warpgroup gives registers back, or waits for more. Each role must be one branch of a single if and else, in a
// kernel with `__launch_bounds__(threads, 1)`. COUNT is a multiple of 8, from 24 to 256. A `trap` anywhere in the
// kernel makes ptxas ignore the larger budget.
template <int COUNT>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A barrier among some of a block's warps. `id` is from 1 to 15, since `__syncthreads` has 0.
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void arrive_threads(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Comes between a thread's ordinary writes to shared memory and the barrier after which wgmma or TMA reads them.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Clusters: blocks that run at the same time and can reach each other's shared memory. See `Launch.cluster`.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
DEVICE u32 in_block(u32 address, int rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

// An mbarrier, which lives in shared memory. A phase ends once all arrivals and all expected bytes have come.
struct Barrier {
    u64 state;

    DEVICE u32 address() const { return shared_address(this); }

    // One thread initializes, and then calls `fence_barrier_init` before the block or the cluster synchronizes.
    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
    DEVICE void arrive_in_block(int rank) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), rank)) : "memory");
    }
    DEVICE void arrive_if(bool condition) {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()),
            "r"((int)condition)
            : "memory");
    }
    DEVICE void arrive_in_block_if(bool condition, int rank) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                         in_block(address(), rank)),
                     "r"((int)condition)
                     : "memory");
    }
    DEVICE void arrive_and_expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    // Arrives once this thread's `cp.async` copies so far have landed. It is one of the arrivals given to `init`.
    DEVICE void arrive_after_cp_async() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }
    DEVICE bool try_wait(u32 parity) {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(address()), "r"(parity)
                     : "memory");
        return ended;
    }
    // Waits for the end of the phase with this parity. The first is 0, and waiting for 1 before then returns at once.
    DEVICE void wait(u32 parity) {
        while (!try_wait(parity)) {
        }
    }
};

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A place in a ring of STAGES buffers. A consumer waits on `full[stage]` with `parity`, and a producer on
// `empty[stage]` with `parity ^ 1`.
template <int STAGES>
struct Ring {
    int stage = 0;
    u32 parity = 0;

    DEVICE void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }
};

// How long L2 should keep what a copy reads.
constexpr u64 EVICT_NORMAL = 0x1000000000000000;
constexpr u64 EVICT_FIRST = 0x12f0000000000000;

// One thread starts each of the copies below, and its bytes count towards `barrier`. `to` is a `shared_address`.

// Copies contiguous bytes. Their number and both addresses are multiples of 16.
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Barrier& barrier, u64 policy = EVICT_NORMAL) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
        : "memory");
}

// A kernel takes a map as `const __grid_constant__ TensorMap name`, before its other parameters.
DEVICE void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box that starts at these coordinates, innermost first, to an address that is a multiple of 128, or of
// eight swizzled rows. What lies outside the tensor comes as zeros, and counts as bytes all the same.
#define TMA_LOAD(RANK) "cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes"
DEVICE void tma_load(u32 to, const TensorMap& map, int2 at, Barrier& barrier, u64 policy = EVICT_NORMAL) {
    asm volatile(TMA_LOAD(2) ".L2::cache_hint [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier.address()), "l"(policy), "r"(at.x), "r"(at.y)
                 : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap& map, int3 at, Barrier& barrier, u64 policy = EVICT_NORMAL) {
    asm volatile(TMA_LOAD(3) ".L2::cache_hint [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier.address()), "l"(policy), "r"(at.x), "r"(at.y), "r"(at.z)
                 : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap& map, int4 at, Barrier& barrier, u64 policy = EVICT_NORMAL) {
    asm volatile(TMA_LOAD(4) ".L2::cache_hint [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier.address()), "l"(policy), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                 : "memory");
}

// The same, to this place and this barrier in each block of the cluster whose bit is set in `blocks`.
DEVICE void tma_multicast(u32 to, const TensorMap& map, int2 at, Barrier& barrier, u16 blocks) {
    asm volatile(TMA_LOAD(2) ".multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier.address()), "h"(blocks), "r"(at.x), "r"(at.y)
                 : "memory");
}
DEVICE void tma_multicast(u32 to, const TensorMap& map, int3 at, Barrier& barrier, u16 blocks) {
    asm volatile(TMA_LOAD(3) ".multicast::cluster [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier.address()), "h"(blocks), "r"(at.x), "r"(at.y), "r"(at.z)
                 : "memory");
}
#undef TMA_LOAD

// Stores a word at this place in another block of the cluster. Its bytes count towards this barrier there.
DEVICE void store_in_block(int rank, int& to, int value, Barrier& barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     in_block(shared_address(&to), rank)),
                 "r"(value), "r"(in_block(barrier.address(), rank))
                 : "memory");
}

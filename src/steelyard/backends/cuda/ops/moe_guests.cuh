// Choosing a layer's guests, and fetching them from host memory.
#pragma once
#include "ops/moe_pairs.cuh"

// One warp, whose lanes have a step's first pairs: they have more misses than there is room for guests. The router's
// best become guests, since a forecast is surest of those and the link cannot take a fetch back.
__global__ void moe_invite_guests(Routing routing, const int* places, int slots, const float* link_share, int* guests,
                                  int most, int op, Forecast* forecast) {
    pdl_launch_dependents();
    const bool live = lane() < *routing.live_rows * routing.top_k;
    pdl_wait();
    const int expert = live ? expert_of(routing, lane()) : -1;
    const bool is_first = lane() == __ffs(__match_any_sync(FULL_MASK, expert)) - 1;  // of the pairs with its expert
    const bool missed = is_first && expert >= 0 && places[expert] >= slots;
    const u32 misses = __ballot_sync(FULL_MASK, missed);
    const int count = min(most, __float2int_rn(__ldcg(link_share) * __popc(misses)));
    const int index = __popc(misses & (1u << lane()) - 1);
    if (missed && index < count) guests[index] = expert;
    if (lane() >= count && lane() < most) guests[lane()] = -1;

    // The host is told of one row's other misses. One store writes them, and the op that follows them.
    const int for_host = missed && index >= count ? routing.first_expert + expert : -1;
    if (*routing.live_rows == 1 && lane() <= MOST_FORESEEN)
        ((int*)forecast)[lane()] = lane() == MOST_FORESEEN ? op : for_host;
}

template <class Unit>
DEVICE void copy_by_grid(const u8* source, u8* target, u64 nbytes) {
    constexpr int AT_ONCE = 4;
    const u64 count = nbytes / sizeof(Unit);
    const u32 threads = gridDim.x * blockDim.x;
    for (u64 first = blockIdx.x * blockDim.x + threadIdx.x; first < count; first += AT_ONCE * threads) {
        Unit units[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * threads < count) units[i] = __ldcs((const Unit*)source + first + i * threads);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * threads < count) ((Unit*)target)[first + i * threads] = units[i];
        }
    }
}

// It runs beside the step's other kernels, so it takes few blocks and registers, and no shared memory.
__global__ void moe_fetch_guests(const int* guests, int most, int sections,
                                 const __grid_constant__ Crossings crossings) {
    for (int guest = 0; guest < most; guest++) {
        const int expert = __ldcg(guests + guest);
        for (int section = 0; expert >= 0 && section < sections; section++) {
            const Crossing& crossing = crossings.at[section];
            const u8* source = crossing.host + expert * crossing.nbytes;
            u8* target = crossing.stage + guest * crossing.nbytes;
            if (((u64)source | (u64)target | crossing.nbytes) % sizeof(uint4) == 0)
                copy_by_grid<uint4>(source, target, crossing.nbytes);
            else
                copy_by_grid<u8>(source, target, crossing.nbytes);
        }
    }
}

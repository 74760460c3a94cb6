// Routing pairs to a view of the expert cache, and the device's side of the mailbox in cpu/ops/fused_moe_worker.py.
#pragma once
#include "ops/moe_pairs.cuh"

// Writes a pair's route to the view. Returns whether its expert is this rank's, and lies beyond the view.
DEVICE bool route_to_view(const Routing& routing, const Placing& placing, int pair) {
    const int expert = expert_of(routing, pair);
    const int slot = expert < 0 ? -1 : placing.places[expert] - placing.first;
    const bool within = slot >= 0 && slot < placing.count;
    placing.slot_routes[pair] = {within ? routing.first_expert + slot : -1, __ldcg(&routing.choices[pair].weight)};
    if (expert >= 0 && placing.counts) atomicAdd(placing.counts + expert, 1);
    return slot >= placing.count;
}

// It starts no later kernel early, since those read weights before they wait, and the view may just have been filled.
__global__ void moe_find_slots(Routing routing, Placing placing) {
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair < *routing.live_rows * routing.top_k) route_to_view(routing, placing, pair);
}

// Writes a pair's route to the guests. Returns whether its expert is one of them.
DEVICE bool route_to_guests(const Routing& routing, const Guests& guests, int pair) {
    const int expert = expert_of(routing, pair);
    int route = -1;
    for (int index = 0; expert >= 0 && index < guests.most; index++) {
        if (__ldcg(guests.experts + index) == expert) route = routing.first_expert + index;
    }
    guests.routes[pair] = {route, __ldcg(&routing.choices[pair].weight)};
    return route >= 0;
}

// A block routes one row, and gives the host its misses. The last to finish asks, if any row had one.
template <class T>
__global__ void moe_ask_host(Routing routing, Placing placing, Operand x, int width, Handoff* handoff, Request request,
                             Guests guests) {
    pdl_launch_dependents();
    const int rows = *routing.live_rows;
    pdl_wait();
    if (blockIdx.x >= rows) return;

    bool missed = false;
    const int pair = blockIdx.x * routing.top_k + threadIdx.x;
    if (threadIdx.x < routing.top_k) {
        missed = route_to_view(routing, placing, pair);
        if (guests.most && route_to_guests(routing, guests, pair)) missed = false;
        const Choice& choice = routing.choices[pair];
        request.routes[pair] = {missed ? __ldcg(&choice.expert) : -1, __ldcg(&choice.weight)};
    }
    missed = __syncthreads_or(missed);
    // A warp's store is contiguous, so that it crosses the link in large packets.
    for (int column = 4 * threadIdx.x; missed && column < width; column += 4 * blockDim.x) {
        const int at = blockIdx.x * width + column;
        const uint2 pairs = __ldcg((const uint2*)(x.data + at));
        const Vec8 values = Vec8::unpack<T>({pairs.x, pairs.y}).times(x.scale);
        *(float4*)(request.rows + at) = {values.at[0], values.at[1], values.at[2], values.at[3]};
    }
    __syncthreads();
    if (threadIdx.x > 0) return;

    constexpr int MISSED = 1 << 16;
    int arrived = 1 + MISSED * missed;
    if (rows > 1) {
        __threadfence_system();
        arrived += atomicAdd(&handoff->arrived, arrived);
        if (arrived % MISSED < rows) return;
        handoff->arrived = 0;
    }
    const u64 stamp = __ldcg(&handoff->stamp) + 1;
    handoff->stamp = stamp;
    handoff->awaited = arrived >= MISSED ? stamp : 0;
    if (arrived < MISSED) return;
    request.mailbox->op = request.op;
    request.mailbox->rows = rows;
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&request.mailbox->asked), "l"(stamp) : "memory");
}

// The grid is (row, part of the row). The wait ends with the answer, or when the worker is closed.
__global__ void moe_add_answer(const int* live_rows, const Handoff* handoff, const Mailbox* mailbox, const float* sums,
                               int width, float* out) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < *live_rows;
    pdl_wait();
    const u64 awaited = __ldcg(&handoff->awaited);
    if (!live || !awaited) return;

    u64 answered = awaited;
    if (threadIdx.x == 0) {
        do {
            asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(answered) : "l"(&mailbox->answered) : "memory");
        } while (answered != awaited && answered != WORKER_CLOSED);
    }
    const bool closed = __syncthreads_or(answered != awaited);
    const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    const int at = blockIdx.x * width + column;
    const float4 own = __ldcg((const float4*)(out + at));
    float4 theirs = __ldcv((const float4*)(sums + at));
    if (closed) theirs.x = NOT_A_NUMBER;  // so that the step gives no token
    *(float4*)(out + at) = {own.x + theirs.x, own.y + theirs.y, own.z + theirs.z, own.w + theirs.w};
}

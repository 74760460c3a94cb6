// RoPE for attention to entries: on the queries, and on the one entry that a token adds to the cache.
#pragma once
#include "common/entry_writing.cuh"

// Each warp turns heads of one row in place, from `first_head` on in steps of `stride`.
DEVICE void turn_heads(const StepView& step, const QueryHeads& q, const Rope& rope, int first_head, int stride) {
    const RowEntry row = step.rows[blockIdx.x];
    const bool long_rope = step.spans[row.span].long_rope;
    const PairTurn first_turn(rope, long_rope, row.position, min(lane(), rope.pairs - 1));
    pdl_wait();
    for (int head = first_head; head < q.heads; head += stride) {
        float* channels = q.data + ((u64)blockIdx.x * q.heads + head) * q.size;
        if (q.normalized) {
            float squares = 0;
            for (int i = lane(); i < q.size; i += 32) squares += channels[i] * channels[i];
            const float inverse = rsqrtf(warp_sum(squares) / q.size + q.eps);
            for (int i = lane(); i < q.size; i += 32) channels[i] *= inverse;
            __syncwarp();
        }
        if (lane() < rope.pairs) first_turn.apply(channels + q.first_turned);
        for (int pair = 32 + lane(); pair < rope.pairs; pair += 32)
            PairTurn(rope, long_rope, row.position, pair).apply(channels + q.first_turned);
    }
}

// The grid is (row, 1 + blocks of heads). A row's first block writes its entry, and the others turn its queries.
template <class Cache>
__global__ void rope_and_cache_entry(StepView step, QueryHeads q, const float* kv, EntryRecipe recipe) {
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const int warps = blockDim.x / 32;
    if (blockIdx.y) return turn_heads(step, q, recipe.rope, (blockIdx.y - 1) * warps + warp(), (gridDim.y - 1) * warps);
    const EntryWriter<Cache> writer(recipe, step, step.rows[blockIdx.x]);
    pdl_wait();
    writer.write(threadIdx.x < Cache::WIDTH ? kv[(u64)blockIdx.x * Cache::WIDTH + threadIdx.x] : 0);
}

// The grid is (row, block of heads).
__global__ void rope_index_queries(StepView step, QueryHeads q, Rope rope) {
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const int warps = blockDim.x / 32;
    turn_heads(step, q, rope, blockIdx.y * warps + warp(), gridDim.y * warps);
}

// Turns the heads of attention's result back by their row's position, in place. The grid is (row).
template <class T>
__global__ void turn_back(StepView step, u16* out, int heads, int size, int first_turned, Rope rope) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const RowEntry row = step.rows[blockIdx.x];
    for (int pair = lane(); pair < rope.pairs; pair += 32) {
        const PairTurn turn(rope, step.spans[row.span].long_rope, -row.position, pair);
        for (int head = warp(); head < heads; head += blockDim.x / 32) {
            u16* channels = out + ((u64)blockIdx.x * heads + head) * size + first_turned;
            const float2 turned = turn.of(T::widen(channels[turn.first]), T::widen(channels[turn.second]));
            channels[turn.first] = T::narrow(turned.x);
            channels[turn.second] = T::narrow(turned.y);
        }
    }
}

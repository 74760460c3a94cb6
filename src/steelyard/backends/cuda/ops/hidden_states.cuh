// The hidden states that a prediction layer carries: [page][place][channel], in BF16 whatever the KV cache's type.
// Each block takes a row.
#pragma once
#include "common/primitives.cuh"

// The place of a position's state, in runs of eight channels.
DEVICE u64 state_at(const StepView& step, const RowEntry& row, int position, int width) {
    const u64 page = step.words[row.block_table + position / PAGE];
    return (page * RECENT + position % RECENT) * (width / 8);
}

__global__ void keep_recent(StepView step, int width, const float* x, u16* recent) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const RowEntry row = step.rows[blockIdx.x];
    const SpanEntry span = step.spans[row.span];
    const bool is_replaced = blockIdx.x + RECENT < span.first_row + span.rows && row.position % PAGE + RECENT < PAGE;
    if (is_replaced) return;
    uint4* state = (uint4*)recent + state_at(step, row, row.position, width);
    for (int run = threadIdx.x; run < width / 8; run += blockDim.x)
        state[run] = Vec8::load(x + (u64)blockIdx.x * width + 8 * run).pack<Bf16>();
}

__global__ void recall_previous(StepView step, int width, const u16* recent, int lag, const float* x, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const RowEntry row = step.rows[blockIdx.x];
    const bool is_first = blockIdx.x == step.spans[row.span].first_row;
    for (int run = threadIdx.x; run < width / 8; run += blockDim.x) {
        const u64 at = (u64)blockIdx.x * width + 8 * run;
        Vec8 state = {};
        if (!is_first)
            state = Vec8::load(x + at - width);
        else if (row.position >= lag)
            state = Vec8::unpack<Bf16>(((const uint4*)recent)[state_at(step, row, row.position - lag, width) + run]);
        state.store(out + at);
    }
}

// An indexer's queries, and its keys for runs of tokens, which are means. A thread has one channel of a head.
#pragma once
#include "common/entry_writing.cuh"
#include "common/images.cuh"
#include "common/snapshots.cuh"

// Writes rope(norm(x)) to `out`. The block may start before `pdl_wait`.
template <int WIDTH>
DEVICE void turn_query(const Column& x, const Norm& norm, const PairTurn& turn, int pairs, float* out) {
    __shared__ float channels[WIDTH];
    const bool real = threadIdx.x < WIDTH;
    const float scale = real ? norm_scale(norm, threadIdx.x) : 0;
    pdl_wait();
    const float value = real ? x[blockIdx.x] : 0;
    const float inverse = rsqrtf(block_sum(value * value) / WIDTH + norm.eps);
    if (real) channels[threadIdx.x] = value * inverse * scale;
    __syncthreads();
    if (threadIdx.x < pairs) turn.apply(channels);
    __syncthreads();
    if (real) out[threadIdx.x] = channels[threadIdx.x];
}

// The grid is (row, head), where the last head is the key. The block of a span's first row does all that touches the
// state: it pools the first run to finish, and keeps the sum of the last. Any later run is pooled by its last row's.
template <class Cache>
__global__ void pool_index_keys(StepView step, Pieces projected, Norm q_norm, EntryRecipe recipe, const float* shifts,
                                const float* run_shifts, float* pending, float* head_weights, float* q) {
    constexpr int RUN = Cache::RATIO;
    constexpr int WIDTH = Cache::WIDTH;
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const RowEntry row = step.rows[blockIdx.x];
    const SpanEntry span = step.spans[row.span];
    const int heads = gridDim.y - 1;
    const int channel = min((int)threadIdx.x, WIDTH - 1);
    const Column x = column_of(projected, blockIdx.y * WIDTH + channel);
    const int pair = min(channel, recipe.rope.pairs - 1);
    auto shift_of = [&](const float* buffer, int index) {
        const float* own = image_input(step, buffer, index, recipe.rope.pairs);
        return own ? (int)own[pair] : 0;
    };
    if (blockIdx.y < heads) {
        const u64 head = (u64)blockIdx.x * heads + blockIdx.y;
        const PairTurn turn(recipe.rope, span.long_rope, row.position + shift_of(shifts, blockIdx.x), pair);
        turn_query<WIDTH>(x, q_norm, turn, recipe.rope.pairs, q + head * WIDTH);
        if (threadIdx.x == 0) head_weights[head] = 1;
        return;
    }

    const int number = blockIdx.x - span.first_row;
    const int carried = (row.position - number) % RUN;  // tokens in the state
    const bool leads = number == 0;
    const int pooled = leads ? RUN - carried : number + 1;  // the span's rows, up to the end of the block's run
    const bool pools = leads ? pooled <= span.rows : (row.position + 1) % RUN == 0 && pooled > RUN - carried;
    if (!leads && !pools) return pdl_wait();
    const int last = span.first_row + (pools ? pooled - 1 : 0);
    const EntryWriter<Cache> writer(recipe, step, step.rows[last], shift_of(run_shifts, last));
    pdl_wait();
    const float kept = leads && carried && span.source_slot >= 0 ? pending[span.source_slot * WIDTH + channel] : 0;
    // The sum of the `tokens` that end with the span's first `rows`.
    auto sum_of = [&](int rows, int tokens) {
        float sum = tokens > rows ? kept : 0;
        for (int i = max(rows - tokens, 0); i < rows; i++) sum += x[span.first_row + i];
        return sum;
    };
    if (pools) writer.write(sum_of(pooled, RUN) / RUN);
    if (!leads || threadIdx.x >= WIDTH) return;
    auto keep = [&](int slot, int rows) { pending[slot * WIDTH + channel] = sum_of(rows, (carried + rows) % RUN); };
    each_kept_state(step, span, keep);
}

// The compressor, which pools each run of tokens into one entry of its cache.
//
// A slot of `pending` is [token of the unfinished run][channel][kv, biased gate], and one of `overlap` is the same for
// the first halves of the last finished run. Only the tokens that exist are ever read.
#pragma once
#include "common/entry_writing.cuh"
#include "common/snapshots.cuh"

// A sequence's tokens as one span finds them: in the step's rows, or before those in its state.
template <int WIDTH, int RATIO, bool OVERLAPS>
struct RunTokens {
    static constexpr int WIDE = OVERLAPS ? 2 * WIDTH : WIDTH;
    const Runs& runs;
    const SpanEntry span;
    const int start;

    DEVICE RunTokens(const Runs& runs, const StepView& step, int index)
        : runs(runs), span(step.spans[index]), start(step.rows[span.first_row].position) {}

    DEVICE float2& pending(int slot, int offset, int channel) const {
        return ((float2*)runs.pending)[((u64)slot * RATIO + offset) * WIDE + channel];
    }
    DEVICE float2& overlap(int slot, int offset, int channel) const {
        return ((float2*)runs.overlap)[((u64)slot * RATIO + offset) * WIDTH + channel];
    }

    // One channel of the kv and the biased gate of the token at `position`.
    DEVICE float2 at(int position, int channel) const {
        const int offset = position % RATIO;
        if (position >= start) {
            const u64 index = (u64)(span.first_row + position - start) * WIDE + channel;
            return {runs.kv[index], runs.gate[index] + load_value(runs.position_bias, offset * WIDE + channel, 0)};
        }
        if (span.source_slot < 0) return {};
        if (position >= start - start % RATIO) return pending(span.source_slot, offset, channel);
        return overlap(span.source_slot, offset, channel);
    }
};

// The grid is (row). The block of a row that finishes a run pools it, with a thread for each channel.
template <class Cache, bool OVERLAPS>
__global__ void pool_runs(StepView step, Runs runs, EntryRecipe recipe) {
    constexpr int RATIO = Cache::RATIO;
    constexpr int WIDTH = Cache::WIDTH;
    pdl_launch_dependents();
    if (blockIdx.x >= num_rows(step)) return pdl_wait();
    const RowEntry row = step.rows[blockIdx.x];
    if ((row.position + 1) % RATIO) return pdl_wait();
    const EntryWriter<Cache> writer(recipe, step, row);
    const RunTokens<WIDTH, RATIO, OVERLAPS> tokens(runs, step, row.span);
    pdl_wait();

    const int channel = min((int)threadIdx.x, WIDTH - 1);
    const int first = row.position + 1 - RATIO;
    float largest = NEGATIVE_INFINITY;
    float weight = 0;
    float sum = 0;
#pragma unroll 4
    for (int position = OVERLAPS ? max(first - RATIO, 0) : first; position <= row.position; position++) {
        const float2 token = tokens.at(position, OVERLAPS && position >= first ? WIDTH + channel : channel);
        const float top = fmaxf(largest, token.y);
        const float shrink = __expf(largest - top);
        const float share = __expf(token.y - top);
        largest = top;
        weight = weight * shrink + share;
        sum = sum * shrink + share * token.x;
    }
    writer.write(sum / weight);
}

// Writes the state after a span, and any snapshot. The grid is (span, share of a run's tokens). A token stays at its
// offset in the run, so one thread reads all that it overwrites, whichever slots are the same.
template <int WIDTH, int RATIO, bool OVERLAPS>
__global__ void keep_runs(StepView step, Runs runs) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_spans(step)) return;
    const RunTokens<WIDTH, RATIO, OVERLAPS> tokens(runs, step, blockIdx.x);
    const SpanEntry& span = tokens.span;
    each_kept_state(step, span, [&](int slot, int rows) {
        const int end = tokens.start + rows;
        for (int offset = blockIdx.y; offset < RATIO; offset += gridDim.y) {
            const int position = end - end % RATIO + offset;
            const bool is_kept = slot == span.source_slot && position < tokens.start;
            const bool has_pending = position < end && !is_kept;
            for (int channel = threadIdx.x; channel < tokens.WIDE; channel += blockDim.x) {
                const bool has_overlap = OVERLAPS && channel < WIDTH && position >= RATIO;
                const float2 pending = has_pending ? tokens.at(position, channel) : float2{};
                if (has_overlap) tokens.overlap(slot, offset, channel) = tokens.at(position - RATIO, channel);
                if (has_pending) tokens.pending(slot, offset, channel) = pending;
            }
        }
    });
}

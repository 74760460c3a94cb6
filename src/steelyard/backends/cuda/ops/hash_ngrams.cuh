// The hash from a token's n-grams to rows of a table.
#pragma once
#include "common/snapshots.cuh"
#include "common/tokens.cuh"

// The grid is (span). A carried token that lacks its stamps gets negative ids.
__global__ void hash_ngrams(StepView step, const ResultEntry* last, NgramHash rule, int* ids) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_spans(step)) return;
    const SpanEntry span = step.spans[blockIdx.x];
    const int earlier = rule.length - 1;
    // The span's token of that number, which is negative for one in the history.
    auto token = [&](int number) {
        if (number >= 0) return token_of_row(step, last, span.first_row + number);
        return span.source_slot < 0 ? rule.boundary : (int)rule.history[(span.source_slot + 1) * earlier + number];
    };
    auto multiplier = [&](int back) {
        return rule.stored_multipliers ? rule.stored_multipliers[back] : rule.multipliers[back];
    };

    for (int i = threadIdx.x; i < span.rows * rule.heads; i += blockDim.x) {
        const int row = i / rule.heads;
        const int head = i % rule.heads;
        const int newest = token(row);
        u64 hash = newest * multiplier(0);
        bool before_start = false;
        for (int back = 1; back <= 1 + head / (rule.heads / earlier); back++) {
            const int each = before_start ? rule.boundary : token(row - back);
            before_start = each == rule.boundary;
            hash ^= each * multiplier(back);
        }
        const int size = rule.starts[head + 1] - rule.starts[head];
        const int remainder = (long long)hash % size;
        const int id = rule.starts[head] + remainder + (remainder < 0 ? size : 0);
        ids[(u64)span.first_row * rule.heads + i] = newest < 0 ? -1 : id;
    }

    const int place = min((int)threadIdx.x, earlier - 1);
    each_kept_state(step, span, [&](int slot, int rows) {
        const int kept = token(rows - earlier + place);
        __syncthreads();  // the slot may be the one that the span started from
        if (threadIdx.x < earlier) rule.history[slot * earlier + place] = kept;
    });
}

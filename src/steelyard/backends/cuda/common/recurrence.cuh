// What recurrences share: their decay, and the cutting of a step's long spans into chunks.
#pragma once
#include "common/snapshots.cuh"

// One head's rule for turning dt into a time step, and that into the logarithm of a decay.
struct HeadDecay {
    float rate, bias, least_step;

    DEVICE HeadDecay(const Decay& decay, int head)
        : bias(load_value(decay.bias, head, 0)), least_step(decay.least_step) {
        const float stored = load_value(decay.rate, head, 0);
        rate = decay.exponentiated ? stored : -expf(stored);
    }
    DEVICE float step(float dt) const {
        const float softplus = dt + bias > 20 ? dt + bias : log1pf(expf(dt + bias));
        return softplus < least_step ? least_step : softplus;
    }
    DEVICE float log_decay(float dt) const { return rate * step(dt); }
};

// Span `index` of the step, if it is live and has at most `longest` rows. Otherwise it is one without rows.
DEVICE SpanEntry short_span(const StepView& step, int index, int longest) {
    const SpanEntry span = index < num_spans(step) ? step.spans[index] : SpanEntry{};
    return span.rows <= longest ? span : SpanEntry{};
}

// The chunks of one long span. They are placed so that one ends at the snapshot. Tokens outside the span change
// nothing.
struct Chunks {
    SpanEntry span;
    int number;  // of the span, among the long ones
    int lead;    // tokens of the first chunk that come before the span
    int count;
    int first;  // the first chunk's place among all of the step's

    DEVICE Chunks(const SpanEntry& span, int number) : span(span), number(number) {
        lead = -span.snapshot_rows & (CHUNK - 1);
        count = (lead + span.rows + CHUNK - 1) / CHUNK;
        first = span.first_row / CHUNK + 2 * number;
    }

    // Those of the first long span for which wanted(chunks) holds, or none. A whole warp searches together.
    template <class Wanted>
    static DEVICE Chunks find(const StepView& step, Wanted wanted) {
        int passed = 0;
        for (int start = 0; start < num_spans(step); start += 32) {
            const SpanEntry span = start + lane() < num_spans(step) ? step.spans[start + lane()] : SpanEntry{};
            const u32 longs = __ballot_sync(FULL_MASK, span.rows > SHORT_SPAN);
            const int number = passed + __popc(longs & ((1u << lane()) - 1));
            if (const u32 found = __ballot_sync(FULL_MASK, span.rows > SHORT_SPAN && wanted(Chunks(span, number)))) {
                const int finder = __ffs(found) - 1;
                return Chunks(step.spans[start + finder], __shfl_sync(FULL_MASK, number, finder));
            }
            passed += __popc(longs);
        }
        return Chunks(SpanEntry{}, 0);
    }
    static DEVICE Chunks of_long_span(const StepView& step, int number) {
        return find(step, [&](const Chunks& chunks) { return chunks.number == number; });
    }
    static DEVICE Chunks around(const StepView& step, int place) {
        return find(step,
                    [&](const Chunks& chunks) { return chunks.first <= place && place < chunks.first + chunks.count; });
    }

    // The row of the step, or -1.
    DEVICE int row(int chunk, int token) const {
        int within = CHUNK * chunk + token - lead;
        return within >= 0 && within < span.rows ? span.first_row + within : -1;
    }
    DEVICE bool ends_at_snapshot(int chunk) const { return CHUNK * (chunk + 1) - lead == span.snapshot_rows; }
};

// Lanes i and 16 + i have token i of a chunk. Each gets the sum of the values up to its own.
DEVICE float running_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < CHUNK; distance *= 2) {
        const float earlier = __shfl_up_sync(FULL_MASK, value, distance, CHUNK);
        if (lane() % CHUNK >= distance) value += earlier;
    }
    return value;
}

DEVICE float of_token(float value, int token) { return __shfl_sync(FULL_MASK, value, token); }

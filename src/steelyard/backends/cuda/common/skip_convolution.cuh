// The convolution with a skip connection, for kernels that have a block for each row.
#pragma once
#include "common/runs.cuh"
#include "common/snapshots.cuh"

// The rows of a span that a block takes. The block of a span's first row takes all those that reach into the history,
// and then writes the history anew, so that no block reads what another writes.
template <int TAPS>
struct BlockRows {
    const StepView step;
    SpanEntry span;
    int first;  // among the span's
    int end;

    DEVICE explicit BlockRows(const StepView& step) : step(step), span{}, first(0), end(0) {
        if (blockIdx.x >= num_rows(step)) return;
        span = step.spans[step.rows[blockIdx.x].span];
        first = blockIdx.x - span.first_row;
        end = first == 0 ? min(span.rows, TAPS - 1) : first + (first >= TAPS - 1);
    }
    DEVICE bool leads() const { return first == 0 && end > 0; }
};

// One thread's N neighbouring channels. It may be constructed before `pdl_wait`.
template <int TAPS, int N>
struct ChannelConvolution {
    static constexpr int EARLIER = TAPS - 1;
    const Convolved& of;
    const BlockRows<TAPS>& rows;
    const int channel;
    Run<N> taps[TAPS];  // by lag
    Run<N> history[EARLIER];

    DEVICE ChannelConvolution(const Convolved& of, const BlockRows<TAPS>& rows, int channel)
        : of(of), rows(rows), channel(channel) {
        Run<N> stored[TAPS];  // a run for each lag, or all the channels' taps in order
#pragma unroll
        for (int i = 0; i < TAPS; i++)
            stored[i] = load_taps(of.by_lag ? i * of.channels + channel : channel * TAPS + N * i);
#pragma unroll
        for (int lag = 0; lag < TAPS; lag++) {
            taps[lag] = Run<N>::of([&](int i) {
                const int place = i * TAPS + EARLIER - lag;
                return of.by_lag ? stored[lag].at[i] : stored[place / N].at[place % N];
            });
        }
        const bool remembers = rows.leads() && rows.span.source_slot >= 0;
#pragma unroll
        for (int i = 0; i < EARLIER; i++)
            history[i] = remembers ? Run<N>::load(of.history, kept_at(rows.span.source_slot, i)) : Run<N>{};
    }

    DEVICE Run<N> load_taps(int first) const {
        if constexpr (N == 8) {
            const Vec8 values = load_vec8(of.taps, first);
            return Run<N>::of([&](int i) { return values.at[i]; });
        } else {
            return Run<N>::of([&](int i) { return load_value(of.taps, first + i, 0); });
        }
    }

    DEVICE u64 kept_at(int slot, int token) const { return ((u64)slot * EARLIER + token) * of.channels + channel; }

    // The input at the span's row of that number, which is negative for one in the history.
    DEVICE Run<N> input(int number) const {
        Run<N> run = {};
        if (number >= 0) run = Run<N>::load(of.x, (u64)(rows.span.first_row + number) * of.channels + channel);
#pragma unroll
        for (int i = 0; i < EARLIER; i++) run = number == i - EARLIER ? history[i] : run;
        return run;
    }

    // The result at the span's row of that number. `token_taps` are those of the row and the channels' head, or null.
    DEVICE Run<N> result(int number, const float* token_taps = nullptr) const {
        Run<N> sum = {};
#pragma unroll
        for (int lag = 0; lag < TAPS; lag++) {
            const float shared = (lag == 0) + (token_taps ? token_taps[lag] : 0);
            const Run<N> x = input(number - lag);
#pragma unroll
            for (int i = 0; i < N; i++) sum.at[i] += (taps[lag].at[i] + shared) * x.at[i];
        }
        return Run<N>::of([&](int i) { return of.scale * sum.at[i]; });
    }

    DEVICE void keep_history() const {
        if (!rows.leads()) return;
        each_kept_state(rows.step, rows.span, [&](int slot, int done) {
#pragma unroll
            for (int i = 0; i < EARLIER; i++) input(done - EARLIER + i).store(of.history, kept_at(slot, i));
        });
    }
};

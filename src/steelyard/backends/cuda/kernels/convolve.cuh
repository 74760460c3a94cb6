// The causal convolution.
#pragma once
#include "step.cuh"

// The grid is (run of rows, channels, span), and a slot of the history is [earlier token][channel]. Only a span's
// first run reaches into the history, and the same thread writes it anew.
template <int TAPS, int ACTIVATION>
__global__ void convolve(Step step, Pieces inputs, Vector all_taps, int channels, float* history, Pieces outs) {
    constexpr int EARLIER = TAPS - 1, RUN = CONVOLVED_ROWS;
    static_assert(RUN >= EARLIER);
    let_next_start();
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    const Span span = blockIdx.z < step.span_count() && channel < channels ? step.spans[blockIdx.z] : Span{};
    auto kept = [&](int slot, int i) -> float& { return history[((u64)slot * EARLIER + i) * channels + channel]; };
    float taps[TAPS], earlier[EARLIER];
    UNROLL for (int i = 0; i < TAPS; i++) {
        taps[i] = span.rows ? all_taps.at(channel * TAPS + i, 0) : 0;
        if (i < EARLIER) earlier[i] = span.rows && blockIdx.x == 0 && span.source >= 0 ? kept(span.source, i) : 0;
    }
    await_previous();

    const Pieces::Column x = inputs.column(channel), y = outs.column(channel);
    auto input = [&](int row) {
        float value = row >= 0 && row < span.rows ? x[span.first_row + row] : 0;
        UNROLL for (int i = 0; i < EARLIER; i++)
            value = row == i - EARLIER ? earlier[i] : value;
        return value;
    };
    for (int first = RUN * blockIdx.x; first < span.rows; first += RUN * gridDim.x) {
        float recent[EARLIER + RUN];
        UNROLL for (int i = 0; i < EARLIER + RUN; i++)
            recent[i] = input(first - EARLIER + i);
        UNROLL for (int row = 0; row < RUN; row++) {
            float sum = 0;
            UNROLL for (int i = 0; i < TAPS; i++)
                sum += taps[i] * recent[row + i];
            if (first + row < span.rows) y[span.first_row + first + row] = activated<ACTIVATION>(sum);
        }
    }
    if (blockIdx.x || !span.rows) return;
    UNROLL for (int i = 0; i < EARLIER; i++) {
        kept(span.own, i) = input(span.rows - EARLIER + i);
        if (span.snapshot_rows) kept(span.snapshot, i) = input(span.snapshot_rows - EARLIER + i);
    }
}

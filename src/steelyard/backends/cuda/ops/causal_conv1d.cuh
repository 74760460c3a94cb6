// The causal convolution before a recurrence.
#pragma once
#include "common/snapshots.cuh"

// The grid is (channels, task), and a thread has one channel. A slot of the history is [earlier token][channel].
//
// The first tasks are the spans. Only a span's first EARLIER rows reach into the history, and the thread that
// convolves them writes it anew. Each later task is a run of CONV_ROWS rows of the step, and convolves all the others.
template <int TAPS, int DILATION, Activation ACTIVATION>
__global__ void causal_conv1d(StepView step, Pieces inputs, Vector all_taps, Vector biases, int channels,
                              float* history, Pieces outs) {
    constexpr int EARLIER = (TAPS - 1) * DILATION;
    pdl_launch_dependents();
    const int channel = min(blockIdx.x * blockDim.x + threadIdx.x, channels - 1);
    const bool real = blockIdx.x * blockDim.x + threadIdx.x < channels;
    const int run = (int)blockIdx.y - num_spans(step);
    const Column x = column_of(inputs, channel);
    const Column y = column_of(outs, channel);
    const float bias = load_value(biases, channel, 0);
    float taps[TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++) taps[i] = load_value(all_taps, channel * TAPS + i, 0);
    auto convolved = [&](const float* window) {
        float sum = bias;
#pragma unroll
        for (int i = 0; i < TAPS; i++) sum += taps[i] * window[i * DILATION];
        return apply_activation<ACTIVATION>(sum);
    };

    if (run >= 0) {
        // Bit i is set if row i of the run is live, and clear of the history.
        const int first = CONV_ROWS * run;
        const int own = first + lane();
        const bool live = lane() < CONV_ROWS && own >= EARLIER && own < num_rows(step);
        const u32 wanted = __ballot_sync(FULL_MASK, live && step.rows[own - EARLIER].span == step.rows[own].span);
        const int last = first + 31 - __clz(wanted);
        pdl_wait();
        if (!wanted || !real) return;
        float recent[EARLIER + CONV_ROWS];
#pragma unroll
        for (int i = 0; i < EARLIER + CONV_ROWS; i++) recent[i] = x[max(0, min(first - EARLIER + i, last))];
#pragma unroll
        for (int row = 0; row < CONV_ROWS; row++) {
            if (wanted >> row & 1) y[first + row] = convolved(recent + row);
        }
        return;
    }

    const SpanEntry span = step.spans[blockIdx.y];
    auto kept = [&](int slot, int i) -> float& { return history[((u64)slot * EARLIER + i) * channels + channel]; };
    float recent[2 * EARLIER];
#pragma unroll
    for (int i = 0; i < EARLIER; i++) recent[i] = span.source_slot >= 0 ? kept(span.source_slot, i) : 0;
    pdl_wait();
    if (!real) return;
    auto input = [&](int row) {
        float value = row >= 0 && row < span.rows ? x[span.first_row + row] : 0;
#pragma unroll
        for (int i = 0; i < EARLIER; i++) value = row == i - EARLIER ? recent[i] : value;
        return value;
    };
#pragma unroll
    for (int i = 0; i < EARLIER; i++) recent[EARLIER + i] = input(i);
    each_kept_state(step, span, [&](int slot, int rows) {
        float latest[EARLIER];
#pragma unroll
        for (int i = 0; i < EARLIER; i++) latest[i] = input(rows - EARLIER + i);
#pragma unroll
        for (int i = 0; i < EARLIER; i++) kept(slot, i) = latest[i];
    });
#pragma unroll
    for (int i = 0; i < EARLIER; i++) {
        if (i < span.rows) y[span.first_row + i] = convolved(recent + i);
    }
}

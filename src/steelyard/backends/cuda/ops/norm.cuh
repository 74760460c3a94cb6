// RMS norms and layer norms. Block (x, y) has group y of row x, and reads it once, into registers.
#pragma once
#include "common/hadamard.cuh"
#include "common/row_share.cuh"
#include "common/staged_operand.cuh"

// The first element of the block's group.
DEVICE u64 group_start(int width) { return ((u64)blockIdx.x * gridDim.y + blockIdx.y) * width; }

// The row of x that a block reads, or -1 if it has none. When it gathers, block i takes the i-th output's row.
template <int ROWS>
DEVICE int source_row(const StepView& step) {
    if (blockIdx.x >= (ROWS == STEP_ROWS ? num_rows(step) : num_outputs(step))) return -1;
    return ROWS == GATHERED_ROWS ? step.outputs[blockIdx.x].row : blockIdx.x;
}

template <class T, int EACH, int ROWS, int HADAMARD, OperandForm FORM>
__global__ __launch_bounds__(NORM_THREADS) void rms_norm(StepView step, const float* x, Norm norm, int width,
                                                         StagedOperand out) {
    pdl_launch_dependents();
    const int row = source_row<ROWS>(step);
    const auto scale = Share<EACH>::load(norm.scale, 0, norm.offset, width);
    pdl_wait();
    if (row < 0) return;
    auto values = Share<EACH>::load(x + (u64)row * width, width);
    values.normalize(scale, norm.eps);
#pragma unroll
    for (int run = 0; run < EACH; run++) {
        const int column = 8 * (run * blockDim.x + threadIdx.x);
        const uint4 pairs = hadamard<HADAMARD>(values.runs[run]).template pack<T>();
        write_staged<T, FORM>(out, true, blockIdx.x, column, width, pairs);
    }
}

// `out` may be x.
template <class T, int EACH, int ROWS, bool CENTERED>
__global__ __launch_bounds__(NORM_THREADS) void layer_norm(StepView step, const float* x, Norm norm, Vector bias,
                                                           int width, void* out) {
    pdl_launch_dependents();
    const int row = source_row<ROWS>(step);
    const auto scale = Share<EACH>::load(norm.scale, 0, norm.offset, width);
    pdl_wait();
    if (row < 0) return;
    auto values = Share<EACH>::load(x + (u64)row * width, width);
    const float mean = CENTERED ? values.sum([](float value) { return value; }) / width : 0;
    values.update([&](float value, int, int) { return value - mean; });
    values.normalize(scale, norm.eps);
    values.add(Share<EACH>::load(bias, 0, 0, width));
    values.template store<T>(out, group_start(width));
}

// residual += norm(x), where every group has the same scale.
template <int EACH>
__global__ __launch_bounds__(NORM_THREADS) void rms_norm_add(StepView step, const float* x, Norm norm, int width,
                                                             float* residual) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    const auto scale = Share<EACH>::load(norm.scale, 0, norm.offset, width);
    pdl_wait();
    if (!live) return;
    auto values = Share<EACH>::load(x + group_start(width), width);
    const auto before = Share<EACH>::load(residual + group_start(width), width);
    values.normalize(scale, norm.eps);
    values.add(before);
    values.template store<Fp32>(residual, group_start(width));
}

// For one token: residual = factor * (residual + norm(x)), and out = next(residual). `out` may lie where x did.
template <class T, int EACH>
__global__ __launch_bounds__(NORM_THREADS) void rms_norm_add_norm(const float* x, Norm norm, int width, Vector factor,
                                                                  float* residual, Norm next, u16* out) {
    pdl_launch_dependents();
    const auto scale = Share<EACH>::load(norm.scale, 0, norm.offset, width);
    const auto next_scale = Share<EACH>::load(next.scale, 0, next.offset, width);
    const float times = load_value(factor, 0, 1);
    pdl_wait();
    auto values = Share<EACH>::load(x, width);
    const auto before = Share<EACH>::load(residual, width);
    values.normalize(scale, norm.eps);
    values.add(before);
    values.update([&](float value, int, int) { return value * times; });
    values.template store<Fp32>(residual, 0);
    values.normalize(next_scale, next.eps);
    values.template store<T>(out, 0);
}

// The block's group of x * silu(gate), or of x alone if there is no gate.
template <int EACH>
DEVICE Share<EACH> load_gated(const float* x, const float* gate, int width) {
    auto values = Share<EACH>::load(x + group_start(width), width);
    if (!gate) return values;
    const auto gates = Share<EACH>::load(gate + group_start(width), width);
    values.update([&](float value, int run, int i) { return value * apply_activation<SILU>(gates.runs[run].at[i]); });
    return values;
}

// out = norm(x * silu(gate)), where each group has its own part of the scale. `out` may be x.
// Where `ranks` share a group, `squares` has its sum of squares over all of them.
template <class T, int EACH>
__global__ __launch_bounds__(NORM_THREADS) void rms_norm_groups(StepView step, const float* x, const float* gate,
                                                                Norm norm, int width, const float* squares, int ranks,
                                                                void* out) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    const auto scale = Share<EACH>::load(norm.scale, blockIdx.y * width, norm.offset, width);
    pdl_wait();
    if (!live) return;
    auto values = load_gated<EACH>(x, gate, width);
    const float sum = squares ? squares[group_start(1)] : values.sum_of_squares();
    values.normalize(scale, sum / (width * ranks), norm.eps);
    values.template store<T>(out, group_start(width));
}

template <int EACH>
__global__ __launch_bounds__(NORM_THREADS) void sum_squares(StepView step, const float* x, const float* gate, int width,
                                                            float* out) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    pdl_wait();
    if (!live) return;
    const float sum = load_gated<EACH>(x, gate, width).sum_of_squares();
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

// out = norm(x) * activation(gate). The grid is (row, heads), and a warp takes one head.
template <class T, int HEAD_SIZE, Activation ACTIVATION>
__global__ void rms_norm_gated(StepView step, const float* x, const float* gate, Norm norm, int heads, u16* out) {
    constexpr int N = HEAD_SIZE % 4 ? 1 : 4;
    constexpr int EACH = (HEAD_SIZE + 32 * N - 1) / (32 * N);
    pdl_launch_dependents();
    const int head = blockIdx.y * (blockDim.x / 32) + warp();
    const u64 first = ((u64)blockIdx.x * heads + head) * HEAD_SIZE;
    const bool live = blockIdx.x < num_rows(step) && head < heads;
    auto column = [](int run) { return N * (32 * run + lane()); };
    Run<N> results[EACH];
#pragma unroll
    for (int run = 0; run < EACH; run++)
        results[run] = Run<N>::of([&](int i) { return norm_scale(norm, min(column(run) + i, HEAD_SIZE - 1)); });
    pdl_wait();
    if (!live) return;
    float squares = 0;
#pragma unroll
    for (int run = 0; run < EACH; run++) {
        if (column(run) >= HEAD_SIZE) continue;
        const Run<N> values = Run<N>::load(x, first + column(run));
        const Run<N> gates = Run<N>::load(gate, first + column(run));
#pragma unroll
        for (int i = 0; i < N; i++) {
            squares += values.at[i] * values.at[i];
            results[run].at[i] *= values.at[i] * apply_activation<ACTIVATION>(gates.at[i]);
        }
    }
    const float inverse = rsqrtf(warp_sum(squares) / HEAD_SIZE + norm.eps);
#pragma unroll
    for (int run = 0; run < EACH; run++) {
        const Run<N> normed = Run<N>::of([&](int i) { return results[run].at[i] * inverse; });
        if (column(run) < HEAD_SIZE) normed.template store<T>(out, first + column(run));
    }
}

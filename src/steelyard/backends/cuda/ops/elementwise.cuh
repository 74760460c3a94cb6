// Ops that change or move each value by itself. A thread takes a run of N neighbours in each of a few rows.
#pragma once
#include "common/runs.cuh"

// Calls write(row, column, read(row, column)) for each live run. The grid is (rows, part of a row).
// A thread reads all of its runs before it writes any, so that its loads are in flight together.
template <int N, class Read, class Write>
DEVICE void for_each_run(const Elements& all, Read read, Write write) {
    pdl_launch_dependents();
    const int rows = *all.live_rows;
    const int column = N * (blockIdx.y * blockDim.x + threadIdx.x);
    pdl_wait();
    if (column >= all.width || blockIdx.x >= rows) return;
    Run<N> results[ROWS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) results[i] = read(min(blockIdx.x + i * gridDim.x, rows - 1), column);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
        if (blockIdx.x + i * gridDim.x < rows) write(blockIdx.x + i * gridDim.x, column, results[i]);
    }
}

// The same, for results that go to their own places in a buffer of the type T.
template <class T, int N, class Read>
DEVICE void map_runs(const Elements& all, void* out, Read read) {
    for_each_run<N>(all, read,
                    [&](u64 row, int column, Run<N> run) { run.template store<T>(out, row * all.width + column); });
}

// out = scale * factor * activation(x) * other. Whichever is absent counts as 1. A row of `other` is `pitch` long.
template <class T, int N, Activation ACTIVATION>
__global__ void elementwise(Elements all, float scale, Vector factor, const float* x, const float* other, int pitch,
                            void* out) {
    scale *= load_value(factor, 0, 1);
    const Run<N> ones = Run<N>::of([](int) { return 1.0f; });
    map_runs<T, N>(all, out, [&](u64 row, int column) {
        const Run<N> values = x ? Run<N>::load(x, row * all.width + column) : ones;
        const Run<N> others = other ? Run<N>::load(other, row * pitch + column) : ones;
        return Run<N>::of([&](int i) { return scale * apply_activation<ACTIVATION>(values.at[i]) * others.at[i]; });
    });
}

// With GATED, x is the gate, and `limit` clamps both.
template <class T, Activation ACTIVATION, bool GATED>
__global__ void activate(Elements all, const float* x, const float* ups, int pitch, float limit, Operand out) {
    map_runs<T, 4>(all, out.data, [&](u64 row, int column) {
        const u64 first = row * pitch + column;
        const Run<4> gate = Run<4>::load(x, first);
        if (!GATED)
            return Run<4>::of([&](int i) { return apply_activation<ACTIVATION>(gate.at[i]) * out.inverse_scale; });
        const Run<4> up = Run<4>::load(ups, first);
        return Run<4>::of([&](int i) {
            const float capped = gate.at[i] > limit ? limit : gate.at[i];  // unlike fminf, this keeps a NaN
            const float clamped = fabsf(up.at[i]) > limit ? copysignf(limit, up.at[i]) : up.at[i];
            const float factor = ACTIVATION == OFFSET_SWIGLU ? clamped + 1 : clamped;
            return apply_activation<ACTIVATION>(capped) * factor * out.inverse_scale;
        });
    });
}

// Each gate applies to SPAN channels of x.
template <class T, Activation ACTIVATION, int SPAN>
__global__ void mul_gate(Elements all, const float* gate, u16* x) {
    map_runs<T, 4>(all, x, [&](u64 row, int column) {
        const u64 first = row * all.width + column;
        const Run<4> values = Run<4>::load<T>(x, first);
        const auto spread = [&](int i) { return gate[(first + i) / SPAN]; };
        const Run<4> gates = SPAN == 1 ? Run<4>::load(gate, first) : Run<4>::of(spread);
        return Run<4>::of([&](int i) { return values.at[i] * apply_activation<ACTIVATION>(gates.at[i]); });
    });
}

template <int N>
__global__ void soft_cap(Elements all, float cap, float* x) {
    map_runs<Fp32, N>(all, x, [&](u64 row, int column) {
        const Run<N> values = Run<N>::load(x, row * all.width + column);
        return Run<N>::of([&](int i) { return cap * tanhf(values.at[i] / cap); });
    });
}

// A row of `out` is `pitch` long.
template <class T>
__global__ void capture(Elements all, const float* x, int first, int pitch, void* out) {
    for_each_run<4>(
        all, [&](u64 row, int column) { return Run<4>::load(x, row * all.width + column); },
        [&](u64 row, int column, Run<4> run) { run.store<T>(out, row * pitch + first + column); });
}

// A row of x is `turns` rounds of the pieces, whose widths are those of one round.
template <int N>
__global__ void split(Elements all, const float* x, int turns, Pieces outs) {
    const int round = all.width / turns;
    for_each_run<N>(
        all, [&](u64 row, int column) { return Run<N>::load(x, row * all.width + column); },
        [&](u64 row, int column, Run<N> run) {
            run.store(&column_of(outs, column % round)[row * turns + column / round], 0);
        });
}

// q *= 1 + beta * ln(1 + (position + offset) / period)
__global__ void scale_queries(Elements all, StepView step, float beta, int period, int offset, float* q) {
    map_runs<Fp32, 4>(all, q, [&](u64 row, int column) {
        const float factor = 1 + beta * log1pf((step.rows[row].position + offset) / period);
        const Run<4> values = Run<4>::load(q, row * all.width + column);
        return Run<4>::of([&](int i) { return values.at[i] * factor; });
    });
}

template <class T>
__global__ void take_output_rows(Elements all, StepView step, const float* x, u16* out) {
    map_runs<T, 4>(all, out, [&](u64 output, int column) {
        return Run<4>::load(x, (u64)step.outputs[output].row * all.width + column);
    });
}

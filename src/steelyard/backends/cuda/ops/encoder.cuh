// Learnt positions, and pooling.
#pragma once
#include "common/runs.cuh"

// Block x handles row x. With a `padding` token, which is otherwise -1, positions count the other tokens from there on.
__global__ void add_positions(StepView step, Vector positions, Vector token_types, int padding, int width, float* x) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const RowEntry row = step.rows[blockIdx.x];
    const SpanEntry span = step.spans[row.span];
    int place = row.position;
    if (padding >= 0) {
        float counted = 0;
        for (int i = span.first_row + threadIdx.x; i <= blockIdx.x; i += blockDim.x)
            counted += step.rows[i].token != padding;
        place = padding + (row.token == padding ? 0 : (int)block_sum(counted));
    }
    const int type = span.second_type_from && row.position >= span.second_type_from;
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        const Vec8 of_place = load_vec8(positions, place * width + column);
        const Vec8 of_type = load_vec8(token_types, type * width + column);
        Vec8 sums = load_as<Fp32>(x, (u64)blockIdx.x * width + column);
#pragma unroll
        for (int i = 0; i < 8; i++) sums.at[i] += of_place.at[i] + of_type.at[i];
        store_as<Fp32>(x, (u64)blockIdx.x * width + column, sums);
    }
}

// The grid is (output, part of a row). A warp takes eight columns, and its lanes share out the span's rows.
template <class T, int POOLING>
__global__ void pool_rows(StepView step, const void* x, int width, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    const int column = 8 * (blockIdx.y * (blockDim.x / 32) + warp());
    if (blockIdx.x >= num_outputs(step) || column >= width) return;
    const SpanEntry span = step.spans[step.rows[step.outputs[blockIdx.x].row].span];
    const int first = POOLING == POOL_LASTTOKEN ? span.rows - 1 : 0;
    const int end = POOLING == POOL_CLS ? 1 : span.rows;
    const float divisor = POOLING == POOL_MEAN                   ? span.rows
                          : POOLING == POOL_MEAN_SQRT_LEN_TOKENS ? sqrtf(span.rows)
                                                                 : 1;
    auto combined = [](float a, float b) { return POOLING != POOL_MAX ? a + b : a > b || a != a ? a : b; };

    Vec8 pooled;
#pragma unroll
    for (int i = 0; i < 8; i++) pooled.at[i] = POOLING == POOL_MAX ? NEGATIVE_INFINITY : 0;
    for (int row = first + lane(); row < end; row += 32) {
        const Vec8 values = load_as<T>(x, (u64)(span.first_row + row) * width + column);
#pragma unroll
        for (int i = 0; i < 8; i++) pooled.at[i] = combined(pooled.at[i], values.at[i]);
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            pooled.at[i] = combined(pooled.at[i], __shfl_xor_sync(FULL_MASK, pooled.at[i], distance));
    }
    if (lane() == 0) pooled.times(1 / divisor).store(out + (u64)blockIdx.x * width + column);
}

// Projections that each have their own input, for a step of one token.
#pragma once
#include "common/small_m.cuh"

template <class T, int TILES, int WARPS, class F0, class F1 = F0, class F2 = F1>
SMALL_M_KERNEL project_several(const int* live_rows, const __grid_constant__ OwnProjections projections) {
    int which = 0;
#pragma unroll
    for (int i = 1; i < MOST_PROJECTIONS; i++) which += blockIdx.x >= projections.each[i].first_block;
    const OwnProjection p = projections.each[which];
    auto matmul = SmallMatmul<T, TILES, WARPS>::of_step(p.x, live_rows, 1, p.linear.w.width);
    const int first_row = 32 * (blockIdx.x - p.first_block);
    const int row = first_row + lane();
    const float bias = load_value(p.linear.bias, min(row, p.linear.w.rows - 1), 0);
    if (!SAME<F2, F1> && p.decoder == 2)
        matmul.template multiply_32_rows<F2>(p.linear.w, first_row);
    else if (!SAME<F1, F0> && p.decoder == 1)
        matmul.template multiply_32_rows<F1>(p.linear.w, first_row);
    else
        matmul.template multiply_32_rows<F0>(p.linear.w, first_row);
    matmul.finish([&](u64, float sum) {
        if (row < p.linear.w.rows) p.out[row] = sum + bias;
    });
}

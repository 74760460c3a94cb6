// The embedding lookup.
#pragma once
#include "common/tokens.cuh"
#include "formats/all.cuh"

// One thread block for each row of the step. A carried token that lacks its stamps makes the row NaN, so that
// the sampler gives no token for it. A token that another rank holds makes it zero.
template <class F>
__global__ void embed(StepView step, const ResultEntry* last, Matrix table, int first_token, float scale, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const int token = token_of_row(step, last, blockIdx.x);
    if (token < first_token || token >= first_token + table.rows) {
        for (int column = threadIdx.x; column < table.width; column += blockDim.x)
            out[(u64)blockIdx.x * table.width + column] = token < 0 ? NOT_A_NUMBER : 0;
        return;
    }
    for (int column = threadIdx.x / 4 * F::BLOCK; column + 8 * quad_lane() < table.width;
         column += blockDim.x / 4 * F::BLOCK) {
        typename F::Raw raw;
        F::template visit<Load>(raw, table, token - first_token, column);
#pragma unroll
        for (int chunk = 0; chunk < F::BLOCK / 32; chunk++) {
            const Vec8 values = F::values(raw, chunk).times(scale);
            values.store(out + (u64)blockIdx.x * table.width + column + 32 * chunk + 8 * quad_lane());
        }
    }
}

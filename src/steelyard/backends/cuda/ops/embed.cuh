// The embedding lookup.
#pragma once
#include "common/tokens.cuh"
#include "formats/all.cuh"

// The block writes a row of a table, times `scale`.
template <class F>
DEVICE void decode_row(const Matrix& table, int row, float scale, float* out) {
    for (int column = threadIdx.x / 4 * F::BLOCK; column + 8 * quad_lane() < table.width;
         column += blockDim.x / 4 * F::BLOCK) {
        typename F::Raw raw;
        F::template visit<Load>(raw, table, row, column);
#pragma unroll
        for (int chunk = 0; chunk < F::BLOCK / 32; chunk++) {
            const Vec8 values = F::values(raw, chunk).times(scale);
            values.store(out + column + 32 * chunk + 8 * quad_lane());
        }
    }
}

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
    decode_row<F>(table, token - first_token, scale, out + (u64)blockIdx.x * table.width);
}

// The grid is (row, id). `table` is the first shard.
template <class F>
__global__ void look_up_rows(StepView step, const int* ids, Matrix table, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    const u64 index = (u64)blockIdx.x * gridDim.y + blockIdx.y;
    const int id = max(ids[index], 0);
    const Matrix shard = of_expert(table, id / table.rows);
    decode_row<F>(shard, id % table.rows, ids[index] < 0 ? NOT_A_NUMBER : 1, out + index * table.width);
}

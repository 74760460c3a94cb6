// LoRA adapters after the base's matmul, in a kernel that shrinks and one that expands.
#pragma once
#include "common/adapters.cuh"

template <class T, class S, int ROTATION, int ROWS, int RANKS>
__global__ __launch_bounds__(ADAPTER_THREADS) void shrink_rows(StepView step, const __grid_constant__ Updates updates,
                                                               Operand x, int width) {
    pdl_launch_dependents();
    Shrink<T, S, ROTATION, ROWS, RANKS, ADAPTER_THREADS>(step, updates).run(updates, x, width);
}

// out += shrunk @ b.T, where a thread has one output. The grid is (outputs, out, tile of rows).
template <class S, int ROWS>
__global__ __launch_bounds__(ADAPTER_THREADS) void expand_rows(StepView step, const __grid_constant__ Updates updates,
                                                               const __grid_constant__ Pieces outs) {
    pdl_launch_dependents();
    const AdaptedRows<ROWS> rows(step, blockIdx.z);
    const int out = blockIdx.y;
    const int width = outs.widths[out];
    const int output = blockIdx.x * ADAPTER_THREADS + threadIdx.x;
    if (const Update& update = update_of(updates, out, rows.adapters[0]); ROWS == 1 && output < width)
        prefetch_values({update.b, update.b_type}, (u64)output * update.rank, update.rank, 0, 1);
    pdl_wait();
    if (output >= width) return;

    rows.each_adapter(updates, out, [&](int adapter, const Update& update) {
        float sums[ROWS] = {};
#pragma unroll 2
        for (int first = 0; first < update.rank; first += 8) {
            const Vec8 weights = load_ranks<S>(update, output, first);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                const Vec8 shrunk = Vec8::load(shrunk_of(updates, out, rows.row(i)) + first);
#pragma unroll
                for (int j = 0; j < 8; j++) sums[i] += weights.at[j] * shrunk.at[j];
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            // Each element has one writer; the atomic only spares it waiting for a load.
            if (rows.adapters[i] == adapter) atomicAdd(outs.data[out] + (u64)rows.row(i) * width + output, sums[i]);
        }
    });
}

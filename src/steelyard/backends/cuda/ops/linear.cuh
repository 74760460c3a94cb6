// Matmuls: whole kernels for small M, and for large M what comes before and after cuBLAS.
#pragma once
#include "common/l2_prefetch.cuh"
#include "common/small_m.cuh"

// Up to three projections of one input. An absent one has no rows.
template <class T, int TILES, int WARPS, class F0, class F1 = F0, class F2 = F1>
SMALL_M_KERNEL project_small_m(Operand x, const int* live_rows, int token_blocks, Projection p0, Projection p1,
                               Projection p2) {
    auto matmul = SmallMatmul<T, TILES, WARPS>::of_step(x, live_rows, token_blocks, p0.linear.w.width);
    int end0 = (p0.linear.w.rows + 31) / 32;
    int end1 = end0 + (p1.linear.w.rows + 31) / 32;
    int which = (matmul.index >= end0) + (matmul.index >= end1);
    Projection p = which == 0 ? p0 : which == 1 ? p1 : p2;
    int first_row = 32 * (matmul.index - (which == 0 ? 0 : which == 1 ? end0 : end1));
    int row = first_row + lane();
    float bias = load_value(p.linear.bias, min(row, p.linear.w.rows - 1), 0);
    if (!SAME<F2, F0> && which == 2)
        matmul.template multiply_32_rows<F2>(p.linear.w, first_row);
    else if (!SAME<F1, F0> && which == 1)
        matmul.template multiply_32_rows<F1>(p.linear.w, first_row);
    else
        matmul.template multiply_32_rows<F0>(p.linear.w, first_row);
    matmul.finish([&](u64 token, float sum) {
        if (row < p.linear.w.rows) p.out[token * p.linear.w.rows + row] = sum + bias;
    });
}

template <class T, int TILES, int WARPS, class F>
SMALL_M_KERNEL linear_add_small_m(Operand x, const int* live_rows, int token_blocks, Linear linear, float* residual) {
    auto matmul = SmallMatmul<T, TILES, WARPS>::of_step(x, live_rows, token_blocks, linear.w.width);
    int row = 32 * matmul.index + lane();
    float bias = load_value(linear.bias, min(row, linear.w.rows - 1), 0);
    matmul.template multiply_32_rows<F>(linear.w, 32 * matmul.index);
    matmul.finish([&](u64 token, float sum) {
        // Each element has one writer; the atomic only spares it waiting for a load.
        if (row < linear.w.rows) atomicAdd(residual + token * linear.w.rows + row, sum + bias);
    });
}

// The last blocks do not keep memory busy as they end, so `prefetchers` of them prefetch the next matmul's weights.
template <class T, int TILES, int WARPS, class Out, Activation ACTIVATION, class Gate, class Up, class Next>
SMALL_M_KERNEL gated_linear_small_m(Operand x, const int* live_rows, int token_blocks, Linear gate, Linear up,
                                    Operand out, float limit, const u32* order, L2Prefetch next, int prefetchers) {
    auto matmul = SmallMatmul<T, TILES, WARPS>::of_step(x, live_rows, token_blocks, gate.w.width);
    int row = min(16 * matmul.index + lane() % 16, gate.w.rows - 1);
    float bias = lane() < 16 ? load_value(gate.bias, row, 0) : load_value(up.bias, row, 0);
    const int column = order ? order[row] >> 16 : row;  // see act_order.cuh
    matmul.template multiply_gate_up<Gate, Up>(gate.w, up.w, 0);
    const int from_last = gridDim.x - 1 - blockIdx.x;
    if (from_last < prefetchers) prefetch_weights<Next>(next, from_last, prefetchers);
    matmul.template finish_gated<Out, ACTIVATION>(bias, gate.w.rows, column, out, limit);
}

// For cuBLAS: rows `first` onward, row-major in the operand type.
template <class F, class T>
__global__ void dequantize(Matrix w, int first, int rows, u16* out) {
    auto [row, column] = place_of_quad<F>(w.width);
    int lane_column = column + 8 * quad_lane();
    if (row >= rows || lane_column >= w.width) return;
    typename F::Raw raw;
    F::template visit<Load>(raw, w, first + row, column);
#pragma unroll
    for (int chunk = 0; chunk < F::BLOCK / 32; chunk++) {
        *(uint4*)(out + (u64)row * w.width + lane_column + 32 * chunk) = F::template decode<T>(raw, chunk);
    }
}

// The grid is (row).
__global__ void add_bias(float* out, Vector bias, int width) {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        out[(u64)blockIdx.x * width + column] += load_value(bias, column, 0);
    }
}

// gate = activation(gate + gate_bias) * (up + up_bias). The factors come as unscaled T, and the result leaves as Out.
template <class T, class Out, Activation ACTIVATION, int HADAMARD>
__global__ void activate_and_mul(Operand gate, const u16* up, Vector gate_bias, Vector up_bias, float limit,
                                 int width) {
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        u64 offset = (u64)blockIdx.x * width + column;
        Vec8 g = Vec8::unpack<T>(*(uint4*)(gate.data + offset));
        Vec8 u = Vec8::unpack<T>(*(const uint4*)(up + offset));
        Vec8 g_bias = load_vec8(gate_bias, column);
        Vec8 u_bias = load_vec8(up_bias, column);
#pragma unroll
        for (int i = 0; i < 8; i++)
            g.at[i] = gated_product<ACTIVATION>(g.at[i] + g_bias.at[i], u.at[i] + u_bias.at[i], limit);
        *(uint4*)(gate.data + offset) = hadamard<HADAMARD>(g.times(gate.inverse_scale)).template pack<Out>();
    }
}

// The kernels that pass over weights once, at load. In each, a quad handles one block of one row.
#pragma once
#include "formats/all.cuh"

// `lines` stored rows become rows `first` onward of the device's layout, in gridDim.y matrices.
template <class F>
__global__ void repack(const u8* stored, Matrix w, int matrix, int first, int lines) {
    auto [row, column] = place_of_quad<F>(w.width);
    if (row >= lines) return;
    stored += (((u64)blockIdx.y * lines + row) * w.width + column) / F::BLOCK * F::STORED_BYTES;
    auto raw = F::from_stored(stored);
    F::template visit<Store>(raw, of_expert(w, matrix + blockIdx.y), first + row, column);
}

// The same for stored bands of 32 columns.
template <class F>
__global__ void repack_bands(const u8* stored, Matrix w, int matrix, int first, int lines) {
    using Chunk = typename F::Codes::Chunk;
    auto [row, column] = place_of_quad<Chunk>(32 * lines);
    if (row >= w.rows) return;
    const u8* band = stored + ((u64)blockIdx.y * lines + column / 32) * 4 * Chunk::BITS * w.rows;
    Chunk codes = {};
    codes.put(
        [&, row = row](int i) { return stored_field<Chunk::BITS>(band, F::Tables::Fields::of_code(w.rows, row, i)); });
    F::Codes::template visit_chunk<Store>(codes, of_expert(w, matrix + blockIdx.y), row, 32 * first + column);
}

// Raises result[0] to the largest length of a row, with its columns weighted by a norm's scale, and
// result[1] to the largest absolute value. The grid is (group of rows, matrix). A rotation mixes the columns of a
// block, so each of them then takes the block's largest scale.
template <class F, bool ROTATED, int WARPS>
__global__ void measure_magnitude(Matrix all, Norm norm, u32* result) {
    const Matrix w = of_expert(all, blockIdx.y);
    const int row = min(blockIdx.x * ROW_GROUP + quad(), w.rows - 1);
    float squares = 0;
    float peak = 0;
    for (int column = warp() * F::BLOCK; column < w.width; column += WARPS * F::BLOCK) {
        typename F::Raw raw;
        F::template visit<Load>(raw, w, row, column);
        float block_squares = 0;
        float largest_scale = 0;
#pragma unroll
        for (int chunk = 0; chunk < F::BLOCK / 32; chunk++) {
            const int first = column + 32 * chunk + 8 * quad_lane();
            if (first >= w.width) continue;
            const Vec8 values = F::values(raw, chunk);
            const Vec8 scales = load_vec8(norm.scale, first);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float scale = norm.scale.data ? fabsf(scales.at[i] + norm.offset) : 1;
                const float weighted = values.at[i] * (ROTATED ? 1 : scale);
                block_squares += weighted * weighted;
                largest_scale = fmaxf(largest_scale, scale);
                peak = fmaxf(peak, fabsf(values.at[i]));
            }
        }
        largest_scale = ROTATED ? warp_max<4>(largest_scale) : 1;
        squares += block_squares * largest_scale * largest_scale;
    }
    __shared__ float partial[WARPS][ROW_GROUP];
    partial[warp()][quad()] = warp_sum<4>(squares);
    __syncthreads();
    squares = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) squares += partial[from][quad()];
    // Floats that are not negative sort as their bits do, and a NaN comes last.
    const u32 length_bits = __reduce_max_sync(FULL_MASK, __float_as_uint(sqrtf(squares)));
    const u32 peak_bits = __reduce_max_sync(FULL_MASK, __float_as_uint(peak));
    if (lane() == 0 && length_bits > __ldcg(result)) atomicMax(result, length_bits);
    if (lane() == 0 && peak_bits > __ldcg(result + 1)) atomicMax(result + 1, peak_bits);
}

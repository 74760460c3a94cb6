// Loading a matrix that is stored by columns.
#pragma once
#include "common/primitives.cuh"

// `stored` has `lines` columns of `rows` elements for each of gridDim.z matrices, and `out` is where the first of those
// columns starts. A block turns a square of 32, so that both its loads and its stores are contiguous.
template <class Element>
__global__ void transpose(const u8* stored, int rows, int width, int lines, u8* out) {
    __shared__ Element square[32][33];
    const Element* from = (const Element*)stored + (u64)blockIdx.z * lines * rows;
    Element* to = (Element*)out + (u64)blockIdx.z * rows * width;
    for (int i = warp(); i < 32; i += blockDim.x / 32) {
        const int row = 32 * blockIdx.x + lane();
        const int line = 32 * blockIdx.y + i;
        if (row < rows && line < lines) square[i][lane()] = from[(u64)line * rows + row];
    }
    __syncthreads();
    for (int i = warp(); i < 32; i += blockDim.x / 32) {
        const int row = 32 * blockIdx.x + i;
        const int line = 32 * blockIdx.y + lane();
        if (row < rows && line < lines) to[(u64)row * width + line] = square[lane()][i];
    }
}

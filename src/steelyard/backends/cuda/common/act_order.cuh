// GPTQ in activation order. Entry i of an order has the stored column that comes i-th in its low half, and the place of
// stored column i in its high half.
#pragma once
#include "formats/packed.cuh"

// Sorts a matrix's columns in place. The grid is (row).
template <class F>
__global__ void sort_columns(Matrix w) {
    using Codes = typename F::Codes;
    extern __shared__ u8 stored_codes[];
    const int first = threadIdx.x / 4 * 32;
    const int step = blockDim.x / 4 * 32;
    for (int column = first; column < w.width; column += step) {
        typename Codes::Chunk chunk;
        Codes::template visit_chunk<Load>(chunk, w, blockIdx.x, column);
        const Vec8 codes = Vec8::unpack<Fp16>(make_words([&](int p) { return chunk.pair(0, p, 0); }));
#pragma unroll
        for (int i = 0; i < 8; i++) stored_codes[column + 8 * quad_lane() + i] = codes.at[i];
    }
    __syncthreads();
    for (int column = first; column < w.width; column += step) {
        typename Codes::Chunk chunk = {};
        chunk.put([&](int i) -> u32 { return stored_codes[((const u32*)w.groups.data)[column + i] & 0xffff]; });
        Codes::template visit_chunk<Store>(chunk, w, blockIdx.x, column);
    }
}

// Puts an operand's columns in a sorted matrix's order, or back. The grid is (row), and a thread has 8 columns a turn.
template <int TURNS, bool RESTORES>
__global__ __launch_bounds__(512) void permute_columns(const int* live_rows, int width, const u32* order, u16* x) {
    extern __shared__ uint4 row_before[];
    pdl_launch_dependents();
    const bool live = blockIdx.x < *live_rows;
    const auto place = [](int turn, int count) { return min(turn * (int)blockDim.x + (int)threadIdx.x, count - 1); };
    u32 entries[8 * TURNS];  // one by one, since the order is aligned to no more
#pragma unroll
    for (int i = 0; i < 8 * TURNS; i++) Load()(entries[i], (const u8*)(order + place(i, width)));
    pdl_wait();
    if (!live) return;

    u16* row = x + (u64)blockIdx.x * width;
    uint4 runs[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) runs[turn] = ((const uint4*)row)[place(turn, width / 8)];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) row_before[place(turn, width / 8)] = runs[turn];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8 * TURNS; i++)
        row[place(i, width)] = ((const u16*)row_before)[(u16)(entries[i] >> 16 * RESTORES)];
}

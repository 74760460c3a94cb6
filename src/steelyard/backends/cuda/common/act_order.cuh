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
    const auto run_of = [&](int turn) { return min(turn * (int)blockDim.x + (int)threadIdx.x, width / 8 - 1); };
    uint4 entries[TURNS][2];
#pragma unroll
    for (int i = 0; i < 2 * TURNS; i++)
        Load()(entries[i / 2][i % 2], (const u8*)(order + 8 * run_of(i / 2) + i % 2 * 4));
    pdl_wait();
    if (!live) return;

    uint4* row = (uint4*)(x + (u64)blockIdx.x * width);
    uint4 runs[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) runs[turn] = row[run_of(turn)];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) row_before[run_of(turn)] = runs[turn];
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const auto value = [&](int i) -> u32 {
            return ((const u16*)row_before)[(u16)(word(entries[turn][i / 4], i % 4) >> 16 * RESTORES)];
        };
        row[run_of(turn)] = make_words([&](int p) { return value(2 * p) | value(2 * p + 1) << 16; });
    }
}

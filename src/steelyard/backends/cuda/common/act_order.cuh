// GPTQ in activation order. Entry i of an order has the stored column that comes i-th in its low half, and the place of
// stored column i in its high half.
#pragma once
#include "formats/packed.cuh"

// Sorts a matrix's columns in place. The grid is (row, expert).
template <class F>
__global__ void sort_columns(Matrix stack) {
    using Codes = typename F::Codes;
    extern __shared__ u8 stored_codes[];
    const Matrix w = of_expert(stack, blockIdx.y);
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

// Moves rows of an operand into a sorted matrix's order and into a FORM, or with RESTORES back. A thread has 8 columns
// a turn, and the block has shared memory for one row.
template <int TURNS, bool RESTORES, OperandForm FORM = ROW_MAJOR>
struct Permutation {
    int width;
    u32 entries[8 * TURNS];  // loaded one by one, since the order is aligned to no more

    static DEVICE int place(int turn, int count) { return min(turn * (int)blockDim.x + (int)threadIdx.x, count - 1); }
    // The column that a place of the result holds. See staged_operand.cuh.
    static DEVICE int column_at(int place) {
        return FORM == FRAGMENT_ORDER ? (place & ~30) | (place >> 2 & 6) | (place << 2 & 24) : place;
    }

    DEVICE Permutation(const u32* order, int width) : width(width) {
#pragma unroll
        for (int i = 0; i < 8 * TURNS; i++) Load()(entries[i], (const u8*)(order + column_at(place(i, width))));
    }

    // The two rows may be the same.
    DEVICE void move(const u16* from, u16* to) const {
        extern __shared__ uint4 row_before[];
        uint4 runs[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) runs[turn] = ((const uint4*)from)[place(turn, width / 8)];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) row_before[place(turn, width / 8)] = runs[turn];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 8 * TURNS; i++)
            to[place(i, width)] = ((const u16*)row_before)[(u16)(entries[i] >> 16 * RESTORES)];
    }
};

// The grid is (row).
template <int TURNS, bool RESTORES>
__global__ __launch_bounds__(512) void permute_columns(const int* live_rows, int width, const u32* order, u16* x) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < *live_rows;
    const Permutation<TURNS, RESTORES> permutation(order, width);
    pdl_wait();
    u16* row = x + (u64)blockIdx.x * width;
    if (live) permutation.move(row, row);
}

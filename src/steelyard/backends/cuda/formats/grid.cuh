// The grids of IQ1, IQ2 and IQ3: code books, with an entry for each 8 or 4 weights that a block holds the index of.
//
// They are the CPU's, whose entries give each weight a level: the number of one of a few magnitudes. The compiler
// rewrites each entry as the word that a decoder wants, and only the grids that a kernel reads are in its module.
#pragma once
#include "formats/layout.cuh"

#define GRID(name, size) constexpr u16 name[size]
#include "../cpu/common/grid_entries.h"
#undef GRID

constexpr int LARGEST_GRID = 2048;

// The level of weight i in one of the CPU's entries, which cpu/common/grid.h describes.
constexpr u32 level_of(u32 entry, int i, int bits) {
    return entry >> (i % 2 * 8 + i / 2 % 2 * 4 + i / 4 * 2) & ((1 << bits) - 1);
}

template <const auto& LEVELS, u32 (&REWRITE)(u32)>
struct alignas(128) Grid {
    static constexpr int SIZE = sizeof(LEVELS) / sizeof(u16);
    static_assert(SIZE <= LARGEST_GRID);
    u32 entries[SIZE] = {};

    constexpr Grid() {
        for (int index = 0; index < SIZE; index++) entries[index] = REWRITE(LEVELS[index]);
    }
};

template <class F>
__device__ constexpr typename F::Entries GRID_OF = {};

// A format with a grid supplies its type, `Entries`, and `looked_up` in place of `halves`. Any kernel can read the grid
// from global memory, through L1.
template <class F>
struct WithGrid : Quantized<F> {
    using HasGrid = void;
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;

    template <class Raw>
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        return F::looked_up(raw, chunk, GRID_OF<F>.entries);
    }
};

// One for all formats, so a kernel that multiplies several needs no more shared memory.
DEVICE u32* shared_grid() {
    __shared__ __align__(16) u32 entries[LARGEST_GRID];
    return entries;
}

template <class F>
struct Staged<F, typename F::HasGrid> : F {
    static DEVICE void stage() {
        constexpr int VECTORS = sizeof(GRID_OF<F>) / sizeof(uint4);
        __syncthreads();  // another format's grid may still be in use
        for (int i = threadIdx.x; i < VECTORS; i += blockDim.x)
            ((uint4*)shared_grid())[i] = ((const uint4*)GRID_OF<F>.entries)[i];
        __syncthreads();
    }
    template <class T>
    static DEVICE uint4 decode(const typename F::Raw& raw, int chunk) {
        const uint4 halves = F::looked_up(raw, chunk, shared_grid());
        return SAME<T, Fp16> ? halves : Vec8::unpack<Fp16>(halves).template pack<T>();
    }
    // For a `Gemv`.
    static DEVICE u32 codes(const typename F::Raw& raw, int chunk, int p) {
        return F::codes(raw, chunk, p, shared_grid());
    }
};

// The index whose lower bits are byte i of `low`, and whose upper bits are byte j of `high`, which is below 128.
DEVICE u32 index_of(u32 low, int i, u32 high = 0, int j = 0) {
    return select_bytes(low, high, i + (4 + j) * 0x1110 + 0x8800);
}

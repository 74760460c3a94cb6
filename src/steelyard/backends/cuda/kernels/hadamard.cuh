// The rotation that a rotated format's inputs need. A WIDTH of 0 is none.
#pragma once
#include "common.cuh"

// Each run of WIDTH / 8 lanes holds one rotation's values in order, and must call this together.
template <int WIDTH> DEVICE Eight rotated(Eight x) {
    if constexpr (WIDTH > 0) {
        constexpr int LANES = WIDTH / 8;
        const int own = lane() % LANES;
        const u32 together = WHOLE_WARP >> (32 - LANES) << (lane() - own);
        const u64 signs = (own < 8 ? SIGNS_0 : own < 16 ? SIGNS_1 : own < 24 ? SIGNS_2 : SIGNS_3) >> own % 8 * 8;
        const float size = rsqrtf(WIDTH);
        UNROLL for (int i = 0; i < 8; i++)
            x.at[i] *= signs >> i & 1 ? -size : size;
        UNROLL for (int distance = 1; distance < 8; distance *= 2) {
            const Eight before = x;
            UNROLL for (int i = 0; i < 8; i++)
                x.at[i] = before.at[i ^ distance] + (i & distance ? -before.at[i] : before.at[i]);
        }
        UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
            UNROLL for (int i = 0; i < 8; i++)
                x.at[i] = fmaf(x.at[i], own & distance ? -1 : 1, __shfl_xor_sync(together, x.at[i], distance));
        }
    }
    return x;
}

template <class T, int WIDTH> DEVICE void rotate_in_place(u16* eight) {
    *(uint4*)eight = rotated<WIDTH>(Eight::unpack<T>(*(uint4*)eight)).template pack<T>();
}

// For a kernel none of whose blocks holds a whole rotation. The grid is (row, part of the row).
template <class T, int WIDTH> __global__ void rotate_rows(const int* live_rows, int width, u16* x) {
    let_next_start();
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const bool live = blockIdx.x < *live_rows && column < width;
    await_previous();
    if (live) rotate_in_place<T, WIDTH>(x + (u64)blockIdx.x * width + column);
}

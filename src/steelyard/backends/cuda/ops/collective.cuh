// What rows need before and after they travel between ranks. A collective in a graph carries all of the graph's rows,
// and these kernels touch only the live ones.
#pragma once
#include "common/runs.cuh"

// Calls convert(at) for this thread's 8 values, if they are live. The grid covers the rows as one array.
template <class Convert>
DEVICE void for_live_values(const Extent& all, Convert convert) {
    pdl_launch_dependents();
    const u64 live = (u64)*all.live_rows * all.width;
    const u64 at = 8 * ((u64)blockIdx.x * blockDim.x + threadIdx.x);
    pdl_wait();
    if (at < live) convert(at);
}

// aside = x, and x = 0.
__global__ void set_aside(Extent all, float* x, float* aside) {
    for_live_values(all, [&](u64 at) {
        Vec8::load(x + at).store(aside + at);
        Vec8{}.store(x + at);
    });
}

__global__ void narrow_share(Extent all, const float* x, u16* share) {
    for_live_values(all, [&](u64 at) { store_as<Bf16>(share, at, Vec8::load(x + at)); });
}

// x = sum + aside, or the sum alone where nothing was set aside.
__global__ void widen_sum(Extent all, const u16* sum, const float* aside, float* x) {
    for_live_values(all, [&](u64 at) {
        Vec8 values = load_as<Bf16>(sum, at);
        const Vec8 earlier = aside ? Vec8::load(aside + at) : Vec8{};
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] += earlier.at[i];
        values.store(x + at);
    });
}

// Puts the ranks' shards side by side, less the last one's padding. The grid is (rows, part of a row), and `shards` is
// [rank][the grid's rows][shard_width].
__global__ void join_shards(Extent all, const float* shards, int shard_width, float* out) {
    pdl_launch_dependents();
    const u64 row = blockIdx.x;
    const int live_rows = *all.live_rows;
    pdl_wait();
    if (row >= live_rows) return;
#pragma unroll 4
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; column < all.width; column += gridDim.y * blockDim.x) {
        const u64 rank = column / shard_width;
        out[row * all.width + column] = shards[(rank * gridDim.x + row) * shard_width + column % shard_width];
    }
}

// The operands of experts in activation order.
#pragma once
#include "common/act_order.cuh"
#include "ops/moe_pairs.cuh"

// Writes each place's row in its expert's order. With INNER, x has the step's rows, and this kernel waits for the
// routing as the first matmul otherwise does. The grid is (share of the tile's places, tile).
template <int TURNS, bool SORTED, bool INNER, OperandForm FORM>
__global__ __launch_bounds__(512) void moe_permute_columns(Routing routing, Table orders, int width, const u16* x,
                                                           u16* out) {
    const bool live = *routing.live_rows > 0;
    if (INNER) pdl_wait();
    pdl_launch_dependents();
    const ExpertTile tile = tile_of_block<SORTED>(routing, live);
    if (blockIdx.x >= tile.count) return pdl_wait();
    const Permutation<TURNS, false, FORM> permutation((const u32*)(orders.data + tile.expert * orders.stride), width);
    pdl_wait();
    for (int place = tile.first + blockIdx.x; place < tile.first + tile.count; place += gridDim.x) {
        const int row = !INNER ? place : SORTED ? routing.pairs[place] / routing.top_k : 0;
        permutation.move(x + (u64)row * width, out + (u64)place * width);
        __syncthreads();
    }
}

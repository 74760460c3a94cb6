// The experts' matmuls for few rows, and on any card: each tile is a small-M matmul.
#pragma once
#include "common/small_m.cuh"
#include "ops/moe_product.cuh"

// This block's tile, which is empty past the last. One row needs no sorting: each of its pairs is a tile.
template <bool SORTED>
DEVICE ExpertTile tile_of_block(const Routing& routing, bool live) {
    if (SORTED) {
        const ExpertTile tile = tile_at(routing, blockIdx.y);
        return {tile.expert, tile.first, blockIdx.y < __ldcg(routing.tile_count) ? tile.count : 0};
    }
    const int expert = expert_of(routing, blockIdx.y);
    return {expert, (int)blockIdx.y, live && expert >= 0};
}

// The grid is (32 rows of weights, tile).
template <class T, int TILES, int WARPS, bool SORTED, class Kind, class Gate, class Up>
SMALL_M_KERNEL moe_small_m(Routing routing, Operand x, ExpertProduct product) {
    const bool live = *routing.live_rows > 0;
    Kind::await_routing();
    const ExpertTile tile = tile_of_block<SORTED>(routing, live);
    if (!tile.count) return pdl_wait();
    const auto pair_at = [&](int place) { return SORTED ? routing.pairs[place] : place; };
    SmallMatmul<T, TILES, WARPS> matmul(x, tile.first, tile.count, blockIdx.x);
    matmul.find_tokens(product.gate.w.width, [&](int place) {
        return !Kind::INNER ? place : SORTED ? pair_at(place) / routing.top_k : 0;
    });

    // A lane finishes one weight row. The gate's lanes then get up's sums from PARTNER lanes above.
    constexpr int FACTORS = Kind::FACTORS;
    constexpr int PARTNER = FACTORS == APART ? 16 : FACTORS == INTERLEAVED ? 1 : 0;
    const bool is_up = lane() & PARTNER;
    const int row = 32 * blockIdx.x + lane();
    const int output = FACTORS == APART ? 16 * blockIdx.x + lane() % 16 : FACTORS == INTERLEAVED ? row / 2 : row;
    const Matrix gate = of_expert(product.gate.w, tile.expert);
    float bias;
    if constexpr (FACTORS == APART) {
        const int first_up = first_up_row(product);
        bias = is_up ? bias_of(product.up, tile.expert, first_up + output) : bias_of(product.gate, tile.expert, output);
        matmul.template multiply_gate_up<Gate, Up>(gate, of_expert(product.up.w, tile.expert), first_up);
    } else {
        bias = bias_of(product.gate, tile.expert, row);
        matmul.template multiply_32_rows<Gate>(gate, 32 * blockIdx.x);
    }
    matmul.finish([&](u64 place, float sum) {
        if (Kind::WEIGHS_INPUT) sum *= routing.choices[pair_at(place)].weight;
        const float up = PARTNER ? __shfl_down_sync(FULL_MASK, sum + bias, PARTNER) : 1;
        const u16 value = Kind::Out::narrow(Kind::activated(product, sum + bias, up));
        if (!is_up && output < product.outputs) product.out.data[place * product.outputs + output] = value;
    });
}

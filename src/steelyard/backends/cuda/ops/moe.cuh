// The experts' matmuls for few rows, and on any card: each tile is a small-M matmul.
#pragma once
#include "common/small_m.cuh"
#include "ops/moe_product.cuh"

// The blocks of a tile bring the start of its expert's next matrix into L2, since memory would idle as they end.
DEVICE void prefetch_expert(const NextMatrices& next, int expert) {
#if HAS_PDL
    constexpr int RUN = 1024;
    const u64 first = (u64)(next.data + expert * next.stride) & -16;
    for (int run = blockIdx.x + gridDim.x * lane(); warp() == 0 && run < next.bytes / RUN; run += gridDim.x * 32)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + run * RUN), "n"(RUN));
#endif
}

// The grid is (32 rows of weights, tile).
template <class T, int TILES, int WARPS, bool SORTED, class Kind, class Gate, class Up>
SMALL_M_KERNEL moe_small_m(Routing routing, Operand x, ExpertProduct product, NextMatrices next) {
    const bool live = *routing.live_rows > 0;
    Kind::await_routing();
    const ExpertTile tile = tile_of_block<SORTED>(routing, live);
    if (!tile.count) return pdl_wait();
    const auto pair_at = [&](int place) { return SORTED ? routing.pairs[place] : place; };
    SmallMatmul<T, TILES, WARPS> matmul(x, tile.first, tile.count, blockIdx.x);
    matmul.find_tokens(product.gate.w.width, [&](int place) {
        return Kind::BY_PLACE ? place : SORTED ? pair_at(place) / routing.top_k : 0;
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
    if (Kind::INNER && !SORTED) prefetch_expert(next, tile.expert);
    matmul.finish([&](u64 place, float sum) {
        if (Kind::WEIGHS_INPUT) sum *= routing.choices[pair_at(place)].weight;
        const float up = PARTNER ? __shfl_down_sync(FULL_MASK, sum + bias, PARTNER) : 1;
        const u16 value = Kind::Out::narrow(Kind::activated(product, sum + bias, up));
        if (!is_up && output < product.outputs) product.out.data[place * product.outputs + output] = value;
    });
}

// `down` and the sum over the experts together, for a step of one row. A block has 16 outputs, and WARPS of its warps
// share out each pair's width.
template <class T, int WARPS, int TOP_K, class F>
__global__ __launch_bounds__(32 * WARPS * TOP_K) void moe_down_one_row(Routing routing, Operand x, Linear down,
                                                                       bool weighted, float* out) {
    __shared__ float partial[WARPS * TOP_K][16];
    pdl_launch_dependents();
    if (*routing.live_rows == 0) return pdl_wait();
    const int pair = warp() / WARPS;
    const int expert = expert_of(routing, pair);
    const float weight = weighted ? __ldcg(&routing.choices[pair].weight) : 1;
    const int first_row = 16 * blockIdx.x;
    const bool adds_bias = expert >= 0 && warp() % WARPS == 0;
    float biases[2];
#pragma unroll
    for (int half = 0; half < 2; half++)
        biases[half] = adds_bias ? bias_of(down, expert, first_row + 8 * half + quad()) : 0;

    // A pair whose expert is elsewhere has no tokens. It reads the first matrix, which may hold anything.
    SmallMatmul<T, 1, WARPS> matmul(x, pair, expert >= 0, blockIdx.x);
    matmul.find_tokens(down.w.width, [](int place) { return place; });
    const Tile tile = {of_expert(down.w, max(expert, 0)), first_row};
    matmul.template multiply<F, 1>(&tile, matmul.sums);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float result = matmul.sums[0][0][2 * half] * x.scale + biases[half];
        if (quad_lane() == 0) partial[warp()][8 * half + quad()] = expert >= 0 ? weight * result : 0;
    }
    __syncthreads();
    if (threadIdx.x >= 16 || first_row + threadIdx.x >= down.w.rows) return;
    float sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS * TOP_K; from++) sum += partial[from][threadIdx.x];
    atomicAdd(out + first_row + threadIdx.x, sum);  // its one writer need not wait for a load
}

// A chain of products of one token with wide matrices on Hopper, where the cost is reading the weights.
//
// Each SM has one block. Each stage of the chain needs all of the last one's results, so the blocks meet between
// stages. Weights need no such wait: they go on coming into shared memory, and memory stays busy, where between two
// kernels it would stand idle.
//
// A tile is the 16 weight rows of a tensor-core instruction, and the blocks take a stage's tiles in turn. A block's
// warps share out each tile's width, and their sums meet in a fixed order. A quantized matrix has whole groups of rows.
#pragma once
#include "common/weight_ring.cuh"
#include "formats/gemv.cuh"
#include "formats/gguf.cuh"
#include "ops/matvec_results.cuh"
#include "ops/matvec_token.cuh"
#include "ops/matvec_updates.cuh"

// The arrivals at one meeting add up to the top bit, so that it flips, and the others are zero again.
__device__ u32 arrivals;

// Where the consumers of all blocks meet.
struct GridBarrier {
    static constexpr u32 TOP = 1u << 31;
    static constexpr int MOST_POLLS = 1 << 24;  // some seconds, after which the step fails and does not hang
    u32 before, seen;

    static DEVICE bool is_delegate() { return threadIdx.x == Consumers::THREADS - 1; }  // whose warp finishes no rows

    // Comes after the consumers' `sync`.
    DEVICE void arrive() {
        if (!is_delegate()) return;
        const u32 share = blockIdx.x ? 1 : TOP - (gridDim.x - 1);
        asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(&arrivals), "r"(share) : "memory");
        seen = before + share;
    }
    DEVICE void wait() {
        for (int polls = 0; is_delegate() && !((seen ^ before) & TOP); polls++) {
            if (polls == MOST_POLLS) __trap();
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(&arrivals) : "memory");
        }
        Consumers::sync();
    }
};

// One block's tiles of a stage that has so many products. See `Written` for APART.
template <int PRODUCTS, int APART>
struct Tiles {
    const Stage& stage;
    int first, count;

    DEVICE Tiles(const Stage& stage) : stage(stage), first(blockIdx.x) {
        if (first < stage.blocks) {
            count = stage.each + (first < stage.extra);
        } else {
            first += stage.each * stage.blocks + stage.extra - stage.blocks;
            count = first < stage.tiles;
        }
    }
    DEVICE int product_of(int tile) const {
        int which = 0;
#pragma unroll
        for (int i = 1; i < (APART ? PRODUCTS : 1); i++) {
            const Product& product = stage.products[i];
            if ((u32)(first + tile * stage.blocks - product.first_tile) < (product.rows + 15) / 16) which = i;
        }
        return which;
    }
    // The first of a tile's upper 8 rows, or of its lower 8.
    DEVICE ProductRow half(int tile, bool lower) const {
        const int which = product_of(tile);
        const u32 index = first + tile * stage.blocks - stage.products[which].first_tile;
        if constexpr (APART == 0)
            return {lower, (int)(8 * index)};
        else
            return {which, (int)(index / (APART / 8) * 2 * APART + index % (APART / 8) * 8 + lower * APART)};
    }
};

// What the consumers keep from one stage to the next.
struct Block {
    using Sums = float[MATVEC_WARPS][16];

    WeightRing& ring;
    u16* x;
    Sums* sums;  // for each tile of a round
    Adapter adapter;
    GridBarrier barrier;

    // Leaves this warp's part of the next tile in `sums`.
    template <class T, class F>
    DEVICE void multiply(int width, int tile) {
        float held[2][4] = {};
        ring.each_unit<F>(width, [&](const auto& upper, const auto& lower, int column) {
            if constexpr (IS_GEMV<F>) {
                const uint4 values = *(const uint4*)(x + column + GemvToken<F>::first_column());
                gemv_block<F>(held[0], upper[0], lower[0], {values});
            } else {
                constexpr int CHUNKS = F::BLOCK / 32;
#pragma unroll
                for (int chunk = 0; chunk < F::STRIDE / 32; chunk++) {
                    const uint4 b = *(const uint4*)(x + column + 32 * chunk + 8 * quad_lane());
                    const uint4 above = F::template decode<T>(upper[chunk / CHUNKS], chunk % CHUNKS);
                    const uint4 below = F::template decode<T>(lower[chunk / CHUNKS], chunk % CHUNKS);
                    T::mma(held[0], {above.x, below.x, above.y, below.y}, b.x, b.y);
                    T::mma(held[1], {above.z, below.z, above.w, below.w}, b.z, b.w);
                }
            }
        });
        // GEMV's columns are parts of a row's sum, and otherwise each is the whole.
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float* pair = held[0] + 2 * half;
            const float sum = IS_GEMV<F> ? warp_sum<4>(pair[0] + pair[1]) : pair[0] + held[1][2 * half];
            if (quad_lane() == 0) sums[tile][warp()][8 * half + quad()] = sum;
        }
    }

    // The product of row i of a tile.
    DEVICE float sum_of(int tile, int i) const {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < MATVEC_WARPS; from++) sum += sums[tile][from][i];
        return sum;
    }
};

// The code of a stage: its kind of token, its kind of result, whether it has updates, and its products' formats.
template <class Input, class Result, class Updater, int PRODUCTS, class F0, class F1 = F0, class F2 = F1, class F3 = F2>
struct StageOf {
    // Calls body(format) for one of the products. Each distinct format's code is there once.
    template <class Body>
    static DEVICE void with_format(int which, Body body) {
        if (!SAME<F1, F0> && (which == 1 || which == 2 && SAME<F2, F1> || which == 3 && SAME<F3, F1>))
            body(F1());
        else if (!SAME<F2, F0> && !SAME<F2, F1> && (which == 2 || which == 3 && SAME<F3, F2>))
            body(F2());
        else if (!SAME<F3, F0> && !SAME<F3, F1> && !SAME<F3, F2> && which == 3)
            body(F3());
        else
            body(F0());
    }

    static DEVICE void fetch(const Chain& chain, int index, WeightRing& ring) {
        const Stage& stage = chain.stages[index];
        const Tiles<PRODUCTS, Result::APART> tiles(stage);
#pragma unroll 1
        for (int tile = 0; tile < tiles.count; tile++) {
            const ProductRow upper = tiles.half(tile, false);
            const ProductRow lower = tiles.half(tile, true);
            const int rows = stage.products[upper.which].rows;
            auto matrix = [&](int which) { return Matrix{stage.products[which].weights, rows, stage.token.width}; };
            // Past the last row, the last group is read again, and its product is dropped.
            const int lower_row = min(lower.row, (rows - 1) & -ROW_GROUP);
            with_format(upper.which, [&](auto format) {
                ring.fetch<decltype(format)>(matrix(upper.which), upper.row, matrix(lower.which), lower_row);
            });
        }
    }

    static DEVICE void prefetch_update(const Chain& chain, int index, const Adapter& adapter) {
        Updater(adapter, index, chain.stages[index].token).prefetch_first_factor();
    }

    // A round is as many tiles as `sums` holds, and a thread finishes each of their rows.
    static DEVICE void run(const Chain& chain, int index, Block& block) {
        const Stage& stage = chain.stages[index];
        const Tiles<PRODUCTS, Result::APART> tiles(stage);
        const int own_tile = threadIdx.x / 16;
        int first = 0;
        do {
            const int count = min(tiles.count - first, ROUND_TILES);
            ProductRow at = tiles.half(first + own_tile, threadIdx.x & 8);
            at.row += threadIdx.x % 8;
            const Product& product = stage.products[at.which];
            const bool live = own_tile < count && at.row < product.rows;
            float bias = live ? load_value(product.bias, at.row, 0) : 0;
            Result result;
            if (live) result.prepare(chain, at);
            const Updater updater(block.adapter, index, stage.token);
            if (live) updater.prepare(at);
            if (first == 0) {
                Input::load(stage.token, block.x, [&] { index ? block.barrier.wait() : pdl_wait(); });
                Consumers::sync();
                updater.shrink(block.x);
            }

#pragma unroll 1
            for (int tile = 0; tile < count; tile++) {
                with_format(tiles.product_of(first + tile), [&](auto format) {
                    block.multiply<typename Input::Type, decltype(format)>(stage.token.width, tile);
                });
            }
            if (!SAME<Updater, NotUpdated> && 2 * warp() < count) bias += updater.expand({at.which, live ? at.row : 0});
            Consumers::sync();
            const float sum = live ? block.sum_of(own_tile, threadIdx.x % 16) * stage.token.operand.scale + bias : 0;
            const float partner = __shfl_xor_sync(FULL_MASK, sum, Result::PARTNER);
            if (live) result.finish(chain, stage, at, sum, partner);
            Consumers::sync();
            first += ROUND_TILES;
        } while (first < tiles.count);
    }
};

// Memory would stand idle from a chain's last weights until the next chain starts. So once the last are being read,
// each producer prefetches a share of the next chain's.
DEVICE void prefetch_next(const Chain& chain, WeightRing& ring) {
    constexpr int UNREAD_SLABS = 2;
    constexpr int PIECE = 4096;
    if (ring.slab > UNREAD_SLABS) ring.wait(ring.slots->empty, ring.slab - 1 - UNREAD_SLABS);
    const u8* first = chain.next + (blockIdx.x * TEAMS + ring.team) * chain.next_bytes;
#pragma unroll 1
    for (int offset = 0; offset < chain.next_bytes; offset += PIECE)
        prefetch_weight_bytes(first + offset, min(chain.next_bytes - offset, PIECE));
}

constexpr int CHAIN_THREADS = Consumers::THREADS + 32 * TEAMS;

// The consumers' warps come first, and then one for each team's producer. Dynamic shared memory holds the rings, the
// sums and the token, in that order.
template <class... Stages>
DEVICE void run_chain(const Chain& chain, const ChainUpdates* updates) {
    extern __shared__ __align__(128) u8 memory[];
    pdl_launch_dependents();
    const int own_warp = __shfl_sync(FULL_MASK, warp(), 0);  // which tells the compiler that its lanes agree
    const bool consumes = own_warp < MATVEC_WARPS;
    WeightRing ring(memory, chain.ring_bytes, consumes ? own_warp / TEAM_WARPS : own_warp - MATVEC_WARPS);
    int index = 0;
    if (consumes) {
        const auto sums = (Block::Sums*)__cvta_shared_to_generic(
            __shfl_sync(FULL_MASK, shared_address(memory) + TEAMS * chain.ring_bytes, 0));
        Block block = {ring, (u16*)(sums + ROUND_TILES), sums};
        if (updates) {
            block.adapter = {updates->stages, adapter_of(updates->step, 0)};
            int stage = 0;
            (Stages::prefetch_update(chain, stage++, block.adapter), ...);
        }
        auto run = [&](auto code) {
            code.run(chain, index, block);
            if (++index < sizeof...(Stages)) block.barrier.arrive();
        };
        (run(Stages()), ...);
    } else if (elect_one()) {
        (Stages::fetch(chain, index++, ring), ...);
        prefetch_next(chain, ring);
    }
}

template <class... Stages>
__global__ __launch_bounds__(CHAIN_THREADS, 1) void matvec(const __grid_constant__ Chain chain) {
    run_chain<Stages...>(chain, nullptr);
}

template <class... Stages>
__global__ __launch_bounds__(CHAIN_THREADS, 1) void matvec_adapted(const __grid_constant__ Chain chain,
                                                                   const __grid_constant__ ChainUpdates updates) {
    run_chain<Stages...>(chain, &updates);
}

// Matmuls on Hopper: one block on each SM works through pieces of the output, as stream_k.cuh deals them out.
//
// Its first warpgroup feeds a pipeline, and each of WARPGROUPS others multiplies TILES tiles of weights by TOKENS
// tokens. The two blocks of a cluster have the same tokens or the same weights, and each loads half of those for both.
#pragma once
#include "common/stream_k.cuh"
#include "ops/linear_results.cuh"
#include "ops/linear_rope.cuh"

template <class A, class B>
struct Formats {
    using First = A;
    using Second = B;
};

// One block's part of the work. Pieces have NARROW tokens instead of TOKENS where that wastes less.
// F0 to F2 are the matrices' decoders, or for FP8 operands the types of their scales.
template <class T, OperandForm FORM, class Finish, int TOKENS, int NARROW, int TILES, int STAGES, int CLUSTER, class F0,
          class F1, class F2>
struct WgmmaMatmul {
    static constexpr bool DECODES = FORM == FRAGMENT_ORDER;
    static constexpr bool TOKENS_AS_ROWS = !DECODES && TOKENS == WARPGROUPS * TILE_ROWS;
    static_assert(DECODES || NARROW == TOKENS);
    static constexpr int BOX_BYTES = TOKENS * SWIZZLED_ROW;
    static constexpr int BOX_COLUMNS = FORM == FP8_GROUPS ? SWIZZLED_ROW : SWIZZLED_ROW / 2;
    static constexpr int BOXES = DECODES ? DECODED_BOXES : 1;
    static constexpr int STAGE_COLUMNS = BOXES * BOX_COLUMNS;
    // A stage has its tokens, then weights as [tile][warpgroup], and then the tokens' scales.
    static constexpr int WEIGHT_BYTES = DECODES ? 0 : TILES * WARPGROUPS * TILE_BYTES;
    static constexpr int SCALES_OFFSET = BOXES * BOX_BYTES + WEIGHT_BYTES;
    static constexpr int STAGE_BYTES = SCALES_OFFSET + (FORM == FP8_GROUPS ? SWIZZLE_ALIGNMENT : 0);
    static constexpr int BLOCK_OUTPUTS = TILES * WARPGROUPS * TILE_ROWS / (Finish::GATED ? 2 : 1);
    static constexpr int BAND = 2048 / TOKENS;  // blocks' pieces along the tokens, whose operand L2 can keep
    // A large step's results are written by all warps together, as a gate's always are. Few of its pieces are cut.
    static constexpr bool TOGETHER = DECODES && CLUSTER > 1 && !Finish::GATED;
    static constexpr int PRODUCERS = DECODES ? 1 : 2;

    // What a block does of a `Work`.
    struct Part : Piece {
        int first, end;  // columns
    };

    const Matmul& matmul;
    Pipeline<STAGE_BYTES, STAGES, CLUSTER> stages;
    int live_rows, piece_tokens;
    int token_blocks;       // of a cluster, side by side along the tokens. If there are two, they share their weights
    int token_pieces;       // of whole clusters, as `row_pieces` are
    const int* row_pieces;  // up to the end of each linear
    int block;              // counted from the last, as `Handover` asks
    StreamK schedule;

    DEVICE WgmmaMatmul(const Matmul& matmul, int live_rows)
        : matmul(matmul),
          stages(PRODUCERS, 4 * WARPGROUPS),
          live_rows(live_rows),
          piece_tokens(tokens_in_a_piece(live_rows)),
          token_blocks(blocks_along_tokens(live_rows)),
          token_pieces((live_rows + piece_tokens - 1) / piece_tokens / token_blocks),
          row_pieces(matmul.row_pieces + (token_blocks - 1) * MAX_LINEARS),
          block(gridDim.x - 1 - blockIdx.x),
          schedule(block / CLUSTER, gridDim.x / CLUSTER, token_pieces * row_pieces[MAX_LINEARS - 1],
                   (matmul.linears[0].w.width + STEP_COLUMNS - 1) / STEP_COLUMNS, matmul.most_cuts, matmul.enough) {}

    // A piece costs about as much as 16 more tokens would.
    static DEVICE int tokens_in_a_piece(int rows) {
        auto cost = [&](int tokens) { return (rows + tokens - 1) / tokens * (tokens + 16); };
        return cost(NARROW) < cost(TOKENS) ? NARROW : TOKENS;
    }

    // Weights that TMA brings are the larger part of a stage, so a cluster shares those unless a block would be idle.
    static DEVICE int blocks_along_tokens(int rows) {
        return TOKENS_AS_ROWS && (rows + TOKENS - 1) / TOKENS % CLUSTER == 0 ? CLUSTER : 1;
    }

    // Neighbouring pieces have the same weights, so that those are read from memory once for a band of tokens.
    DEVICE Part part_of(const Work& work) const {
        const int full_band = BAND / token_blocks;
        const int in_band = full_band * row_pieces[MAX_LINEARS - 1];
        const int band_start = work.piece / in_band * full_band;
        const int band = min(full_band, token_pieces - band_start);
        const int row_piece = work.piece % in_band / band;
        const int which = (row_piece >= row_pieces[0]) + (row_piece >= row_pieces[1]);
        int down = row_piece - (which ? row_pieces[which - 1] : 0);
        int across = band_start + work.piece % in_band % band;
        if (token_blocks > 1)
            across = across * CLUSTER + block % CLUSTER;
        else
            down = down * CLUSTER + block % CLUSTER;
        return {{which, down * BLOCK_OUTPUTS, across * piece_tokens},
                work.first * STEP_COLUMNS,
                min(work.end * STEP_COLUMNS, matmul.linears[0].w.width)};
    }

    DEVICE int first_row_of_tile(const Part& part, int group, int tile) const {
        return part.first_row + (Finish::GATED ? group : tile * WARPGROUPS + group) * TILE_ROWS;
    }

    DEVICE void find_strips(const Part& part, int group, Strip (&strips)[2 * TILES]) const {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            Matrix w = matmul.linears[Finish::GATED ? i / TILES : part.which].w;
            // These are equal already. Saying so lets the strips share their address arithmetic.
            if (Finish::GATED) w.rows = matmul.linears[0].w.rows;
            w.width = matmul.linears[0].w.width;
            if ((Finish::GATED || Finish::PAIRS_ROWS) && TILES == 1)
                strips[i] = {w, part.first_row + 8 * (4 * group + warp() % 4) + Finish::PAIRS_ROWS * i * TILE_ROWS};
            else
                strips[i] = strip_of_tile(w, first_row_of_tile(part, group, i / 2), i % 2);
        }
    }

    // Calls `use` with the `Formats` of a part's upper and lower strips.
    template <class Use>
    static DEVICE void with_formats(const Part& part, Use use) {
        if constexpr (Finish::GATED)
            use(Formats<F0, F1>());
        else if (!SAME<F2, F0> && part.which == 2)
            use(Formats<F2, F2>());
        else if (!SAME<F1, F0> && part.which == 1)
            use(Formats<F1, F1>());
        else
            use(Formats<F0, F0>());
    }

    // For a producer: calls fill(part, column, barrier) as each stage becomes free.
    template <class Fill>
    DEVICE void for_each_stage(Fill fill) {
        for (Work work; schedule.next(work);) {
            const Part part = part_of(work);
            for (int column = part.first; column < part.end; column += STAGE_COLUMNS) {
                fill(part, column, stages.acquire());
                stages.advance();
            }
        }
    }

    // Loads a box of ROWS rows. A map's own box is one block's share of them.
    template <int ROWS>
    static DEVICE void load_box(u32 to, const TensorMap& map, int2 at, bool is_shared, Barrier& landed, u64 policy) {
        constexpr int SHARE = ROWS / CLUSTER;
        if (CLUSTER > 1 && is_shared) {
            const int first = blockIdx.x % CLUSTER * SHARE;
            tma_multicast(to + first * SWIZZLED_ROW, map, int2{at.x, at.y + first}, landed, (1 << CLUSTER) - 1);
            return;
        }
#pragma unroll
        for (int first = 0; first < ROWS; first += SHARE)
            tma_load(to + first * SWIZZLED_ROW, map, int2{at.x, at.y + first}, landed, policy);
    }

    DEVICE void load_tokens(const TensorMap& x, const Part& part, int column, Barrier& landed) {
        constexpr int SCALE_BYTES = FORM == FP8_GROUPS ? 4 * TOKENS : 0;
        landed.arrive_and_expect(BOXES * BOX_BYTES + SCALE_BYTES);
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const int2 at = {column + box * BOX_COLUMNS, part.first_token};
            load_box<TOKENS>(stages.buffer() + box * BOX_BYTES, x, at, token_blocks == 1, landed, EVICT_NORMAL);
        }
        if constexpr (FORM == FP8_GROUPS) {
            const float* scales = matmul.x.scales + column / FP8_GROUP * matmul.x.scales_pitch + part.first_token;
            bulk_load(stages.buffer() + SCALES_OFFSET, scales, SCALE_BYTES, landed);
        }
    }

    DEVICE void load_weights(const TensorMap& w0, const TensorMap& w1, const TensorMap& w2, const Part& part,
                             int column, Barrier& landed) {
        landed.arrive_and_expect(WEIGHT_BYTES);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const int which = Finish::GATED ? tile : part.which;
            const TensorMap& map = which == 0 ? w0 : which == 1 ? w1 : w2;
            const u32 to = stages.buffer() + BOX_BYTES + tile * WARPGROUPS * TILE_BYTES;
            const int2 at = {column, first_row_of_tile(part, 0, tile)};
            const u64 policy = token_pieces > 1 ? EVICT_NORMAL : EVICT_FIRST;
            load_box<WARPGROUPS * TILE_ROWS>(to, map, at, token_blocks > 1, landed, policy);
        }
    }

    // Weights are on their way before the previous kernel has ended.
    DEVICE void produce(const TensorMap& x, const TensorMap& w0, const TensorMap& w1, const TensorMap& w2) {
        if (threadIdx.x == 0) {
            prefetch_tensor_map(x);
            pdl_wait();
            for_each_stage(
                [&](const Part& part, int column, Barrier& landed) { load_tokens(x, part, column, landed); });
        } else if (!DECODES && threadIdx.x == 32) {
            for_each_stage(
                [&](const Part& part, int column, Barrier& landed) { load_weights(w0, w1, w2, part, column, landed); });
        }
        __syncwarp();
    }

    using Sums = float[TILES][TOKENS / 2];

    DEVICE void multiply_weights_as_rows(const Part& part, int group, const Strip (&strips)[2 * TILES], Sums& sums) {
        const StagedTiles staged = {BOX_BYTES + group * TILE_BYTES, WARPGROUPS * TILE_BYTES};
        if constexpr (DECODES) {
            with_formats(part, [&](auto formats) {
                using Both = decltype(formats);
                auto multiply = [&](auto& used) {
                    multiply_decoded<T, typename Both::First, typename Both::Second, BOX_BYTES>(
                        stages, strips, part.first, part.end, used);
                };
                if (NARROW < TOKENS && piece_tokens == NARROW)
                    multiply((float (&)[1][NARROW / 2]) sums);
                else
                    multiply(sums);
            });
        } else if constexpr (FORM == FP8_GROUPS) {
            multiply_fp8<F0>(stages, staged, SCALES_OFFSET, strips, part.first, part.end, sums);
        } else {
            multiply_direct<T>(stages, staged, part.first, part.end, sums);
        }
    }

    DEVICE void multiply_tokens_as_rows(const Part& part, int group, Sums& sums) {
        if constexpr (FORM == FP8_GROUPS) {
            Strip tiles[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                tiles[tile] = {matmul.linears[Finish::GATED ? tile : part.which].w, first_row_of_tile(part, 0, tile)};
            const int scales_offset = SCALES_OFFSET + 4 * (group * TILE_ROWS + warp() % 4 * 16 + quad());
            multiply_fp8_wide<F0>(stages, group * TILE_BYTES, BOX_BYTES, scales_offset, tiles, part.first, part.end,
                                  sums);
        } else {
            multiply_direct_wide<T>(stages, group * TILE_BYTES, BOX_BYTES, part.first, part.end, sums);
        }
    }

    DEVICE void consume(int group) {
        constexpr int WARPS = CONSUMER_THREADS / 32;
        const int thread = threadIdx.x - WARPGROUP_THREADS;
        const int own_warp = __shfl_sync(FULL_MASK, thread / 32, 0);
        const Handover<TILES, TOKENS / 2> handover = {(float4*)matmul.handed_sums, matmul.handed_flags,
                                                      block % CLUSTER * WARPS + own_warp, CLUSTER * WARPS};
        for (Work work; schedule.next(work);) {
            const Part part = part_of(work);
            Strip strips[2 * TILES];
            find_strips(part, group, strips);
            Sums sums = {};
            if constexpr (TOKENS_AS_ROWS)
                multiply_tokens_as_rows(part, group, sums);
            else
                multiply_weights_as_rows(part, group, strips, sums);

            pdl_wait();
            if (work.end - work.first < schedule.steps) {
                constexpr bool ALONE = Finish::template WARPS_FINISH_ALONE<TOKENS_AS_ROWS> && !TOGETHER;
                const Team team = schedule.team(work, ALONE ? own_warp : 0);
                if (team.finisher != schedule.worker) {
                    handover.give(sums, schedule.worker);
                    continue;
                }
                handover.take(sums, team);
            }
            const Finish results = {
                {matmul, part, min(live_rows, part.first_token + piece_tokens), stages.spare(), thread}};
            if constexpr (TOKENS_AS_ROWS)
                results.tokens_as_rows(sums);
            else if constexpr (TOGETHER)
                results.weights_as_rows_together(strips, sums);
            else
                results.weights_as_rows(strips, sums);
        }
    }
};

template <class T, OperandForm FORM, class Finish, int TOKENS, int NARROW, int TILES, int STAGES, int CLUSTER, class F0,
          class F1 = F0, class F2 = F1>
__global__ __launch_bounds__((WARPGROUPS + 1) * WARPGROUP_THREADS, 1) void matmul_wgmma(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w0, const __grid_constant__ TensorMap w1,
    const __grid_constant__ TensorMap w2, const __grid_constant__ Matmul matmul) {
    pdl_launch_dependents();
    using Block = WgmmaMatmul<T, FORM, Finish, TOKENS, NARROW, TILES, STAGES, CLUSTER, F0, F1, F2>;
    Block block(matmul, __shfl_sync(FULL_MASK, *matmul.live_rows, 0));
    const int group = warpgroup();
    if (group == 0) {
        shrink_registers<40>();
        block.produce(x, w0, w1, w2);
    } else {
        grow_registers<232>();
        block.consume(group - 1);
    }
    pdl_wait();
    block.stages.close();
}

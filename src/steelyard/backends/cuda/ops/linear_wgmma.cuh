// Matmuls on Hopper: one block on each SM works through pieces of the output, as stream_k.cuh deals them out.
//
// Its first warpgroup feeds a pipeline, and each of WARPGROUPS others multiplies TILES tiles of weights by TOKENS
// tokens. The blocks of a cluster have the same tokens, and each loads a share of them for all.
#pragma once
#include "common/staged_operand.cuh"
#include "common/stream_k.cuh"
#include "common/wgmma_loops.cuh"

// The ways to finish a tile. Each takes its final sums, and `tokens` of them are live, from `first_token` on.

// Writes a linear's results, or adds them.
struct Write {
    static constexpr bool GATED = false;

    template <class... Arguments>
    static DEVICE void finish(const Matmul& matmul, const Arguments&... arguments) {
        matmul.adds ? write<true>(matmul, arguments...) : write<false>(matmul, arguments...);
    }

    template <bool ADD, int TILES, int COUNT>
    static DEVICE void write(const Matmul& matmul, int which, const Strip (&strips)[2 * TILES], int first_token,
                             int tokens, const float (&sums)[TILES][COUNT]) {
        const int outputs = strips[0].w.rows;
        float biases[2 * TILES];
#pragma unroll
        for (int strip = 0; strip < 2 * TILES; strip++)
            biases[strip] = load_value(matmul.linears[which].bias, strips[strip].row(), 0);
        const int first_row = strips[0].first_row + quad();
        float* const out = matmul.outs[which] + (u64)(first_token + 2 * quad_lane()) * outputs + first_row;
#pragma unroll
        for (int index = 0; index < COUNT / 2; index++) {
            const int token = index / 2 * 8 + index % 2;
#pragma unroll
            for (int strip = 0; strip < 2 * TILES; strip++) {
                const int row = strips[strip].first_row - strips[0].first_row;
                const bool live = token < tokens - 2 * quad_lane() && row < outputs - first_row;
                const float value = sum_of(sums, strip, index) * matmul.x_scale + biases[strip];
                write_if<ADD>(live, out + token * outputs + row, value);
            }
        }
    }

    // Each element has one writer; the atomic only spares it waiting for a load.
    template <bool ADD>
    static DEVICE void write_if(bool live, float* to, float value) {
#define WRITE_IF(INSTRUCTION)                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p " INSTRUCTION " [%0], %1; }" ::"l"(to), "f"(value), \
                 "r"((int)live))
        if constexpr (ADD)
            WRITE_IF("red.global.add.f32");
        else
            WRITE_IF("st.global.f32");
#undef WRITE_IF
    }
};

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane has a pair in its quad's row.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Writes activation(gate) * up, where the first half of the strips are the gate's and the others are up's.
template <class Out, Activation ACTIVATION>
struct Gate {
    static constexpr bool GATED = true;

    template <int TILES, int COUNT>
    static DEVICE void finish(const Matmul& matmul, int, const Strip (&strips)[2 * TILES], int first_token, int tokens,
                              const float (&sums)[TILES][COUNT]) {
        const int outputs = strips[0].w.rows;
#pragma unroll
        for (int strip = 0; strip < TILES; strip++) {
            const float gate_bias = load_value(matmul.linears[0].bias, strips[strip].row(), 0);
            const float up_bias = load_value(matmul.linears[1].bias, strips[strip].row(), 0);
            auto product = [&](int index) {
                const float gate = sum_of(sums, strip, index) * matmul.x_scale + gate_bias;
                const float up = sum_of(sums, TILES + strip, index) * matmul.x_scale + up_bias;
                return gated_product<ACTIVATION>(gate, up, matmul.limit) * matmul.gated.inverse_scale;
            };
            // Once transposed, a quad has a token, and a lane two neighbouring outputs.
            const int row = strips[strip].first_row + 2 * quad_lane();
            const int place = matmul.gated_form == FRAGMENT_ORDER ? in_fragment_order(row) : row;
            u16* const out = matmul.gated.data + (u64)(first_token + quad()) * outputs + place;
#pragma unroll
            for (int j = 0; j < COUNT / 4; j++) {
                const u32 pair = transposed(Out::pack(product(2 * j), product(2 * j + 1)));
                if (8 * j + quad() < tokens && row < outputs) *(u32*)(out + 8 * j * outputs) = pair;
            }
        }
    }
};

template <class A, class B>
struct Formats {
    using First = A;
    using Second = B;
};

// One block's part of the work. F0 to F2 are the matrices' decoders, or for FP8 operands the types of their scales.
template <class T, OperandForm FORM, class Finish, int TOKENS, int TILES, int STAGES, int CLUSTER, class F0, class F1,
          class F2>
struct WgmmaMatmul {
    static constexpr bool DECODES = FORM == FRAGMENT_ORDER;
    static constexpr int BOX_BYTES = TOKENS * SWIZZLED_ROW;
    static constexpr int BOX_COLUMNS = FORM == FP8_GROUPS ? SWIZZLED_ROW : SWIZZLED_ROW / 2;
    static constexpr int BOXES = DECODES ? 2 : 1;
    static constexpr int STAGE_COLUMNS = BOXES * BOX_COLUMNS;
    // A stage has its tokens, then weights as [tile][warpgroup], and then the tokens' scales.
    static constexpr int WEIGHT_BYTES = DECODES ? 0 : TILES * WARPGROUPS * TILE_BYTES;
    static constexpr int SCALES_OFFSET = BOXES * BOX_BYTES + WEIGHT_BYTES;
    static constexpr int STAGE_BYTES = SCALES_OFFSET + (FORM == FP8_GROUPS ? SWIZZLE_ALIGNMENT : 0);
    static constexpr int BLOCK_OUTPUTS = TILES * WARPGROUPS * TILE_ROWS / (Finish::GATED ? 2 : 1);
    static constexpr int BAND = 2048 / TOKENS;  // pieces along the tokens, whose operand L2 can keep
    static constexpr int PRODUCERS = DECODES ? 1 : 2;

    // What a block does of a `Work`.
    struct Part {
        int which;  // linear
        int first_row, first_token;
        int first, end;  // columns
    };

    const Matmul& matmul;
    Pipeline<STAGE_BYTES, STAGES, CLUSTER> stages;
    int live_rows, token_pieces;
    int block;  // counted from the last, as `Handover` asks
    StreamK schedule;

    DEVICE WgmmaMatmul(const Matmul& matmul, int live_rows)
        : matmul(matmul),
          stages(PRODUCERS, 4 * WARPGROUPS),
          live_rows(live_rows),
          token_pieces((live_rows + TOKENS - 1) / TOKENS),
          block(gridDim.x - 1 - blockIdx.x),
          schedule(block / CLUSTER, gridDim.x / CLUSTER, token_pieces * matmul.row_pieces[MAX_LINEARS - 1],
                   (matmul.linears[0].w.width + STEP_COLUMNS - 1) / STEP_COLUMNS, matmul.most_cuts, matmul.enough) {}

    // Neighbouring pieces have the same weights, so that those are read from memory once for a band of tokens.
    DEVICE Part part_of(const Work& work) const {
        const int in_band = BAND * matmul.row_pieces[MAX_LINEARS - 1];
        const int band_start = work.piece / in_band * BAND;
        const int band = min(BAND, token_pieces - band_start);
        const int row_piece = work.piece % in_band / band;
        const int which = (row_piece >= matmul.row_pieces[0]) + (row_piece >= matmul.row_pieces[1]);
        const int in_linear = row_piece - (which ? matmul.row_pieces[which - 1] : 0);
        return {which, (in_linear * CLUSTER + block % CLUSTER) * BLOCK_OUTPUTS,
                (band_start + work.piece % in_band % band) * TOKENS, work.first * STEP_COLUMNS,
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
            if (Finish::GATED && TILES == 1)
                strips[i] = {w, part.first_row + 8 * (4 * group + warp() % 4)};
            else
                strips[i] = strip_of_tile(w, first_row_of_tile(part, group, i / 2), i % 2);
        }
    }

    // Calls `use` with the `Formats` of a part's first and second tile.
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

    DEVICE void load_tokens(const TensorMap& x, const Part& part, int column, Barrier& landed) {
        constexpr int SCALE_BYTES = FORM == FP8_GROUPS ? 4 * TOKENS : 0;
        const int share = blockIdx.x % CLUSTER * (TOKENS / CLUSTER);
        landed.arrive_and_expect(BOXES * BOX_BYTES + SCALE_BYTES);
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const u32 to = stages.buffer() + box * BOX_BYTES + share * SWIZZLED_ROW;
            const int2 at = {column + box * BOX_COLUMNS, part.first_token + share};
            if constexpr (CLUSTER > 1)
                tma_multicast(to, x, at, landed, (1 << CLUSTER) - 1);
            else
                tma_load(to, x, at, landed);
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
            tma_load(to, map, at, landed, token_pieces > 1 ? EVICT_NORMAL : EVICT_FIRST);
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

    DEVICE void consume(int group) {
        constexpr int WARPS = 4 * WARPGROUPS;
        const Handover<TILES, TOKENS / 2> handover = {(float4*)matmul.handed_sums, matmul.handed_flags,
                                                      block * WARPS + warp() - 4, CLUSTER * WARPS};
        const StagedTiles staged = {BOX_BYTES + group * TILE_BYTES, WARPGROUPS * TILE_BYTES};
        for (Work work; schedule.next(work);) {
            const Part part = part_of(work);
            Strip strips[2 * TILES];
            find_strips(part, group, strips);

            float sums[TILES][TOKENS / 2] = {};
            if constexpr (DECODES) {
                with_formats(part, [&](auto formats) {
                    using Both = decltype(formats);
                    multiply_decoded<T, typename Both::First, typename Both::Second>(stages, BOX_BYTES, strips,
                                                                                     part.first, part.end, sums);
                });
            } else if constexpr (FORM == FP8_GROUPS) {
                multiply_fp8<F0>(stages, staged, SCALES_OFFSET, strips, part.first, part.end, sums);
            } else {
                multiply_direct<T>(stages, staged, part.first, part.end, sums);
            }

            pdl_wait();
            if (work.first > 0) {
                handover.give(sums);
                continue;
            }
            if (work.end < schedule.steps) handover.take(sums, schedule.helpers(work));
            Finish::finish(matmul, part.which, strips, part.first_token, live_rows - part.first_token, sums);
        }
    }
};

template <class T, OperandForm FORM, class Finish, int TOKENS, int TILES, int STAGES, int CLUSTER, class F0,
          class F1 = F0, class F2 = F1>
__global__ __launch_bounds__((WARPGROUPS + 1) * WARPGROUP_THREADS, 1) void matmul_wgmma(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w0, const __grid_constant__ TensorMap w1,
    const __grid_constant__ TensorMap w2, const __grid_constant__ Matmul matmul) {
    pdl_launch_dependents();
    using Block = WgmmaMatmul<T, FORM, Finish, TOKENS, TILES, STAGES, CLUSTER, F0, F1, F2>;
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

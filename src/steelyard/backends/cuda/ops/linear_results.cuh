// How a piece of a matmul on Hopper leaves its registers: written, added, or as the product of a gate.
//
// An SM sends a scattered sector to L2 as slowly as half a line, so results cross a patch of shared memory to form
// whole lines. Each way has two forms, for sums whose rows are weights or tokens; see wgmma_loops.cuh.
#pragma once
#include "common/staged_operand.cuh"
#include "common/wgmma_loops.cuh"

constexpr int CONSUMER_THREADS = WARPGROUPS * WARPGROUP_THREADS;
constexpr int WARP_PATCH_BYTES = PATCH_BYTES / (CONSUMER_THREADS / 32);

// Where a block's sums belong.
struct Piece {
    int which;  // linear
    int first_row, first_token;
};

// What both ways of finishing need.
struct Results {
    static constexpr bool PAIRS_ROWS = false;  // a warp's two strips are to be half of the piece apart

    const Matmul& matmul;
    Piece piece;
    int live_rows;
    u8* patch;
    int thread;  // among those that multiply

    DEVICE int outputs() const { return matmul.linears[piece.which].w.rows; }

    // Scales a tile whose rows are tokens, and adds the bias of its outputs.
    DEVICE void complete(float (&sums)[WIDE_TILE_ROWS / 2], const Vector& bias, int first_row) const {
#pragma unroll
        for (float& sum : sums) sum *= matmul.x_scale;
        if (!bias.data) return;
        auto bias_of = [&](int row) { return load_value(bias, min(first_row + row, outputs() - 1), 0); };
        update_by_weight_row(sums, bias_of, [](float sum, float value) { return sum + value; });
    }
};

// Writes a linear's results, or adds them. Each element has one writer; the atomic only spares it waiting for a load.
struct Write : Results {
    static constexpr bool GATED = false;
    template <bool TOKENS_AS_ROWS>
    static constexpr bool WARPS_FINISH_ALONE = true;

#define WRITE_IF(INSTRUCTION, VALUE, ...)                                                                        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " INSTRUCTION " [%1], " VALUE "; }" ::"r"((int)live), \
                 "l"(to), __VA_ARGS__)
    template <bool ADD>
    static DEVICE void write_if(bool live, float* to, float value) {
        if constexpr (ADD)
            WRITE_IF("red.global.add.f32", "%2", "f"(value));
        else
            WRITE_IF("st.global.f32", "%2", "f"(value));
    }
    template <bool ADD>
    static DEVICE void write_if(bool live, float* to, float4 four) {
        if constexpr (ADD)
            WRITE_IF("red.global.add.v4.f32", "{%2, %3, %4, %5}", "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
        else
            WRITE_IF("st.global.v4.f32", "{%2, %3, %4, %5}", "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
    }
#undef WRITE_IF

    // A warp has only 16 neighbouring outputs here, so a patch would gain little.
    template <bool ADD, int TILES, int COUNT>
    DEVICE void write_strips(const Strip (&strips)[2 * TILES], const float (&sums)[TILES][COUNT]) const {
        float biases[2 * TILES];
#pragma unroll
        for (int strip = 0; strip < 2 * TILES; strip++)
            biases[strip] = load_value(matmul.linears[piece.which].bias, strips[strip].row(), 0);
        const int pitch = outputs();
        const int first_row = strips[0].first_row + quad();
        const int first_token = piece.first_token + 2 * quad_lane();
        float* const out = matmul.outs[piece.which] + (u64)first_token * pitch + first_row;
#pragma unroll
        for (int index = 0; index < COUNT / 2; index++) {
            const int token = index / 2 * 8 + index % 2;
#pragma unroll
            for (int strip = 0; strip < 2 * TILES; strip++) {
                const int row = strips[strip].first_row - strips[0].first_row;
                const bool live = token < live_rows - first_token && row < pitch - first_row;
                const float value = sum_of(sums, strip, index) * matmul.x_scale + biases[strip];
                write_if<ADD>(live, out + token * pitch + row, value);
            }
        }
    }

    template <int TILES, int COUNT>
    DEVICE void weights_as_rows(const Strip (&strips)[2 * TILES], const float (&sums)[TILES][COUNT]) const {
        matmul.adds ? write_strips<true>(strips, sums) : write_strips<false>(strips, sums);
    }

    // In a large step all warps share a patch, which has 32 tokens at a time. A warp then calls use(turn, results) with
    // the whole piece's results for each of its tokens.
    static constexpr int TOKENS_IN_A_ROUND = 4;  // of a warp
    DEVICE int token_of_turn(int turn) const {
        return piece.first_token + turn / TOKENS_IN_A_ROUND * 32 + thread / 32 * TOKENS_IN_A_ROUND +
               turn % TOKENS_IN_A_ROUND;
    }
    template <int COUNT, class Use>
    DEVICE void for_each_token(const Strip (&strips)[2], const float (&sums)[1][COUNT], Use use) const {
        using Patch = float[32][WARPGROUPS * TILE_ROWS + 4];
        static_assert(sizeof(Patch) <= PATCH_BYTES && TOKENS_IN_A_ROUND * CONSUMER_THREADS / 32 == 32);
        Patch& shared = *(Patch*)patch;
        const Vector& bias = matmul.linears[piece.which].bias;
        const float biases[2] = {load_value(bias, strips[0].row(), 0), load_value(bias, strips[1].row(), 0)};
        auto store = [&](int round) {
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                const int row = strips[strip].first_row - piece.first_row + quad();
#pragma unroll
                for (int index = 0; index < 8; index++)
                    shared[index / 2 * 8 + 2 * quad_lane() + index % 2][row] =
                        sum_of(sums, strip, 8 * round + index) * matmul.x_scale + biases[strip];
            }
        };
        // Only the stores are unrolled, since fetching more instructions would take longer than running them.
#pragma unroll 1
        for (int round = 0; round < COUNT / 16; round++) {
            sync_threads(1, CONSUMER_THREADS);
#pragma unroll
            for (int each = 0; each < COUNT / 16; each++)
                if (each == round) store(each);
            sync_threads(1, CONSUMER_THREADS);
#pragma unroll
            for (int i = 0; i < TOKENS_IN_A_ROUND; i++)
                use(round * TOKENS_IN_A_ROUND + i, shared[thread / 32 * TOKENS_IN_A_ROUND + i]);
        }
    }

    template <int COUNT>
    DEVICE void weights_as_rows_together(const Strip (&strips)[2], const float (&sums)[1][COUNT]) const {
        if (outputs() % 4) return weights_as_rows(strips, sums);
        const int row = piece.first_row + 4 * lane();
        for_each_token(strips, sums, [&](int turn, const float* results) {
            const int token = token_of_turn(turn);
            const bool live = token < live_rows && row < outputs();
            float* to = matmul.outs[piece.which] + (u64)token * outputs() + row;
            const float4 four = ((const float4*)results)[lane()];
            write_if<true>(live && matmul.adds, to, four);
            write_if<false>(live && !matmul.adds, to, four);
        });
    }

    // A warp's patch has 8 tokens of RUN outputs. Its padding spreads stores over the banks.
    static constexpr int RUN = 64;
    using Patch = float[8][RUN + 8];
    static_assert(sizeof(Patch) <= WARP_PATCH_BYTES);

    template <bool ADD, class Value>
    DEVICE void write_patch(const Patch& from, int first_token, int first_row) const {
        constexpr int EACH = sizeof(Value) / sizeof(float);
        const int pitch = outputs();
        float* const out = matmul.outs[piece.which] + (u64)first_token * pitch + first_row;
#pragma unroll(EACH > 1 ? 4 : 1)
        for (int i = 0; i < 8 * RUN / EACH / 32; i++) {
            const int token = (32 * i + lane()) / (RUN / EACH);
            const int row = (32 * i + lane()) % (RUN / EACH) * EACH;
            const bool live = first_token + token < live_rows && first_row + row < pitch;
            write_if<ADD>(live, out + token * pitch + row, (const Value&)from[token][row]);
        }
    }

    template <bool ADD, class Value, int TILES>
    DEVICE void write_tiles(const float (&sums)[TILES][WIDE_TILE_ROWS / 2]) const {
        Patch& mine = *(Patch*)(patch + thread / 32 * WARP_PATCH_BYTES);
#pragma unroll
        for (int row = 0; row < TILES * WIDE_TILE_ROWS; row += RUN) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                __syncwarp();
#pragma unroll
                for (int j = 0; j < RUN / 8; j++) {
                    const float* two = &sums[row / WIDE_TILE_ROWS][row % WIDE_TILE_ROWS / 2 + 4 * j + 2 * half];
                    (float2&)mine[quad()][8 * j + 2 * quad_lane()] = {two[0], two[1]};
                }
                __syncwarp();
                write_patch<ADD, Value>(mine, piece.first_token + thread / 32 * 16 + 8 * half, piece.first_row + row);
            }
        }
    }

    template <int TILES>
    DEVICE void tokens_as_rows(float (&sums)[TILES][WIDE_TILE_ROWS / 2]) const {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            complete(sums[tile], matmul.linears[piece.which].bias, piece.first_row + tile * WIDE_TILE_ROWS);
        if (outputs() % 4)
            matmul.adds ? write_tiles<true, float>(sums) : write_tiles<false, float>(sums);
        else
            matmul.adds ? write_tiles<true, float4>(sums) : write_tiles<false, float4>(sums);
    }
};

// Stores four 8 x 8 matrices of 16-bit values transposed. Each lane gives a pair of each, and where one new row goes.
DEVICE void store_transposed(void* row, uint4 pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                 : "memory");
}

// Writes activation(gate) * up as the next matmul's operand, in the form FORM.
template <class Out, Activation ACTIVATION, OperandForm FORM>
struct Gate : Results {
    static constexpr bool GATED = true;
    template <bool TOKENS_AS_ROWS>
    static constexpr bool WARPS_FINISH_ALONE = TOKENS_AS_ROWS;

    DEVICE float product(float gate, float up) const {
        return gated_product<ACTIVATION>(gate, up, matmul.limit) * matmul.gated_inverse_scale;
    }

    // Thread `index` of THREADS takes its share of a patch, whose rows are padded by eight values.
    template <int THREADS, int TOKENS, int PITCH>
    DEVICE void write_patch(const u16 (&from)[TOKENS][PITCH], int first_token, int index) const {
        constexpr int LANES = (PITCH - 8) / 8;  // for a token
        static_assert(FORM != FP8_GROUPS || 8 * LANES == FP8_GROUP);
#pragma unroll
        for (int i = 0; i < TOKENS * LANES / THREADS; i++) {
            const int token = i * (THREADS / LANES) + index / LANES;
            const int row = index % LANES * 8;
            const bool live = first_token + token < live_rows;
            const uint4 pairs = (const uint4&)from[token][row];
            write_staged<Out, FORM>(matmul.gated, live, first_token + token, piece.first_row + row, outputs(), pairs);
        }
    }

    // The first half of the strips are the gate's, and the others are up's. All warps share one patch.
    template <int TILES, int COUNT>
    DEVICE void weights_as_rows(const Strip (&strips)[2 * TILES], const float (&sums)[TILES][COUNT]) const {
        constexpr int TOKENS = 2 * COUNT < 128 / TILES ? 2 * COUNT : 128 / TILES;
        using Patch = u16[TOKENS][TILES * WARPGROUPS * TILE_ROWS / 2 + 8];
        static_assert(sizeof(Patch) <= PATCH_BYTES);
        Patch& shared = *(Patch*)patch;
        float biases[2 * TILES];
#pragma unroll
        for (int strip = 0; strip < 2 * TILES; strip++)
            biases[strip] = load_value(matmul.linears[strip / TILES].bias, strips[strip].row(), 0);
        auto factor = [&](int strip, int index) { return sum_of(sums, strip, index) * matmul.x_scale + biases[strip]; };
#pragma unroll
        for (int first = 0; first < 2 * COUNT; first += TOKENS) {
            sync_threads(1, CONSUMER_THREADS);
#pragma unroll
            for (int strip = 0; strip < TILES; strip++) {
                auto value = [&](int index) { return product(factor(strip, index), factor(TILES + strip, index)); };
#pragma unroll
                for (int token = 0; token < TOKENS; token += 32) {
                    const int index = (first + token) / 4;
                    const uint4 pairs =
                        make_words([&](int j) { return Out::pack(value(index + 2 * j), value(index + 2 * j + 1)); });
                    store_transposed(&shared[token + lane()][strips[strip].first_row - piece.first_row], pairs);
                }
            }
            sync_threads(1, CONSUMER_THREADS);
            write_patch<CONSUMER_THREADS>(shared, piece.first_token + first, thread);
        }
    }

    // The first tile is the gate's, and the second is up's. Each warp has its own patch.
    DEVICE void tokens_as_rows(float (&sums)[2][WIDE_TILE_ROWS / 2]) const {
        using Patch = u16[8][WIDE_TILE_ROWS + 8];
        static_assert(sizeof(Patch) <= WARP_PATCH_BYTES);
        Patch& mine = *(Patch*)(patch + thread / 32 * WARP_PATCH_BYTES);
        complete(sums[0], matmul.linears[0].bias, piece.first_row);
        complete(sums[1], matmul.linears[1].bias, piece.first_row);
        auto value = [&](int i) { return product(sums[0][i], sums[1][i]); };
#pragma unroll
        for (int half = 0; half < 2; half++) {
            __syncwarp();
#pragma unroll
            for (int j = 0; j < WIDE_TILE_ROWS / 8; j++)
                (u32&)mine[quad()][8 * j + 2 * quad_lane()] =
                    Out::pack(value(4 * j + 2 * half), value(4 * j + 2 * half + 1));
            __syncwarp();
            write_patch<32>(mine, piece.first_token + thread / 32 * 16 + 8 * half, lane());
        }
    }
};

// The matmul for small M (few rows of activations), where reading the weights is the cost.
//
// Weights go from global memory through registers into tensor cores as the 16-row operand; the step's rows,
// called tokens here, are the 8-column one. A thread block owns two tiles of 16 weight rows and 8 * TILES
// tokens. Its warps share out the width, and their sums meet in shared memory in a fixed order.
#pragma once
#include "common/hadamard.cuh"
#include "formats/all.cuh"

// Sixteen rows of a matrix.
struct Tile {
    Matrix w;
    int first_row;
};

// One thread block's share of a matmul whose operand has the type T.
template <class T, int TILES, int WARPS>
struct SmallMatmul {
    static constexpr int TOKENS = 8 * TILES;
    static constexpr int PADDED_ROWS = 32 + 4;  // the padding spreads stores over the banks
    static constexpr int THREADS = 32 * WARPS;
    static constexpr int BLOCKS_PER_SM = (TILES <= 2 ? 16 : 8) / WARPS;
    using Sums = float[TILES][4];

    const u16* x;
    float x_scale;
    int first_token, tokens;
    int index;          // of this block's weight rows
    int starts[TILES];  // in x, of the token that this lane loads in each tile
    Sums sums[2] = {};

    DEVICE SmallMatmul(Operand x, int first_token, int tokens, int index)
        : x(x.data), x_scale(x.scale), first_token(first_token), tokens(min(tokens, TOKENS)), index(index) {}

    // Blocks that share weight rows are neighbours, so that the second finds them in L2.
    static DEVICE SmallMatmul of_step(Operand x, const int* live_rows, int token_blocks, int width) {
        pdl_launch_dependents();
        int first_token = blockIdx.x % token_blocks * TOKENS;
        SmallMatmul matmul(x, first_token, *live_rows - first_token, blockIdx.x / token_blocks);
        matmul.find_tokens(width, [](int token) { return token; });
        return matmul;
    }

    template <class RowOf>
    DEVICE void find_tokens(int width, RowOf row_of) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            starts[tile] = row_of(first_token + min(8 * tile + quad(), tokens - 1)) * width;
    }

    // Loads a stride of each tile from `first` to before `end`.
    template <class F, int N, int BLOCKS>
    static DEVICE void load(typename F::Raw (&raw)[N][2][BLOCKS], const Tile* tiles, int column, int first = 0,
                            int end = N) {
        if (column >= tiles[0].w.width) return;
#pragma unroll
        for (int n = first; n < end; n++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                // Past the last row or column, the last is read again, and its product is dropped.
                int row = min(tiles[n].first_row + 8 * half + quad(), tiles[n].w.rows - 1);
#pragma unroll
                for (int block = 0; block < BLOCKS; block++) {
                    F::template visit<Load>(raw[n][half][block], tiles[n].w, row, column + block * F::BLOCK);
                }
            }
        }
    }

    template <class F>
    static DEVICE uint4 hadamard_on_load(uint4 values) {
        return HADAMARD_ON_LOAD<F> ? hadamard<HADAMARD_ON_LOAD<F>>(Vec8::unpack<T>(values)).template pack<T>() : values;
    }

    // Multiply what a warp has loaded: one stride of N tiles.
    template <class F, int N, int BLOCKS>
    DEVICE void multiply_stride(const typename F::Raw (&raw)[N][2][BLOCKS], int column, int width, Sums* into) {
        constexpr int CHUNKS = F::BLOCK / 32;
        constexpr bool WHOLE_STRIDES = F::BLOCK == 256;
        // As in gemv.cuh, each chunk of a token that is rotated here takes the column of the quad that has it.
        uint4 rotated_x = {};
        if constexpr (HADAMARD_ON_LOAD<F> > 0) {
            const int lane_column = column + 8 * lane();
            if (lane_column < width) rotated_x = *(const uint4*)(x + starts[0] + lane_column);
            rotated_x = hadamard_on_load<F>(rotated_x);
        }
#pragma unroll
        for (int chunk = 0; chunk < F::STRIDE / 32; chunk++) {
            const int in_stride =
                IS_PAIRED<F> ? chunk / 2 * 64 + 16 * quad_lane() + chunk % 2 * 8 : 32 * chunk + 8 * quad_lane();
            const int lane_column = column + in_stride;
            uint4 b[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const u16* from = x + starts[tile] + lane_column;
                if constexpr (HADAMARD_ON_LOAD<F> > 0)
                    b[tile] = quad() == chunk ? rotated_x : uint4{};
                else
                    b[tile] = WHOLE_STRIDES || lane_column < width ? *(const uint4*)from : uint4{};
            }
            // The order of a sum's terms is free, so a lane's 8 neighbours make two fragments as they lie.
#pragma unroll
            for (int n = 0; n < N; n++) {
                uint4 upper = Staged<F>::template decode<T>(raw[n][0][chunk / CHUNKS], chunk % CHUNKS);
                uint4 lower = Staged<F>::template decode<T>(raw[n][1][chunk / CHUNKS], chunk % CHUNKS);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    T::mma(into[n][tile], {upper.x, lower.x, upper.y, lower.y}, b[tile].x, b[tile].y);
                    T::mma(into[n][tile], {upper.z, lower.z, upper.w, lower.w}, b[tile].z, b[tile].w);
                }
            }
        }
    }

    // The same for one token. Each tile's next stride is asked for as soon as its registers are free.
    template <class F, int N>
    DEVICE void multiply_gemv(typename F::Raw (&raw)[N][2][1], const Tile* tiles, int column, int next, Sums* into) {
        const int width = tiles[0].w.width;
        const int lane_column = column + GemvToken<F>::first_column();
        const uint4 values =
            hadamard_on_load<F>(lane_column < width ? *(const uint4*)(x + starts[0] + lane_column) : uint4{});
#pragma unroll
        for (int n = 0; n < N; n++) {
            gemv_block<Staged<F>>(into[n][0], raw[n][0][0], raw[n][1][0], {values});
            load<F>(raw, tiles, next, n, n + 1);
        }
    }

    // Multiply N tiles of one format. Their first weights are on the way before the previous kernel has ended.
    template <class F, int N>
    DEVICE void multiply(const Tile* tiles, Sums* into) {
        if constexpr (CAN_PAIR<F>)
            multiply_as<Paired<F>, N>(tiles, into);
        else
            multiply_as<F, N>(tiles, into);
    }

    template <class F, int N>
    DEVICE void multiply_as(const Tile* tiles, Sums* into) {
        const int width = tiles[0].w.width;
        typename F::Raw raw[N][2][F::STRIDE / F::BLOCK];
        // Even where a block has only WARPS warps: without the remainder, NVRTC 13.0 never ends for some formats.
        int column = warp() % WARPS * F::STRIDE;
        load<F>(raw, tiles, column);
        Staged<F>::stage();
        pdl_wait();

        while (column < width && tokens > 0) {
            const int next = column + WARPS * F::STRIDE;
            if constexpr (IS_GEMV<F>) {
                multiply_gemv<F>(raw, tiles, column, next, into);
            } else {
                multiply_stride<F>(raw, column, width, into);
                load<F>(raw, tiles, next);
            }
            column = next;
        }
        if constexpr (IS_GEMV<F> || HADAMARD_ON_LOAD<F> > 0) {
#pragma unroll
            for (int i = 0; i < 2 * N; i++) {
                float* pair = into[i / 2][0] + i % 2 * 2;
                pair[0] = warp_sum<4>(pair[0] + pair[1]);
            }
        }
    }

    template <class F>
    DEVICE void multiply_32_rows(const Matrix& w, int first_row) {
        Tile tiles[2] = {{w, first_row}, {w, first_row + 16}};
        multiply<F, 2>(tiles, sums);
    }

    // One tile is the gate's and the other is up's, so a block has both factors of 16 outputs.
    template <class Gate, class Up>
    DEVICE void multiply_gate_up(const Matrix& gate, Matrix up, int first_up_row) {
        // These are equal already. Saying so lets the two tiles share their address arithmetic.
        up.rows = gate.rows;
        up.width = gate.width;
        Tile tiles[2] = {{gate, 16 * index}, {up, first_up_row + 16 * index}};
        if constexpr (SAME<Gate, Up>) {
            multiply<Gate, 2>(tiles, sums);
        } else {
            multiply<Gate, 1>(tiles, sums);
            multiply<Up, 1>(tiles + 1, sums + 1);
        }
    }

    // Writes activation(gate) * up to the lane's `column`, after `multiply_gate_up`.
    template <class Out, Activation ACTIVATION>
    DEVICE void finish_gated(float bias, int outputs, int column, Operand out, float limit) {
        finish([&](u64 token, float sum) {
            float up = __shfl_down_sync(FULL_MASK, sum + bias, 16);
            int row = 16 * index + lane();
            if (lane() >= 16 || row >= outputs) return;
            out.data[token * outputs + column] =
                Out::narrow(gated_product<ACTIVATION>(sum + bias, up, limit) * out.inverse_scale);
        });
    }

    // Calls write(token, sum) for each live token, where lane i's sum is that of weight row i of the 32.
    template <class Write>
    DEVICE void finish(Write write) {
        __shared__ float partial[WARPS][TOKENS][PADDED_ROWS];
#pragma unroll
        for (int n = 0; n < 2; n++) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    partial[warp()][8 * tile + 2 * quad_lane() + i % 2][16 * n + i / 2 * 8 + quad()] = sums[n][tile][i];
                }
            }
        }
        __syncthreads();
        for (int token = warp(); token < tokens; token += WARPS) {
            float sum = 0;
#pragma unroll
            for (int from = 0; from < WARPS; from++) sum += partial[from][token][lane()];
            write((u64)(first_token + token), sum * x_scale);
        }
    }
};

#define SMALL_M_KERNEL                                                  \
    __global__ __launch_bounds__(SmallMatmul<T, TILES, WARPS>::THREADS, \
                                 SmallMatmul<T, TILES, WARPS>::BLOCKS_PER_SM) void

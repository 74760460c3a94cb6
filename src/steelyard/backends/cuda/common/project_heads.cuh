// A matmul in which each head has a matrix of its own: out[token][head] = x[token][head] @ matrix[head].T, or without
// the transposition. It reads the one stored copy in any format, whichever way it is multiplied.
//
// The grid is (tile of outputs, head, tile of tokens). A block decodes a panel of weights at a time into shared memory.
#pragma once
#include "common/fragments.cuh"
#include "formats/all.cuh"

// A panel of one head's matrix, of which a warp decodes 8 rows. A decoder wants a quad's row to be its place among
// eight, so panels start at a multiple of 8, `skew` rows before the head's first.
template <class F>
struct Panel {
    static constexpr int PITCH = PANEL_COLUMNS + 8;  // the padding keeps ldmatrix free of bank conflicts
    static constexpr int BLOCKS = PANEL_COLUMNS / F::BLOCK;
    static_assert(PANEL_COLUMNS % F::BLOCK == 0 && PANEL_ROWS == HEAD_THREADS / 4);
    Matrix w;
    int first_row, rows, skew;
    using Raw = typename F::Raw[BLOCKS];

    DEVICE Panel(const HeadMatrices& all, int head)
        : w(of_expert(all.w, all.stacked ? head : 0)),
          first_row(all.first_row + head * all.row_stride),
          rows(all.rows),
          skew(first_row % ROW_GROUP) {}

    DEVICE bool has(int row, int column) const { return (u32)(row - skew) < (u32)rows && column < w.width; }

    DEVICE void load(int2 corner, Raw& raw) const {
        const int row = corner.y + threadIdx.x / 4;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const int column = corner.x + block * F::BLOCK;
            if (corner.y + 8 * warp() < skew + rows && column < w.width)
                F::template visit<Load>(raw[block], w, min(first_row - skew + row, w.rows - 1), column);
        }
    }

    // What lies outside the head's matrix becomes zero.
    template <class T>
    DEVICE void decode(int2 corner, const Raw& raw, u16* to) const {
#pragma unroll
        for (int chunk = 0; chunk < PANEL_COLUMNS / 32; chunk++) {
            const int column = 32 * chunk + 8 * quad_lane();
            const uint4 values = F::template decode<T>(raw[chunk / (F::BLOCK / 32)], chunk % (F::BLOCK / 32));
            const bool live = has(corner.y + threadIdx.x / 4, corner.x + column);
            *(uint4*)(to + threadIdx.x / 4 * PITCH + column) = live ? values : uint4{};
        }
    }
};

// x is float32 or T. With SUMS_ROWS the sum runs down the matrix's rows, and its columns are the outputs. A block
// holds PANELS at a time, of which the first are decoded before the previous kernel has ended.
template <class T, class Out, class F, class X, bool SUMS_ROWS, int TOKENS, int PANELS>
__global__ __launch_bounds__(HEAD_THREADS, 2) void project_heads(StepView step, HeadMatrices matrices, const void* x,
                                                                 int x_pitch, u16* out) {
    constexpr int OUTPUTS = SUMS_ROWS ? PANEL_COLUMNS : PANEL_ROWS;
    constexpr int PANEL_TERMS = SUMS_ROWS ? PANEL_ROWS : PANEL_COLUMNS;
    constexpr int TERMS = PANELS * PANEL_TERMS;
    constexpr int X_PITCH = TERMS + 8;
    constexpr int PITCH = Panel<F>::PITCH;
    constexpr int TOKEN_TILES = TOKENS > 16 ? 2 : 1;  // a warp's, of 16 tokens
    constexpr int WARPS_ACROSS = HEAD_THREADS / 32 / (TOKENS / 16 / TOKEN_TILES);
    constexpr int OUTPUT_TILES = OUTPUTS / WARPS_ACROSS / 8;  // a warp's, of 8 outputs
    extern __shared__ __align__(16) u16 shared[];
    u16* weights = shared;
    u16* inputs = weights + PANELS * PANEL_ROWS * PITCH;

    pdl_launch_dependents();
    const int first_token = blockIdx.z * TOKENS;
    const int tokens = num_rows(step) - first_token;
    if (tokens <= 0) return pdl_wait();
    const Panel<F> panel(matrices, blockIdx.y);
    const int first_output = blockIdx.x * OUTPUTS;
    const int outputs = SUMS_ROWS ? panel.w.width : panel.rows;
    const int terms = SUMS_ROWS ? panel.rows : panel.w.width;
    const int term_skew = SUMS_ROWS ? panel.skew : 0;
    auto corner = [&](int term) { return SUMS_ROWS ? int2{first_output, term} : int2{term, first_output}; };
    auto head_of = [&](int token) { return (u64)(first_token + token) * gridDim.y + blockIdx.y; };

    auto copy_inputs = [&](int first_term) {
        constexpr int EACH = 16 / sizeof(typename X::Bits);
#pragma unroll
        for (int i = threadIdx.x; i < TOKENS * TERMS / EACH; i += HEAD_THREADS) {
            const int token = i / (TERMS / EACH);
            const int column = i % (TERMS / EACH) * EACH;
            const int term = first_term + column - term_skew;
            const bool live = token < tokens && (u32)term < (u32)terms;
            const auto* from = (const typename X::Bits*)x + (live ? head_of(token) * x_pitch + term : 0);
            if constexpr (SAME<X, Fp32>) {
                const float4 v = live ? *(const float4*)from : float4{};
                *(uint2*)(inputs + token * X_PITCH + column) = {T::pack(v.x, v.y), T::pack(v.z, v.w)};
            } else {
                cp_async_or_zero(inputs + token * X_PITCH + column, from, live);
            }
        }
    };

    const int warp_token = warp() / WARPS_ACROSS * 16 * TOKEN_TILES;
    const int warp_output = warp() % WARPS_ACROSS * 8 * OUTPUT_TILES;
    float sums[TOKEN_TILES][OUTPUT_TILES][4] = {};
    typename Panel<F>::Raw raw[PANELS];
#pragma unroll
    for (int i = 0; i < PANELS; i++) panel.load(corner(i * PANEL_TERMS), raw[i]);
    for (int term = 0; term < term_skew + terms; term += TERMS) {
        if (term) {
            __syncthreads();
            copy_inputs(term);
        }
#pragma unroll
        for (int i = 0; i < PANELS; i++) {
            panel.template decode<T>(corner(term + i * PANEL_TERMS), raw[i], weights + i * PANEL_ROWS * PITCH);
            panel.load(corner(term + TERMS + i * PANEL_TERMS), raw[i]);
        }
        if (!term) {
            pdl_wait();
            copy_inputs(0);
        }
        cp_async_wait_all();
#pragma unroll
        for (int k = 0; k < TERMS; k += 32) {
            uint4 a[TOKEN_TILES][2];
#pragma unroll
            for (int i = 0; i < 2 * TOKEN_TILES; i++) {
                const int token = warp_token + i / 2 * 16 + lane() % 16;
                a[i / 2][i % 2] = ldmatrix(inputs + token * X_PITCH + k + i % 2 * 16 + lane() / 16 * 8);
            }
#pragma unroll
            for (int n = 0; n < OUTPUT_TILES; n++) {
                const int output = warp_output + 8 * n;
                const u16* from = weights + k / PANEL_TERMS * PANEL_ROWS * PITCH;
                const int inner = k % PANEL_TERMS;
                const uint4 b = SUMS_ROWS ? ldmatrix_transposed(from + (inner + lane()) * PITCH + output)
                                          : ldmatrix(from + (output + lane() % 8) * PITCH + inner + lane() / 8 * 8);
#pragma unroll
                for (int m = 0; m < TOKEN_TILES; m++) {
                    T::mma(sums[m][n], a[m][0], b.x, b.y);
                    T::mma(sums[m][n], a[m][1], b.z, b.w);
                }
            }
        }
    }

    // The results pass through shared memory, so that they leave in whole lines.
    constexpr int OUT_PITCH = OUTPUTS + 8;
    static_assert(TOKENS * OUT_PITCH <= PANEL_ROWS * PITCH);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; i++) {
        u16* to = shared + (warp_token + 8 * i + quad()) * OUT_PITCH + warp_output + 2 * quad_lane();
#pragma unroll
        for (int n = 0; n < OUTPUT_TILES; n++)
            *(u32*)(to + 8 * n) = Out::pack(sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]);
    }
    __syncthreads();
    const int column = threadIdx.x % (OUTPUTS / 4) * 4;
    const int output = first_output + column - (SUMS_ROWS ? 0 : panel.skew);
    if ((u32)output >= (u32)outputs) return;
#pragma unroll 4
    for (int token = threadIdx.x / (OUTPUTS / 4); token < min(tokens, TOKENS); token += HEAD_THREADS / (OUTPUTS / 4))
        *(uint2*)(out + head_of(token) * outputs + output) = *(const uint2*)(shared + token * OUT_PITCH + column);
}

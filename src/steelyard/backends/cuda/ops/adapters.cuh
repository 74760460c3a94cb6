// LoRA adapters. A row is first shrunk to its adapter's rank, and then expanded onto each output, all in float32.
// Both grids are (part of the factor, out, tile of ROWS rows).
#pragma once
#include "common/hadamard.cuh"
#include "common/runs.cuh"

// A block's rows, which nearly always have one adapter unless they decode.
template <int ROWS>
struct AdaptedRows {
    const AdapterFactors& factors;
    int first = ROWS * blockIdx.z;
    int last;            // of the step
    int adapters[ROWS];  // 0 past that

    DEVICE AdaptedRows(const StepView& step, const AdapterFactors& factors)
        : factors(factors), last(num_rows(step) - 1) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            adapters[i] = first + i <= last ? step.words[step.rows[first + i].block_table - 1] : 0;
    }

    DEVICE int row(int i) const { return min(first + i, last); }
    DEVICE float* shrunk(int i) const {
        return factors.shrunk + ((u64)row(i) * gridDim.y + blockIdx.y) * factors.pitch;
    }
    DEVICE const Factor& factor_of(int adapter) const { return factors.each[blockIdx.y * ADAPTER_PLACES + adapter]; }

    // Calls body(adapter, factor) once for each of the rows' adapters that has a factor here.
    template <class Body>
    DEVICE void each_adapter(Body body) const {
        static_assert(ADAPTER_PLACES <= 64);
        u64 left = 0;
#pragma unroll
        for (int adapter : adapters) left |= 1ull << adapter;
        for (left &= ~1ull; left; left &= left - 1) {
            const int adapter = __ffsll(left) - 1;
            if (factor_of(adapter).rank) body(adapter, factor_of(adapter));
        }
    }
};

// Asks L2 for some values of a factor, each `threads` of which call this with their own `thread`.
DEVICE void prefetch_values(const Vector& values, u64 first, int count, int thread, int threads) {
    const int size = values.type == TYPE_FP32 ? 4 : 2;
    for (int offset = 32 * thread; offset < count * size; offset += 32 * threads)
        prefetch_l2((const u8*)values.data + first * size + offset);
}

// A thread's part of the products of a tile's rows with RANKS rows of a first factor, whose type is S.
// A rotation keeps products, so where x has been rotated for its matmul, the factor's rows are rotated too.
template <class T, class S, int ROTATION, int ROWS, int RANKS>
DEVICE void add_products(float (&sums)[ROWS][RANKS], const AdaptedRows<ROWS>& rows, const Factor& a, const u16* x,
                         int width) {
    constexpr int AT_ONCE = ROWS == 1 ? 4 : 1;
    for (int start = 8 * threadIdx.x; start < width; start += AT_ONCE * 8 * ADAPTER_THREADS) {
        Vec8 weights[AT_ONCE][RANKS];
        uint4 values[AT_ONCE][ROWS];
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; turn++) {
            const int column = start + turn * 8 * ADAPTER_THREADS;
            const int within = column < width ? column : start;
#pragma unroll
            for (int r = 0; r < RANKS; r++)
                weights[turn][r] =
                    load_as<S>(a.values.data, (u64)min(RANKS * (int)blockIdx.x + r, a.rank - 1) * width + within);
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                values[turn][i] = column < width ? *(const uint4*)(x + (u64)rows.row(i) * width + column) : uint4{};
        }
#pragma unroll
        for (int each = 0; each < AT_ONCE * RANKS; each++) {
            const Vec8 rotated = hadamard<ROTATION>(weights[each / RANKS][each % RANKS]);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                const Vec8 row = Vec8::unpack<T>(values[each / RANKS][i]);
#pragma unroll
                for (int j = 0; j < 8; j++) sums[i][each % RANKS] += rotated.at[j] * row.at[j];
            }
        }
    }
}

// shrunk = scale * x @ a.T
template <class T, int ROTATION, int ROWS, int RANKS>
__global__ __launch_bounds__(ADAPTER_THREADS) void shrink_rows(StepView step,
                                                               const __grid_constant__ AdapterFactors factors,
                                                               Operand x, int width) {
    constexpr int WARPS = ADAPTER_THREADS / 32;
    __shared__ float partial[WARPS][ROWS][RANKS];
    pdl_launch_dependents();
    const AdaptedRows<ROWS> rows(step, factors);
    if (const Factor& a = rows.factor_of(rows.adapters[0]); ROWS == 1 && blockIdx.x < a.rank)
        prefetch_values(a.values, (u64)blockIdx.x * width, width, threadIdx.x, ADAPTER_THREADS);
    pdl_wait();

    rows.each_adapter([&](int adapter, const Factor& a) {
        float sums[ROWS][RANKS] = {};
        if (a.values.type == TYPE_FP32) add_products<T, Fp32, ROTATION>(sums, rows, a, x.data, width);
        if (a.values.type == TYPE_FP16) add_products<T, Fp16, ROTATION>(sums, rows, a, x.data, width);
        if (a.values.type == TYPE_BF16) add_products<T, Bf16, ROTATION>(sums, rows, a, x.data, width);
#pragma unroll
        for (int each = 0; each < ROWS * RANKS; each++) {
            const float sum = warp_sum(sums[each / RANKS][each % RANKS]);
            if (lane() == 0) partial[warp()][each / RANKS][each % RANKS] = sum;
        }
        __syncthreads();
        const int r = RANKS * blockIdx.x + threadIdx.x;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            if (threadIdx.x >= RANKS || rows.adapters[i] != adapter) continue;
            float sum = 0;
#pragma unroll
            for (int from = 0; from < WARPS; from++) sum += partial[from][i][threadIdx.x];
            rows.shrunk(i)[r] = r < a.rank ? sum * x.scale * a.scale : 0;
        }
        __syncthreads();
    });
}

// Eight values of an output's row of a second factor, with zeros past its end.
DEVICE Vec8 load_ranks(const Factor& b, int output, int first) {
    if (b.rank % 8 == 0) return load_vec8(b.values, output * b.rank + first);
    Vec8 values;
#pragma unroll
    for (int j = 0; j < 8; j++)
        values.at[j] = first + j < b.rank ? load_value(b.values, output * b.rank + first + j, 0) : 0;
    return values;
}

// out += shrunk @ b.T, where a thread has one output.
template <int ROWS>
__global__ __launch_bounds__(ADAPTER_THREADS) void expand_rows(StepView step,
                                                               const __grid_constant__ AdapterFactors factors,
                                                               const __grid_constant__ Pieces outs) {
    pdl_launch_dependents();
    const AdaptedRows<ROWS> rows(step, factors);
    const int width = outs.widths[blockIdx.y];
    const int output = blockIdx.x * ADAPTER_THREADS + threadIdx.x;
    if (const Factor& b = rows.factor_of(rows.adapters[0]); ROWS == 1 && output < width)
        prefetch_values(b.values, (u64)output * b.rank, b.rank, 0, 1);
    pdl_wait();
    if (output >= width) return;

    rows.each_adapter([&](int adapter, const Factor& b) {
        float sums[ROWS] = {};
#pragma unroll 2
        for (int first = 0; first < b.rank; first += 8) {
            const Vec8 weights = load_ranks(b, output, first);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                const Vec8 shrunk = Vec8::load(rows.shrunk(i) + first);
#pragma unroll
                for (int j = 0; j < 8; j++) sums[i] += weights.at[j] * shrunk.at[j];
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            // Each element has one writer; the atomic only spares it waiting for a load.
            if (rows.adapters[i] == adapter)
                atomicAdd(outs.data[blockIdx.y] + (u64)rows.row(i) * width + output, sums[i]);
        }
    });
}

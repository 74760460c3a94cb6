// LoRA adapters. A row is first shrunk to its adapter's rank, and then expanded onto each output, all in float32.
//
// A small step does both within the base's matmul: some blocks shrink, and all expand as they write. A shrunk value is
// then its own flag: it is NOT_YET until it has been written.
#pragma once
#include "common/hadamard.cuh"
#include "common/runs.cuh"

constexpr u32 NOT_YET = 0xffffffff;  // a NaN that no arithmetic gives

// The factors' type is S: Fp32, Fp16 or Bf16, with ranks that are multiples of 8. Or it is this, and each has its own.
struct Mixed {};

DEVICE int adapter_of(const StepView& step, int row) { return step.words[step.rows[row].block_table - 1]; }

DEVICE const Update& update_of(const Updates& updates, int out, int adapter) {
    return updates.each[adapter * MOST_OUTS + out];
}

DEVICE float* shrunk_of(const Updates& updates, int out, int row) {
    return updates.shrunk + ((u64)row * updates.outs + out) * updates.pitch;
}

// Asks L2 for some values of a factor, each `threads` of which call this with their own `thread`.
DEVICE void prefetch_values(const Vector& values, u64 first, int count, int thread, int threads) {
    const int size = values.type == TYPE_FP32 ? 4 : 2;
#pragma unroll 1
    for (int offset = 32 * thread; offset < count * size; offset += 32 * threads)
        prefetch_l2((const u8*)values.data + first * size + offset);
}

// A tile of rows, which nearly always have one adapter unless they decode.
template <int ROWS>
struct AdaptedRows {
    int first;
    int last;            // of the step
    int adapters[ROWS];  // 0 past that

    DEVICE AdaptedRows(const StepView& step, int tile) : first(ROWS * tile), last(num_rows(step) - 1) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) adapters[i] = first + i <= last ? adapter_of(step, first + i) : 0;
    }

    DEVICE int row(int i) const { return min(first + i, last); }

    // Calls body(adapter, update) for each of the rows' adapters that updates an out. Blocks may take them in turns.
    template <class Body>
    DEVICE void each_adapter(const Updates& updates, int out, Body body, int turn = 0, int turns = 1) const {
        static_assert(ADAPTER_PLACES <= 64);
        u64 left = 0;
#pragma unroll
        for (int adapter : adapters) left |= 1ull << adapter;
        left &= ~1ull;
        for (int nth = 0; left; left &= left - 1, nth++) {
            const int adapter = __ffsll(left) - 1;
            const Update& update = update_of(updates, out, adapter);
            if (nth % turns == turn && update.rank) body(adapter, update);
        }
    }
};

// One block's part of shrunk = scale * x @ a.T: RANKS ranks of one out, for a tile of ROWS rows.
template <class T, class S, int ROTATION, int ROWS, int RANKS, int THREADS>
struct Shrink {
    using Factor = S;
    using Sums = float[ROWS][RANKS];

    AdaptedRows<ROWS> rows;
    int first_rank, out, turn;

    // Blocks are numbered by their ranks, then their out, their turn at the adapters and their tile.
    DEVICE Shrink(const StepView& step, const Updates& updates)
        : rows(step, blockIdx.x / (updates.pitch / RANKS * updates.outs * updates.turns)) {
        const int parts = updates.pitch / RANKS;
        first_rank = blockIdx.x % parts * RANKS;
        out = blockIdx.x / parts % updates.outs;
        turn = blockIdx.x / (parts * updates.outs) % updates.turns;
    }

    // A thread's part of the products with a first factor whose type is A.
    // A rotation keeps products, so where x has been rotated for its matmul, the factor's rows are rotated too.
    template <class A>
    DEVICE void add_products(Sums& sums, const Update& update, const u16* x, int width) const {
        constexpr int AT_ONCE = ROWS == 1 ? 2 : 1;
        for (int start = 8 * threadIdx.x; start < width; start += AT_ONCE * 8 * THREADS) {
            Vec8 weights[AT_ONCE][RANKS];
            uint4 values[AT_ONCE][ROWS];
#pragma unroll
            for (int run = 0; run < AT_ONCE; run++) {
                const int column = start + run * 8 * THREADS;
                const int within = column < width ? column : start;
#pragma unroll
                for (int r = 0; r < RANKS; r++)
                    weights[run][r] = load_as<A>(update.a, (u64)min(first_rank + r, update.rank - 1) * width + within);
#pragma unroll
                for (int i = 0; i < ROWS; i++)
                    values[run][i] = column < width ? *(const uint4*)(x + (u64)rows.row(i) * width + column) : uint4{};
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

    DEVICE void write(const Sums& sums, const Updates& updates, int adapter, int rank, float scale) const {
        __shared__ Sums partial[THREADS / 32];
#pragma unroll
        for (int each = 0; each < ROWS * RANKS; each++) {
            const float sum = warp_sum(sums[each / RANKS][each % RANKS]);
            if (lane() == 0) partial[warp()][each / RANKS][each % RANKS] = sum;
        }
        __syncthreads();
        bool writes = false;
#pragma unroll
        for (int i = 0; i < ROWS; i++) writes |= threadIdx.x / RANKS == i && rows.adapters[i] == adapter;
        if (writes) {
            const int i = threadIdx.x / RANKS;
            const int r = threadIdx.x % RANKS;
            float sum = 0;
#pragma unroll
            for (const Sums& of_warp : partial) sum += of_warp[i][r];
            volatile float* shrunk = shrunk_of(updates, out, rows.row(i));
            shrunk[first_rank + r] = first_rank + r < rank ? sum * scale : 0;
        }
        __syncthreads();
    }

    DEVICE void run(const Updates& updates, const Operand& x, int width) const {
        auto prefetch = [&](int, const Update& update) {
            const int ranks = min(RANKS, update.rank - first_rank);
            prefetch_values({update.a, update.a_type}, (u64)first_rank * width, ranks * width, threadIdx.x, THREADS);
        };
        auto multiply = [&](int adapter, const Update& update) {
            Sums sums = {};
            if constexpr (!SAME<S, Mixed>)
                add_products<S>(sums, update, x.data, width);
            else if (update.a_type == TYPE_FP32)
                add_products<Fp32>(sums, update, x.data, width);
            else if (update.a_type == TYPE_FP16)
                add_products<Fp16>(sums, update, x.data, width);
            else
                add_products<Bf16>(sums, update, x.data, width);
            write(sums, updates, adapter, update.rank, x.scale * update.scale);
        };
        if (rows.first == 0) rows.each_adapter(updates, out, prefetch, turn, updates.turns);
        pdl_wait();
        rows.each_adapter(updates, out, multiply, turn, updates.turns);
    }
};

// Eight values of an output's row of a second factor, with zeros past its end.
template <class S>
DEVICE Vec8 load_ranks(const Update& update, int output, int first) {
    const int start = output * update.rank + first;
    if (first >= update.rank) return {};
    if constexpr (!SAME<S, Mixed>) {
        return load_as<S>(update.b, start);
    } else {
        const Vector b = {update.b, update.b_type};
        if (update.rank % 8 == 0) return load_vec8(b, start);
        Vec8 values;
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] = first + i < update.rank ? load_value(b, start + i, 0) : 0;
        return values;
    }
}

// What an update adds to one output, once the row has been shrunk. A whole warp calls this. Each 8 of its lanes have
// one out, and wait for 16 shrunk values at a time between them.
template <class S>
DEVICE float expand_when_shrunk(const Updates& updates, int out, int adapter, int row, int output) {
    const Update& update = update_of(updates, out, adapter);
    const int own = 2 * (lane() % 8);
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < updates.pitch; first += 16) {
        const volatile u64* shrunk = (const u64*)(shrunk_of(updates, out, row) + first + own);
        u64 pair = first + own < update.rank ? *shrunk : 0;
        const Vec8 weights[2] = {load_ranks<S>(update, output, first), load_ranks<S>(update, output, first + 8)};
        while ((u32)pair == NOT_YET || pair >> 32 == NOT_YET) pair = *shrunk;
#pragma unroll
        for (int r = 0; r < 16; r++)
            sum += weights[r / 8].at[r % 8] * __shfl_sync(FULL_MASK, __uint_as_float(pair >> 32 * (r % 2)), r / 2, 8);
    }
    return sum;
}

// Once in a step, for the shrunk rows of all its matmuls. A thread marks four values.
__global__ __launch_bounds__(ADAPTER_THREADS) void mark_not_shrunk(unsigned* values, int count) {
    pdl_launch_dependents();
    pdl_wait();
    const int first = 4 * (blockIdx.x * ADAPTER_THREADS + threadIdx.x);
    if (first < count) *(uint4*)(values + first) = {NOT_YET, NOT_YET, NOT_YET, NOT_YET};
}

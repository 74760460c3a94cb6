// How a stage of `matvec` brings its token into shared memory, with the norm before it.
#pragma once
#include "common/hopper.cuh"
#include "common/row_share.cuh"

// The warps that multiply: all but the last, which fetches weights.
struct Consumers {
    static constexpr int THREADS = 32 * MATVEC_WARPS;

    static DEVICE int count() { return THREADS; }
    static DEVICE void sync() { sync_threads(1, THREADS); }
    // A `sync` must come between two of these.
    static DEVICE float sum(float value) {
        __shared__ float sums[MATVEC_WARPS];
        value = warp_sum(value);
        if (lane() == 0) sums[warp()] = value;
        sync();
        return warp_sum(lane() < MATVEC_WARPS ? sums[lane()] : 0);
    }
};

// In both kinds, the operand has the type T, a thread moves RUNS runs of eight, and `load` calls wait() before it reads
// what another stage or kernel wrote.
template <class T, int RUNS>
struct PlainToken {
    using Type = T;

    template <class Wait>
    static DEVICE void load(const Token& token, u16* x, Wait wait) {
        auto column = [](int run) { return 8 * (run * Consumers::THREADS + (int)threadIdx.x); };
        wait();
        uint4 values[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (column(run) < token.width) values[run] = *(const uint4*)(token.operand.data + column(run));
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (column(run) < token.width) *(uint4*)(x + column(run)) = values[run];
        }
    }
};

// With a HEAD_SIZE, the token is norm(x) * silu(gate), head by head.
template <class T, int RUNS, int HEAD_SIZE>
struct NormedToken {
    using Type = T;
    using Row = Share<RUNS, Consumers>;

    // Neighbouring lanes hold a head.
    static DEVICE void normalize_and_gate_heads(Row& values, const Row& scale, const Row& gates, float eps) {
        float inverses[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float squares = 0;
#pragma unroll
            for (float value : values.runs[run].at) squares += value * value;
            inverses[run] = rsqrtf(warp_sum<HEAD_SIZE / 8>(squares) / HEAD_SIZE + eps);
        }
        values.update([&](float value, int run, int i) {
            return value * inverses[run] * scale.runs[run].at[i] * apply_activation<SILU>(gates.runs[run].at[i]);
        });
    }

    template <class Wait>
    static DEVICE void load(const Token& token, u16* x, Wait wait) {
        const Vector& stored = token.norm.scale;
        const int stored_bytes = (HEAD_SIZE ? HEAD_SIZE : token.width) * (stored.type == TYPE_FP32 ? 4 : 2);
        if (64 * threadIdx.x < stored_bytes) prefetch_l2((const u8*)stored.data + 64 * threadIdx.x);
        wait();
        Row values = Row::load(token.unnormed, token.width);
        Row scale = Row::read(
            token.width, [&](int column) { return load_vec8(stored, HEAD_SIZE ? column & (HEAD_SIZE - 1) : column); });
        scale.update([&](float value, int, int) { return value + token.norm.offset; });
        if constexpr (HEAD_SIZE > 0)
            normalize_and_gate_heads(values, scale, Row::load(token.gate, token.width), token.norm.eps);
        else
            values.normalize(scale, token.norm.eps);
        values.template store<T>(x, 0);
        if (blockIdx.x == 0 && token.operand.data) values.template store<T>(token.operand.data, 0);
    }
};

// The gated delta rule for few rows, token by token, where moving the state is the cost.
#pragma once
#include "step.cuh"

struct Delta {
    const float *q, *k, *v, *beta, *dt;
    float* out;
    float* state;  // a slot is [head][value's channel][key's channel]
    Vector rate, bias;
    int heads, key_heads, value_size, exponentiated, tiled;

    DEVICE int key_head(int head) const { return tiled ? head % key_heads : head / (heads / key_heads); }
    DEVICE float* kept(int slot, int head, int channel, int key_size) const {
        return state + (((u64)slot * heads + head) * value_size + channel) * key_size;
    }
    DEVICE float log_decay(u64 row, int head) const {
        float step = dt[row * heads + head] + bias.at(head, 0), stored = rate.at(head, 0);
        return (exponentiated ? stored : -expf(stored)) * (step > 20 ? step : log1pf(expf(step)));
    }
};

// The grid is (16 channels of a head's values, head, span). Eight lanes keep one channel's state in registers for
// the whole span. Tokens come through shared memory sixteen at a time.
template <int KEY_SIZE> __global__ __launch_bounds__(128) void delta_rows(Step step, Delta op) {
    constexpr int EACH = (KEY_SIZE + 31) / 32, CHUNK = 16;
    __shared__ float4 queries[CHUNK][8 * EACH], keys[CHUNK][8 * EACH];
    __shared__ float values[CHUNK][16], decays[CHUNK], betas[CHUNK];
    let_next_start();
    const int head = blockIdx.y, part = threadIdx.x % 8, group = threadIdx.x / 8, channel = 16 * blockIdx.x + group;
    const Span span = blockIdx.z < step.span_count() ? step.spans[blockIdx.z] : Span{};
    auto holds = [&](int j) { return 32 * j + 4 * part < KEY_SIZE; };
    auto kept = [&](int slot, int j) -> float4& {
        return ((float4*)op.kept(slot, head, channel, KEY_SIZE))[8 * j + part];
    };
    const bool real = channel < op.value_size && span.rows;
    float4 state[EACH];
    UNROLL for (int j = 0; j < EACH; j++)
        state[j] = real && holds(j) && span.source >= 0 ? kept(span.source, j) : float4{};
    auto keep = [&](int slot) {
        UNROLL for (int j = 0; j < EACH; j++) {
            if (real && holds(j)) kept(slot, j) = state[j];
        }
    };
    auto dot = [](float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; };
    await_previous();

    for (int first = 0; first < span.rows; first += CHUNK) {
        const int count = min(CHUNK, span.rows - first);
        __syncthreads();
        if (4 * warp() < count) {  // each eight lanes stage one token
            const u64 row = span.first_row + first + min(group, count - 1);
            const u64 start = (row * op.key_heads + op.key_head(head)) * KEY_SIZE;
            float4 q[EACH], k[EACH];
            float q_squares = 0, k_squares = 0;
            UNROLL for (int j = 0; j < EACH; j++) {
                q[j] = holds(j) ? ((const float4*)(op.q + start))[8 * j + part] : float4{};
                k[j] = holds(j) ? ((const float4*)(op.k + start))[8 * j + part] : float4{};
                q_squares += dot(q[j], q[j]), k_squares += dot(k[j], k[j]);
            }
            const float per_q = rsqrtf((sum_across<8>(q_squares) + 1e-6f) * KEY_SIZE);
            const float per_k = rsqrtf(sum_across<8>(k_squares) + 1e-6f);
            UNROLL for (int j = 0; j < EACH; j++) {
                queries[group][8 * j + part] = {q[j].x * per_q, q[j].y * per_q, q[j].z * per_q, q[j].w * per_q};
                keys[group][8 * j + part] = {k[j].x * per_k, k[j].y * per_k, k[j].z * per_k, k[j].w * per_k};
            }
            for (int i = part; i < 16; i += 8) {
                int own = min(16 * (int)blockIdx.x + i, op.value_size - 1);
                values[group][i] = op.v[(row * op.heads + head) * op.value_size + own];
            }
            decays[group] = expf(op.log_decay(row, head));
            betas[group] = activated<SIGMOID>(op.beta[row * op.heads + head]);
        }
        __syncthreads();

#pragma unroll 2
        for (int token = 0; token < count; token++) {
            const float decay = decays[token];
            float recalled = 0, result = 0;
            UNROLL for (int j = 0; j < EACH; j++)
                recalled += dot(state[j], keys[token][8 * j + part]);
            const float change = betas[token] * (values[token][group] - decay * sum_across<8>(recalled));
            UNROLL for (int j = 0; j < EACH; j++) {
                const float4 k = keys[token][8 * j + part], s = state[j];
                state[j] = {s.x * decay + k.x * change, s.y * decay + k.y * change, s.z * decay + k.z * change,
                            s.w * decay + k.w * change};
                result += dot(state[j], queries[token][8 * j + part]);
            }
            result = sum_across<8>(result);
            const u64 row = span.first_row + first + token;
            if (real && part == 0) op.out[(row * op.heads + head) * op.value_size + channel] = result;
            if (first + token + 1 == span.snapshot_rows) keep(span.snapshot);
        }
    }
    keep(span.own);
}

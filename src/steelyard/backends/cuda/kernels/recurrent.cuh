// The causal convolution and the gated delta rule.
#pragma once
#include "step.cuh"

// The grid is (row, channels), and a slot of the history is [earlier token][channel]. The thread of a span's first
// row also takes every other row that reaches into the history, and so is alone in touching it.
template <int TAPS, int ACTIVATION>
__global__ void convolve(Step step, Pieces inputs, Vector all_taps, int channels, float* history, Pieces outs) {
    let_next_start();
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    const bool live = blockIdx.x < step.row_count() && channel < channels;
    const Span span = live ? step.spans[step.rows[blockIdx.x].span] : Span{};
    const int row = blockIdx.x - span.first_row;
    auto kept = [&](int slot, int i) -> float& { return history[((u64)slot * (TAPS - 1) + i) * channels + channel]; };
    float taps[TAPS], earlier[TAPS - 1];
    UNROLL for (int i = 0; i < TAPS; i++) {
        taps[i] = live ? all_taps.at(channel * TAPS + i, 0) : 0;
        if (i < TAPS - 1) earlier[i] = live && row == 0 && span.source >= 0 ? kept(span.source, i) : 0;
    }
    await_previous();
    if (!live || (row > 0 && row < TAPS - 1)) return;

    const Pieces::Column x = inputs.column(channel), y = outs.column(channel);
    auto input = [&](int at) {
        float value = at >= 0 ? x[span.first_row + at] : 0;
        UNROLL for (int i = 0; i < TAPS - 1; i++)
            value = at == i - (TAPS - 1) ? earlier[i] : value;
        return value;
    };
    for (int at = row; at < (row ? row + 1 : min(span.rows, TAPS - 1)); at++) {
        float sum = 0;
        UNROLL for (int i = 0; i < TAPS; i++)
            sum += taps[i] * input(at - (TAPS - 1) + i);
        y[span.first_row + at] = activated<ACTIVATION>(sum);
    }
    if (row) return;
    UNROLL for (int i = 0; i < TAPS - 1; i++) {
        kept(span.own, i) = input(span.rows - (TAPS - 1) + i);
        if (span.snapshot_rows) kept(span.snapshot, i) = input(span.snapshot_rows - (TAPS - 1) + i);
    }
}

struct Delta {
    const float *q, *k, *v, *beta, *dt;
    float* out;
    float* state;  // a slot is [head][value's channel][key's channel]
    Vector rate, bias;
    int heads, key_heads, value_size, exponentiated, tiled;

    DEVICE int key_head(int head) const { return tiled ? head % key_heads : head / (heads / key_heads); }
    DEVICE float log_decay(u64 row, int head) const {
        float step = dt[row * heads + head] + bias.at(head, 0), stored = rate.at(head, 0);
        return (exponentiated ? stored : -expf(stored)) * (step > 20 ? step : log1pf(expf(step)));
    }
};

// The grid is (16 channels of a head's values, head, span). Eight lanes keep one channel's state in registers for
// the whole span. Tokens come through shared memory a chunk at a time.
template <int KEY_SIZE, int CHUNK> __global__ __launch_bounds__(128) void delta_rule(Step step, Delta op) {
    constexpr int EACH = (KEY_SIZE + 31) / 32;
    __shared__ float4 queries[CHUNK][8 * EACH], keys[CHUNK][8 * EACH];
    __shared__ float values[CHUNK][16], decays[CHUNK], betas[CHUNK];
    let_next_start();
    const int head = blockIdx.y, part = threadIdx.x % 8, group = threadIdx.x / 8, channel = 16 * blockIdx.x + group;
    const Span span = blockIdx.z < step.span_count() ? step.spans[blockIdx.z] : Span{};
    auto holds = [&](int j) { return 32 * j + 4 * part < KEY_SIZE; };
    auto kept = [&](int slot, int j) -> float4& {
        return ((float4*)(op.state + (((u64)slot * op.heads + head) * op.value_size + channel) * KEY_SIZE))[8 * j + part];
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
        UNROLL for (int token = group; token < max(CHUNK, 16); token += 16) {
            const u64 row = span.first_row + first + min(token, count - 1);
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
            if (token >= count) continue;
            UNROLL for (int j = 0; j < EACH; j++) {
                queries[token][8 * j + part] = {q[j].x * per_q, q[j].y * per_q, q[j].z * per_q, q[j].w * per_q};
                keys[token][8 * j + part] = {k[j].x * per_k, k[j].y * per_k, k[j].z * per_k, k[j].w * per_k};
            }
            for (int i = part; i < 16; i += 8) {
                int own = min(16 * (int)blockIdx.x + i, op.value_size - 1);
                values[token][i] = op.v[(row * op.heads + head) * op.value_size + own];
            }
            decays[token] = expf(op.log_decay(row, head));
            betas[token] = activated<SIGMOID>(op.beta[row * op.heads + head]);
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

// The gated delta rule for short spans.
#pragma once
#include "common/delta_rule.cuh"

// The recurrent form, token by token, where moving the state is the cost. The grid is (16 channels of a head's values,
// head, span). Eight lanes keep one channel's state in registers for the whole span.
// Tokens come through shared memory sixteen at a time.
template <int KEY_SIZE, bool BY_CHANNEL>
__global__ __launch_bounds__(DELTA_THREADS) void delta_rule_recurrent(StepView step, Delta op, int longest) {
    constexpr int EACH = (KEY_SIZE + 31) / 32;
    __shared__ float4 queries[CHUNK][8 * EACH];
    __shared__ float4 keys[CHUNK][8 * EACH];
    __shared__ float values[CHUNK][16];
    __shared__ __align__(16) float decays[CHUNK][BY_CHANNEL ? 32 * EACH : 1];
    __shared__ float betas[CHUNK];
    __shared__ int snapshots[CHUNK];
    pdl_launch_dependents();
    const int head = blockIdx.y;
    const int part = threadIdx.x % 8;
    const int group = threadIdx.x / 8;
    const int channel = 16 * blockIdx.x + group;
    const SpanEntry span = short_span(step, blockIdx.z, longest);
    const LogDecay<KEY_SIZE, BY_CHANNEL> log_decay(op, head);
    auto holds = [&](int j) { return 32 * j + 4 * part < KEY_SIZE; };
    auto kept = [&](int slot, int j) -> float4& {
        return ((float4*)state_of(op, slot, head, channel, KEY_SIZE))[8 * j + part];
    };
    const bool real = channel < op.value_size && span.rows;
    float4 state[EACH];
#pragma unroll
    for (int j = 0; j < EACH; j++)
        state[j] = real && holds(j) && span.source_slot >= 0 ? kept(span.source_slot, j) : float4{};
    auto keep = [&](int slot) {
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            if (real && holds(j)) kept(slot, j) = state[j];
        }
    };
    auto dot = [](float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; };
    pdl_wait();

    for (int first = 0; first < span.rows; first += CHUNK) {
        const int count = min(CHUNK, span.rows - first);
        __syncthreads();
        if (BY_CHANNEL && threadIdx.x < 32 * EACH) {
#pragma unroll 4
            for (int token = 0; token < count; token++) {
                const int key = min((int)threadIdx.x, KEY_SIZE - 1);
                decays[token][threadIdx.x] = expf(log_decay.at(span.first_row + first + token, key));
            }
        }
        if (4 * warp() < count) {  // each eight lanes stage one token
            const u64 row = span.first_row + first + min(group, count - 1);
            const u64 start = (row * op.key_heads + key_head(op, head)) * KEY_SIZE;
            float4 q[EACH];
            float4 k[EACH];
            float q_squares = 0;
            float k_squares = 0;
#pragma unroll
            for (int j = 0; j < EACH; j++) {
                q[j] = holds(j) ? ((const float4*)(op.q + start))[8 * j + part] : float4{};
                k[j] = holds(j) ? ((const float4*)(op.k + start))[8 * j + part] : float4{};
                q_squares += dot(q[j], q[j]);
                k_squares += dot(k[j], k[j]);
            }
            const float per_q = rsqrtf((warp_sum<8>(q_squares) + 1e-6f) * KEY_SIZE);
            const float per_k = rsqrtf(warp_sum<8>(k_squares) + 1e-6f);
#pragma unroll
            for (int j = 0; j < EACH; j++) {
                queries[group][8 * j + part] = {q[j].x * per_q, q[j].y * per_q, q[j].z * per_q, q[j].w * per_q};
                keys[group][8 * j + part] = {k[j].x * per_k, k[j].y * per_k, k[j].z * per_k, k[j].w * per_k};
            }
            for (int i = part; i < 16; i += 8) {
                int value_channel = min(16 * (int)blockIdx.x + i, op.value_size - 1);
                values[group][i] = op.v[(row * op.heads + head) * op.value_size + value_channel];
            }
            snapshots[group] = slot_after(step, row);
            if (!BY_CHANNEL) decays[group][0] = expf(log_decay.at(row));
            betas[group] = apply_activation<SIGMOID>(op.beta[row * op.heads + head]);
        }
        __syncthreads();

#pragma unroll 2
        for (int token = 0; token < count; token++) {
#pragma unroll
            for (int j = 0; j < BY_CHANNEL * EACH; j++) {
                const float4 d = ((const float4*)decays[token])[8 * j + part];
                state[j] = {state[j].x * d.x, state[j].y * d.y, state[j].z * d.z, state[j].w * d.w};
            }
            const float decay = BY_CHANNEL ? 1 : decays[token][0];
            float recalled = 0;
            float result = 0;
#pragma unroll
            for (int j = 0; j < EACH; j++) recalled += dot(state[j], keys[token][8 * j + part]);
            const float change = betas[token] * (values[token][group] - decay * warp_sum<8>(recalled));
#pragma unroll
            for (int j = 0; j < EACH; j++) {
                const float4 k = keys[token][8 * j + part];
                const float4 s = state[j];
                state[j] = {s.x * decay + k.x * change, s.y * decay + k.y * change, s.z * decay + k.z * change,
                            s.w * decay + k.w * change};
                result += dot(state[j], queries[token][8 * j + part]);
            }
            result = warp_sum<8>(result);
            const u64 row = span.first_row + first + token;
            if (real && part == 0) op.out[(row * op.heads + head) * op.value_size + channel] = result;
            if (snapshots[token] >= 0) keep(snapshots[token]);
        }
    }
    keep(span.own_slot);
}

// The gated delta rule for long spans, 16 tokens at a time on tensor cores (arXiv 2412.06464, section 3).
//
// With g a chunk's running sum of log decays, S the state before it, and rows of unit keys K and queries Q:
//
//     A[t][j] = beta[t] exp(g[t] - g[j]) K[t] . K[j]   for j < t        T = inverse(1 + A) diag(beta)
//     P[t][j] = exp(g[t] - g[j]) Q[t] . K[j]           for j <= t       U = T (V - exp(g) K S)
//     out = exp(g) Q S + P U                                            S = exp(g[15]) S + (exp(g[15] - g) K)' U
//
// Where each channel has a decay of its own, the factors exp(...) go inside the sums over the channels.
//
// One kernel works out all that does not depend on S, for every chunk at once. The other carries S along them.
#pragma once
#include "common/delta_rule.cuh"

// A chunk of one head, as right-hand tensor-core fragments: each has a uint4 for each lane, and makes 16 columns.
template <int KEY_SIZE>
struct Chunk {
    static constexpr int SLICES = (KEY_SIZE + 15) / 16;
    static constexpr int KEYS = 0;
    static constexpr int QUERIES = SLICES;
    static constexpr int UPDATES = 2 * SLICES;
    static constexpr int T = 3 * SLICES;
    static constexpr int P = T + 1;
    static constexpr int DECAY =
        T + 2;  // over the chunk: the head's for each lane, or four channels' for each of a quad
    static constexpr int SIZE = 32 * (DECAY + 1);
};

DEVICE u32 transposed(u32 pairs) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
    return pairs;
}

// c += a @ b, where all three are 16 by 16.
DEVICE void multiply_square(float (*c)[4], uint4 a, uint4 b) {
    Fp16::mma(c[0], a, b.x, b.y);
    Fp16::mma(c[1], a, b.z, b.w);
}

DEVICE uint4 as_left(const float (*c)[4]) {
    return {Fp16::pack(c[0][0], c[0][1]), Fp16::pack(c[0][2], c[0][3]), Fp16::pack(c[1][0], c[1][1]),
            Fp16::pack(c[1][2], c[1][3])};
}

DEVICE uint4 transpose_as_right(uint4 left) { return {left.x, left.z, left.y, left.w}; }

// A lane has eight elements of a square whose rows are tokens: `x[i / 4][i % 4]` is of the token quad + i / 2 % 2 * 8.
using Square = float[2][4];

// Turns each column into its running sum over the tokens.
DEVICE void sum_over_tokens(Square& x) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float& sum = x[i / 4][i % 4];
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2) {
            const float earlier = __shfl_up_sync(FULL_MASK, sum, 4 * distance);
            if (quad() >= distance) sum += earlier;
        }
        if (i / 2 % 2) sum += __shfl_sync(FULL_MASK, x[i / 4][i % 2], 28 + quad_lane());
    }
}

// For j <= t, adds to kk[t][j] the sum over a slice's channels of exp(g[t] - g[j]) k[t] k[j], and to qk likewise.
//
// A matmul needs that factor as one for t times one for j, and exp(-g[j]) may overflow. So the chunk is halved, again
// and again. Pairs that a cut divides take exp(g[t] - g[cut]) exp(g[cut] - g[j]), and neither of these exceeds 1.
DEVICE void add_decayed_products(const Square& q, const Square& k, const Square& g, Square& kk, Square& qk) {
#pragma unroll
    for (int level = 0; level < 5; level++) {
        const int half = 8 >> level;  // tokens on each side of a cut; 0 for the pairs with j = t
        Square queries, keys;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int cut_quad = (quad() & -2 * half) + half - 1;
            const float from = g[i / 4][half == 8 ? i % 2 : i % 4];
            const float at_cut = half ? __shfl_sync(FULL_MASK, from, 4 * cut_quad + quad_lane()) : from;
            const float factor = __expf(-fabsf(g[i / 4][i % 4] - at_cut));
            queries[i / 4][i % 4] = q[i / 4][i % 4] * factor;
            keys[i / 4][i % 4] = k[i / 4][i % 4] * factor;
        }
        Square all_kk = {};
        Square all_qk = {};
        multiply_square(all_kk, as_left(keys), transpose_as_right(as_left(keys)));
        multiply_square(all_qk, as_left(queries), transpose_as_right(as_left(keys)));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int differing = (quad() + i / 2 % 2 * 8) ^ (i / 4 * 8 + 2 * quad_lane() + i % 2);
            if (half ? differing / half != 1 : differing) continue;
            kk[i / 4][i % 4] += all_kk[i / 4][i % 4];
            qk[i / 4][i % 4] += all_qk[i / 4][i % 4];
        }
    }
}

// The grid is (place of a chunk, four heads), and a warp takes a head. A lane has tokens quad and quad + 8.
template <int KEY_SIZE, bool BY_CHANNEL>
__global__ __launch_bounds__(DELTA_THREADS) void delta_rule_prepare_chunks(StepView step, Delta op, uint4* prepared) {
    using C = Chunk<KEY_SIZE>;
    __shared__ float squares[4][16][17];
    const Chunks chunks = Chunks::around(step, blockIdx.x);
    const int chunk = blockIdx.x - chunks.first;
    const int head = 4 * blockIdx.y + warp();
    if (!chunks.count || head >= op.heads) return;
    uint4* out = prepared + ((u64)blockIdx.x * op.heads + head) * C::SIZE + lane();

    const int lane_row = chunks.row(chunk, lane() % 16);
    const float beta = lane_row < 0 ? 0 : apply_activation<SIGMOID>(op.beta[(u64)lane_row * op.heads + head]);
    const LogDecay<KEY_SIZE, BY_CHANNEL> log_decay(op, head);
    const float g = running_sum(lane_row < 0 || BY_CHANNEL ? 0 : log_decay.at(lane_row));  // of the whole head

    const int rows[2] = {chunks.row(chunk, quad()), chunks.row(chunk, quad() + 8)};
    auto load = [&](const float* from, int slice, float (&to)[2][4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int channel = 16 * slice + i / 2 * 8 + 2 * quad_lane();
            const int row = rows[i % 2];
            const u64 at = ((u64)row * op.key_heads + key_head(op, head)) * KEY_SIZE + channel;
            const float2 pair = row >= 0 && channel < KEY_SIZE ? __ldg((const float2*)(from + at)) : float2{};
            to[i / 2][i % 2 * 2] = pair.x;
            to[i / 2][i % 2 * 2 + 1] = pair.y;
        }
    };
    float q[2][4];
    float k[2][4];
    float per_q[2] = {};
    float per_k[2] = {};
    Square so_far, to_come;
#pragma unroll
    for (int slice = 0; slice < C::SLICES; slice++) {
        load(op.q, slice, q);
        load(op.k, slice, k);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            per_q[i / 2 % 2] += q[i / 4][i % 4] * q[i / 4][i % 4];
            per_k[i / 2 % 2] += k[i / 4][i % 4] * k[i / 4][i % 4];
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        per_q[half] = rsqrtf(warp_sum<4>(per_q[half]) + 1e-6f);
        per_k[half] = rsqrtf(warp_sum<4>(per_k[half]) + 1e-6f);
        const float token_g = of_token(g, quad() + 8 * half);
        const float last_g = of_token(g, 15);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            so_far[i / 2][2 * half + i % 2] = __expf(token_g);
            to_come[i / 2][2 * half + i % 2] = __expf(last_g - token_g);
        }
    }

    float kk[2][4] = {};
    float qk[2][4] = {};
    auto scaled = [](const Square& x, const Square& by) {
        Square y;
#pragma unroll
        for (int i = 0; i < 8; i++) y[i / 4][i % 4] = x[i / 4][i % 4] * by[i / 4][i % 4];
        return as_left(y);
    };
    auto decay_by_channel = [&](int slice) {
        Square sums;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int row = rows[i / 2 % 2];
            const int key = 16 * slice + i / 4 * 8 + 2 * quad_lane() + i % 2;
            sums[i / 4][i % 4] = row >= 0 && key < KEY_SIZE ? log_decay.at(row, key) : 0;
        }
        sum_over_tokens(sums);
        add_decayed_products(q, k, sums, kk, qk);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float last = __shfl_sync(FULL_MASK, sums[i / 4][2 + i % 2], 28 + quad_lane());
            so_far[i / 4][i % 4] = __expf(sums[i / 4][i % 4]);
            to_come[i / 4][i % 4] = __expf(last - sums[i / 4][i % 4]);
        }
        float4* whole_chunk = (float4*)(out - lane() + 32 * C::DECAY) + 4 * slice + quad_lane();
        if (quad() == 7) *whole_chunk = {so_far[0][2], so_far[0][3], so_far[1][2], so_far[1][3]};
    };
#pragma unroll(BY_CHANNEL ? 1 : C::SLICES)
    for (int slice = 0; slice < C::SLICES; slice++) {
        load(op.q, slice, q);
        load(op.k, slice, k);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            q[i / 4][i % 4] *= per_q[i / 2 % 2];
            k[i / 4][i % 4] *= per_k[i / 2 % 2];
        }
        if constexpr (BY_CHANNEL) {
            decay_by_channel(slice);
        } else {
            multiply_square(kk, as_left(k), transpose_as_right(as_left(k)));
            multiply_square(qk, as_left(q), transpose_as_right(as_left(k)));
        }
        const uint4 late = scaled(k, to_come);
        out[32 * (C::KEYS + slice)] = transpose_as_right(scaled(k, so_far));
        out[32 * (C::QUERIES + slice)] = transpose_as_right(scaled(q, so_far));
        out[32 * (C::UPDATES + slice)] = make_words([&](int i) { return transposed(word(late, i)); });
    }

    auto& square = squares[warp()];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int t = quad() + i / 2 % 2 * 8;
        const int j = i / 4 * 8 + 2 * quad_lane() + i % 2;
        const float between = __expf(fminf(0, of_token(g, t) - of_token(g, j)));
        square[t][j] = of_token(beta, t) * between * kk[i / 4][i % 4];
        qk[i / 4][i % 4] = j <= t ? between * qk[i / 4][i % 4] : 0;
    }
    __syncwarp();
    float column[16];  // of T, by forward substitution
#pragma unroll
    for (int t = 0; t < 16; t++) {
        column[t] = t == lane() % 16 ? beta : 0;
#pragma unroll
        for (int j = 0; j < t; j++) column[t] -= square[t][j] * column[j];
    }
    __syncwarp();
#pragma unroll
    for (int t = 0; t < 16; t++) square[t][lane() % 16] = column[t];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) kk[i / 4][i % 4] = square[quad() + i / 2 % 2 * 8][i / 4 * 8 + 2 * quad_lane() + i % 2];
    out[32 * C::T] = transpose_as_right(as_left(kk));
    out[32 * C::P] = transpose_as_right(as_left(qk));
    if (!BY_CHANNEL) out[32 * C::DECAY] = {__float_as_uint(__expf(of_token(g, 15)))};
}

// The grid is (64 channels of a head's values, head, long span). A warp keeps 16 channels of the state in float32
// accumulators, so everything is transposed: rows are channels. The rule is linear in the values, so they and the
// state are divided by `scale`, a power of two that keeps every operand within F16.
template <int KEY_SIZE, bool BY_CHANNEL, int CHUNK_BYTES>
__global__ __launch_bounds__(DELTA_THREADS) void delta_rule_scan_chunks(StepView step, Delta op, const uint4* prepared,
                                                                        float scale) {
    using C = Chunk<KEY_SIZE>;
    static_assert(CHUNK_BYTES == C::SIZE * sizeof(uint4));
    extern __shared__ uint4 stages[];
    const Chunks chunks = Chunks::of_long_span(step, blockIdx.z);
    if (!chunks.count) return;
    const int head = blockIdx.y;
    const int first_channel = 64 * blockIdx.x + 16 * warp() + quad();
    auto fetch = [&](int chunk) {
        const uint4* from = prepared + ((u64)(chunks.first + chunk) * op.heads + head) * C::SIZE;
        for (int i = threadIdx.x; i < C::SIZE && chunk < chunks.count; i += DELTA_THREADS) {
            cp_async_or_zero(stages + chunk % DELTA_STAGES * C::SIZE + i, from + i, true);
        }
        asm volatile("cp.async.commit_group;");
    };
#pragma unroll
    for (int chunk = 0; chunk < DELTA_STAGES - 1; chunk++) fetch(chunk);

    const float inverse_scale = 1 / scale;
    float state[2 * C::SLICES][4] = {};
    auto each_kept = [&](int slot, auto move) {
#pragma unroll
        for (int i = 0; i < 4 * C::SLICES; i++) {
            const int channel = first_channel + i % 2 * 8;
            const int key = i / 2 * 8 + 2 * quad_lane();
            if (channel >= op.value_size || key >= KEY_SIZE) continue;
            move(*(float2*)(state_of(op, slot, head, channel, KEY_SIZE) + key), state[i / 2] + i % 2 * 2);
        }
    };
    auto keep = [&](float2& kept, float* held) { kept = {held[0] * scale, held[1] * scale}; };
    auto recall = [&](float2 kept, float* held) {
        held[0] = kept.x * inverse_scale;
        held[1] = kept.y * inverse_scale;
    };
    if (chunks.span.source_slot >= 0) each_kept(chunks.span.source_slot, recall);

    // Calls body(i, place) for each element of a square of channels by tokens that is a real one of v and out.
    auto each_value = [&](int chunk, auto body) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int channel = first_channel + i / 2 % 2 * 8;
            const int row = chunks.row(chunk, i / 4 * 8 + 2 * quad_lane() + i % 2);
            if (row >= 0 && channel < op.value_size) body(i, ((u64)row * op.heads + head) * op.value_size + channel);
        }
    };
    float next[8] = {};
    each_value(0, [&](int i, u64 at) { next[i] = __ldg(op.v + at); });

    for (int chunk = 0; chunk < chunks.count; chunk++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(DELTA_STAGES - 2) : "memory");
        __syncthreads();
        fetch(chunk + DELTA_STAGES - 1);
        const uint4* stage = stages + chunk % DELTA_STAGES * C::SIZE + lane();
        float values[8];
        float missing[2][4] = {};
        float results[2][4] = {};
        float updates[2][4] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            values[i] = next[i];
            next[i] = 0;
        }
        each_value(chunk + 1, [&](int i, u64 at) { next[i] = __ldg(op.v + at); });

#pragma unroll
        for (int slice = 0; slice < C::SLICES; slice++) {
            const uint4 kept = as_left(state + 2 * slice);
            multiply_square(missing, kept, stage[32 * (C::KEYS + slice)]);
            multiply_square(results, kept, stage[32 * (C::QUERIES + slice)]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) missing[i / 4][i % 4] = values[i] * inverse_scale - missing[i / 4][i % 4];
        multiply_square(updates, as_left(missing), stage[32 * C::T]);
        const uint4 update = as_left(updates);
#pragma unroll
        for (int slice = 0; slice < C::SLICES; slice++) {
            const uint4 decays = stage[32 * C::DECAY + (BY_CHANNEL ? 4 * slice + quad_lane() - lane() : 0)];
#pragma unroll
            for (int i = 0; i < 8; i++)
                state[2 * slice + i / 4][i % 4] *= __uint_as_float(word(decays, BY_CHANNEL ? i / 4 * 2 + i % 2 : 0));
            multiply_square(state + 2 * slice, update, stage[32 * (C::UPDATES + slice)]);
        }
        multiply_square(results, update, stage[32 * C::P]);
        each_value(chunk, [&](int i, u64 at) { op.out[at] = results[i / 4][i % 4] * (scale * rsqrtf(KEY_SIZE)); });
        if (chunks.ends_at_snapshot(chunk)) each_kept(chunks.span.snapshot_slot, keep);
    }
    each_kept(chunks.span.own_slot, keep);
}

// A draft's logits from a Q6_K head, of which it reads under half.
//
// The top two bits of each weight are a plane of their own, and give an estimate of every logit. The sixteenth of the
// tokens with the best estimates get their true logits, and the others are never drafted.
#pragma once
#include "common/small_m.cuh"

// Q6_K without its planes of low nibbles. A code is taken to be in the middle of the 16 that share its top bits.
struct Q6_K_Top : Quantized<Q6_K_Top> {
    static constexpr int BLOCK = Q6_K::BLOCK;
    static constexpr int STRIDE = Q6_K::STRIDE;
    struct Raw {
        uint4 high;
        uint2 scales;
        u16 d;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        cell.plane += (u64)cell.count * BLOCK / 2;
        cell.template field<4>(raw.high);
        cell.template field<2>(raw.scales);
        cell.template field<1>(raw.d);
    }
    // Two bits at place 6 of a mantissa add their value to 16, and at place 8 they add it to 4. One FMA then scales
    // them and takes that base away, with the 1.5 that centres them.
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        constexpr u32 BASES[2] = {0x4c00 * BOTH, 0x4400 * BOTH};    // 16 and 4
        constexpr u32 MIDDLES[2] = {0x4c60 * BOTH, 0x4580 * BOTH};  // 17.5 and 5.5
        const u32 scales = byte_pair(chunk < 4 ? raw.scales.x : raw.scales.y, chunk / 2 % 2, 128);
        const u32 sixteen_d = hmul2(broadcast_half(raw.d, 0), BASES[0]);
        const u32 scale = broadcast_half(hmul2(scales, sixteen_d), chunk % 2);
        const u32 high = word(raw.high, chunk / 2);
        return make_words([&](int p) {
            const int position = Codes<2>::high_position(chunk, p);
            const int which = position / 2 % 2;
            const int shift = position / 4 * 4 - 6;
            const u32 bits = shift < 0 ? high << -shift : high >> shift;
            const u32 based = masked_or(bits, (3 << (6 + 2 * which)) * BOTH, which ? BASES[1] : BASES[0]);
            return hfms2(based, scale, hmul2(scale, which ? MIDDLES[1] : MIDDLES[0]));
        });
    }
};

template <class T, int TILES, int WARPS>
SMALL_M_KERNEL estimate_logits(Operand x, const int* live_rows, Matrix w, float* logits) {
    auto matmul = SmallMatmul<T, TILES, WARPS>::of_step(x, live_rows, 1, w.width);
    const int token = 32 * matmul.index + lane();
    matmul.template multiply_32_rows<Q6_K_Top>(w, 32 * matmul.index);
    matmul.finish([&](u64 row, float sum) {
        if (token < w.rows) logits[row * w.rows + token] = sum;
    });
}

// The grid is (output, class), and a thread has one of the class's tokens. Those are the tokens with one remainder,
// since likely ones are often neighbours. The best 16 are the rows of a tensor-core instruction, and the block's warps
// share out their width.
template <class T>
__global__ __launch_bounds__(CLASS_TOKENS) void correct_best_logits(Operand x, const int* live_rows, Matrix w,
                                                                    float* logits, float unlisted) {
    constexpr int WARPS = CLASS_TOKENS / 32;
    __shared__ __align__(16) float estimates[CLASS_TOKENS];
    __shared__ int best[16];
    __shared__ float sums[WARPS][16];
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= *live_rows) return;
    logits += (u64)blockIdx.x * w.rows;
    const int token = blockIdx.y + gridDim.y * threadIdx.x;
    const float estimate = fmaxf(token < w.rows ? logits[token] : NEGATIVE_INFINITY, NEGATIVE_INFINITY);  // not NaN
    estimates[threadIdx.x] = estimate;
    __syncthreads();
    int rank = 0;
#pragma unroll 16
    for (int i = 0; i < CLASS_TOKENS; i++) rank += i < threadIdx.x ? estimates[i] >= estimate : estimates[i] > estimate;
    if (rank < 16)
        best[rank] = token;
    else if (token < w.rows)
        logits[token] = unlisted;
    __syncthreads();

    const u16* lane_x = x.data + (u64)blockIdx.x * w.width + 8 * quad_lane();
    float held[4] = {};
    for (int column = warp() * Q6_K::BLOCK; column < w.width; column += WARPS * Q6_K::BLOCK) {
        Q6_K::Raw upper, lower;
        Q6_K::visit<Load>(upper, w, best[quad()], column);
        Q6_K::visit<Load>(lower, w, best[8 + quad()], column);
#pragma unroll
        for (int chunk = 0; chunk < Q6_K::BLOCK / 32; chunk++) {
            const uint4 b = *(const uint4*)(lane_x + column + 32 * chunk);
            const uint4 above = Q6_K::decode<T>(upper, chunk);
            const uint4 below = Q6_K::decode<T>(lower, chunk);
            T::mma(held, {above.x, below.x, above.y, below.y}, b.x, b.y);
            T::mma(held, {above.z, below.z, above.w, below.w}, b.z, b.w);
        }
    }
    if (quad_lane() < 2)
        sums[warp()][8 * quad_lane() + quad()] = quad_lane() ? held[2] : held[0];  // any column will do
    __syncthreads();
    if (rank >= 16) return;
    float sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) sum += sums[from][rank];
    logits[token] = sum * x.scale;
}

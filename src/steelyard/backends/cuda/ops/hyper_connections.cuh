// Hyper-connections: reading, writing and mixing several residual streams. A thread moves four channels at a time.
#pragma once
#include "formats/all.cuh"

DEVICE float4 multiply_add(float factor, float4 x, float4 sum) {
    return {sum.x + factor * x.x, sum.y + factor * x.y, sum.z + factor * x.z, sum.w + factor * x.w};
}

// The grids of the kernels that go over the streams are (row, share of the channels).
DEVICE int own_channel() { return 4 * (blockIdx.y * STREAM_THREADS + threadIdx.x); }
DEVICE float4& channels_of(const Streams& streams, int stream) {
    return *(float4*)(streams.data + ((u64)blockIdx.x * streams.count + stream) * streams.width + own_channel());
}

__global__ void expand_streams(StepView step, const float* x, Streams streams) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step) || own_channel() >= streams.width) return;
    const float4 values = *(const float4*)(x + (u64)blockIdx.x * streams.width + own_channel());
    for (int stream = 0; stream < streams.count; stream++) channels_of(streams, stream) = values;
}

__global__ void average_streams(StepView step, Streams streams, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step) || own_channel() >= streams.width) return;
    float4 mean = {};
    for (int stream = 0; stream < streams.count; stream++)
        mean = multiply_add(1.0f / streams.count, channels_of(streams, stream), mean);
    *(float4*)(out + (u64)blockIdx.x * streams.width + own_channel()) = mean;
}

// c += a (16 x 8) @ b (8 x 8) in TF32, which has F16's precision and float32's range: the streams have no bound.
DEVICE void mma_tf32(float (&c)[4], float4 a, float b0, float b1) {
    auto rounded = [](float value) {
        u32 bits;
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
        return bits;
    };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(rounded(a.x)), "r"(rounded(a.y)), "r"(rounded(a.z)), "r"(rounded(a.w)), "r"(rounded(b0)),
          "r"(rounded(b1)));
}

// The products of the streams with the mixer's matrix, and their sum of squares, over one part of the columns. The
// matrix has few rows and very many columns, so only parts keep the GPU busy. The grid is (part, tile of 16 rows, tile
// of MIXER_LOGITS logits), and `parts` is [row][part][logits, squares].
template <class F>
__global__ __launch_bounds__(STREAM_THREADS) void mix_stream_parts(StepView step, const float* streams, Matrix w,
                                                                   float* parts) {
    constexpr int WARPS = STREAM_THREADS / 32;
    constexpr int TILES = MIXER_LOGITS / 8;
    constexpr int WARP_COLUMNS = F::BLOCK > MIXER_COLUMNS / WARPS ? F::BLOCK : MIXER_COLUMNS / WARPS;
    constexpr int BLOCKS = WARP_COLUMNS / F::BLOCK;
    pdl_launch_dependents();
    const int first_row = 16 * blockIdx.y;
    const int rows = min(16, num_rows(step) - first_row);
    if (rows <= 0) return pdl_wait();
    const int first_logit = MIXER_LOGITS * blockIdx.z;
    const int first_column = blockIdx.x * MIXER_COLUMNS + warp() * WARP_COLUMNS;
    const int end = min(w.width, (int)(blockIdx.x + 1) * MIXER_COLUMNS);
    typename F::Raw raw[TILES][BLOCKS];
#pragma unroll
    for (int i = 0; i < TILES * BLOCKS; i++) {
        const int logit = min(first_logit + i / BLOCKS * 8 + quad(), w.rows - 1);
        const int column = first_column + i % BLOCKS * F::BLOCK;
        if (column < end) F::template visit<Load>(raw[i / BLOCKS][i % BLOCKS], w, logit, column);
    }
    pdl_wait();

    float sums[TILES][4] = {};
    float squares[2] = {};
#pragma unroll
    for (int chunk = 0; chunk < WARP_COLUMNS / 32; chunk++) {
        if (first_column + 32 * chunk >= end) continue;
        const int column = first_column + 32 * chunk + 8 * quad_lane();
        Vec8 x[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = 8 * half + quad();
            x[half] =
                row < rows && column < end ? Vec8::load(streams + (u64)(first_row + row) * w.width + column) : Vec8{};
#pragma unroll
            for (int i = 0; i < 8; i++) squares[half] += x[half].at[i] * x[half].at[i];
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const Vec8 b = F::values(raw[tile][chunk / (F::BLOCK / 32)], chunk % (F::BLOCK / 32));
#pragma unroll
            for (int i = 0; i < 8; i += 2)
                mma_tf32(sums[tile], {x[0].at[i], x[1].at[i], x[0].at[i + 1], x[1].at[i + 1]}, b.at[i], b.at[i + 1]);
        }
    }

    __shared__ float by_warp[WARPS][16][MIXER_LOGITS + 1];
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
        by_warp[warp()][i / 2 % 2 * 8 + quad()][i / 4 * 8 + 2 * quad_lane() + i % 2] = sums[i / 4][i % 4];
#pragma unroll
    for (int half = 0; half < 2; half++) by_warp[warp()][8 * half + quad()][MIXER_LOGITS] = warp_sum<4>(squares[half]);
    __syncthreads();
    for (int i = threadIdx.x; i < rows * (MIXER_LOGITS + 1); i += STREAM_THREADS) {
        const int row = i / (MIXER_LOGITS + 1);
        const int index = i % (MIXER_LOGITS + 1);
        float sum = 0;
#pragma unroll
        for (int from = 0; from < WARPS; from++) sum += by_warp[from][row][index];
        float* to = parts + ((u64)(first_row + row) * gridDim.x + blockIdx.x) * (w.rows + 1);
        if (index < MIXER_LOGITS && first_logit + index < w.rows) to[first_logit + index] = sum;
        if (index == MIXER_LOGITS && !blockIdx.z) to[w.rows] = sum;
    }
}

// Every block of a row adds up its parts, eight lanes to a logit. The first one writes the logits.
template <int COUNT>
__global__ __launch_bounds__(STREAM_THREADS) void read_streams(StepView step, Streams streams, Mixer mixer,
                                                               float* logits, float* out) {
    __shared__ float sums[COUNT * (COUNT + 2) + 1];
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    pdl_wait();
    if (!live) return;
    float4 values[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = own_channel() < streams.width ? channels_of(streams, i) : float4{};

    const float* parts = mixer.parts + (u64)blockIdx.x * mixer.part_count * (mixer.logits + 1);
    for (int first = 0; first <= mixer.logits; first += STREAM_THREADS / 8) {
        const int index = min(first + (int)threadIdx.x / 8, mixer.logits);
        float sum = 0;
#pragma unroll 4
        for (int part = threadIdx.x % 8; part < mixer.part_count; part += 8)
            sum += parts[part * (mixer.logits + 1) + index];
        sums[index] = warp_sum<8>(sum);
    }
    __syncthreads();
    const float inverse = rsqrtf(sums[mixer.logits] / (COUNT * streams.width) + mixer.norm_eps);
    auto logit = [&](int i) {
        return load_value(mixer.scale, min(i / COUNT, 2), 0) * sums[i] * inverse + load_value(mixer.base, i, 0);
    };
    if (!blockIdx.y) {
        for (int i = threadIdx.x; i < mixer.logits; i += STREAM_THREADS)
            logits[(u64)blockIdx.x * mixer.logits + i] = logit(i);
    }
    if (own_channel() >= streams.width) return;
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) sum = multiply_add(apply_activation<SIGMOID>(logit(i)) + mixer.eps, values[i], sum);
    *(float4*)(out + (u64)blockIdx.x * streams.width + own_channel()) = sum;
}

// The first warp runs Sinkhorn's iterations, a row of the matrix to a lane, while the streams are on their way.
template <int COUNT, int LANES>
__global__ __launch_bounds__(STREAM_THREADS) void write_streams(StepView step, const float* update, const float* logits,
                                                                int iterations, float eps, Streams streams) {
    __shared__ float mixing[COUNT][COUNT];
    __shared__ float post[COUNT];
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    pdl_wait();
    if (!live) return;
    const bool has_channels = own_channel() < streams.width;
    float4 values[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = has_channels ? channels_of(streams, i) : float4{};
    const float4 added =
        has_channels ? *(const float4*)(update + (u64)blockIdx.x * streams.width + own_channel()) : float4{};

    if (warp() == 0) {
        logits += (u64)blockIdx.x * COUNT * (COUNT + 2);
        const int row = min(lane(), COUNT - 1);
        float weights[COUNT];
        float largest = NEGATIVE_INFINITY;
        float total = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            weights[i] = logits[(2 + row) * COUNT + i];
            largest = fmaxf(largest, weights[i]);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            weights[i] = __expf(weights[i] - largest);
            total += weights[i];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) weights[i] = weights[i] / total + eps;
        for (int iteration = 1;; iteration++) {
            total = eps;
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                weights[i] = __fdividef(weights[i], warp_sum<LANES>(lane() < COUNT ? weights[i] : 0) + eps);
                total += weights[i];
            }
            if (iteration >= iterations) break;
#pragma unroll
            for (int i = 0; i < COUNT; i++) weights[i] = __fdividef(weights[i], total);
        }
        if (lane() < COUNT) {
            post[row] = 2 * apply_activation<SIGMOID>(logits[COUNT + row]);
#pragma unroll
            for (int i = 0; i < COUNT; i++) mixing[row][i] = weights[i];
        }
    }
    __syncthreads();
    if (!has_channels) return;
#pragma unroll 4
    for (int to = 0; to < COUNT; to++) {
        float4 sum = multiply_add(post[to], added, {});
#pragma unroll
        for (int from = 0; from < COUNT; from++) sum = multiply_add(mixing[from][to], values[from], sum);
        channels_of(streams, to) = sum;
    }
}

// The gates on several residual streams, for a step of one token.
//
// The matrices are so small that a kernel decodes all of its weights into registers while the one before still runs.
// A quad has a row, so a warp has a group of rows.
#pragma once
#include "common/runs.cuh"
#include "formats/all.cuh"

// A lane's part of COLUMNS weights of a row: eight of each 32.
template <int COLUMNS>
struct RowPart {
    Vec8 chunks[COLUMNS / 32];

    template <class F>
    DEVICE void decode(const Matrix& w, int row, int first_column) {
        constexpr int EACH = F::BLOCK / 32;
#pragma unroll
        for (int first = 0; first < COLUMNS / 32; first += EACH) {
            typename F::Raw raw;
            F::template visit<Load>(raw, w, row, first_column + 32 * first);
#pragma unroll
            for (int chunk = 0; chunk < EACH; chunk++)
                if (first + chunk < COLUMNS / 32) chunks[first + chunk] = F::values(raw, chunk);
        }
    }

    // The row's product with `x`, which is in shared memory.
    DEVICE float times(const float* x) const {
        float sums[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < COLUMNS / 32; chunk++) {
            const Vec8 values = Vec8::load(x + 32 * chunk + 8 * quad_lane());
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i % 2] += chunks[chunk].at[i] * values.at[i];
        }
        return warp_sum<4>(sums[0] + sums[1]);
    }
};

// The grid is (group of rows, stream). The rows are those of `first`, and then any of `second`. Every block adds the
// update to its stream and normalizes it, with the norm's factor applied to the products.
template <class First, class Second, int WARPS>
__global__ __launch_bounds__(32 * WARPS) void stream_gates_down(Streams streams, const float* update,
                                                                const float* gains, Matrix first, Matrix second) {
    __shared__ __align__(16) float scaled[WARPS * WARP_COLUMNS];
    __shared__ float parts[WARPS][ROW_GROUP + 1];  // the last is the sum of squares
    pdl_launch_dependents();
    const int row = ROW_GROUP * blockIdx.x + quad();
    const int start = blockIdx.y * streams.width;
    const int channel = 8 * threadIdx.x;
    RowPart<WARP_COLUMNS> weights;
    if (ROW_GROUP * blockIdx.x < first.rows)
        weights.decode<First>(first, min(row, first.rows - 1), start + WARP_COLUMNS * warp());
    else
        weights.decode<Second>(second, min(row - first.rows, second.rows - 1), start + WARP_COLUMNS * warp());
    Vec8 scale = load_vec8(streams.norm.scale, start + channel);
    pdl_wait();

    Vec8 values = Vec8::load(streams.data + start + channel);
    if (update) {
        const Vec8 added = Vec8::load(update + (gains ? 0 : start) + channel);
        const float gain = gains ? 2 * apply_activation<SIGMOID>(gains[blockIdx.y]) : 1;
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] += gain * added.at[i];
    }
    if (blockIdx.x == 0) values.store(streams.updated + start + channel);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        squares += values.at[i] * values.at[i];
        scale.at[i] = (scale.at[i] + streams.norm.offset) * values.at[i];
    }
    scale.store(scaled + channel);
    __syncwarp();
    parts[warp()][quad()] = weights.times(scaled + WARP_COLUMNS * warp());
    parts[warp()][ROW_GROUP] = warp_sum(squares);
    __syncthreads();
    if (threadIdx.x >= ROW_GROUP) return;
    float product = 0;
    squares = 0;
#pragma unroll
    for (int each = 0; each < WARPS; each++) {
        product += parts[each][threadIdx.x];
        squares += parts[each][ROW_GROUP];
    }
    const float factor = rsqrtf(squares / streams.width + streams.norm.eps) / gridDim.y;
    float* sums = streams.sums + blockIdx.y * GATE_SUMS_PITCH;
    sums[ROW_GROUP * blockIdx.x + threadIdx.x] = factor * product;
    if (blockIdx.x == 0) sums[GATE_SUMS_PITCH - 1] = factor;
}

// The grid is (group of channels), and a warp has one stream's gates for them.
template <class T, class F, int STREAMS, int RANK>
__global__ __launch_bounds__(32 * STREAMS) void stream_gates_up(Streams streams, Matrix up, float* gains,
                                                                float* cleared, void* out) {
    __shared__ __align__(16) float low_rank[RANK];
    __shared__ float gated[STREAMS][ROW_GROUP];
    pdl_launch_dependents();
    const int row = warp() * streams.width + ROW_GROUP * blockIdx.x + quad();
    RowPart<RANK> weights;
    weights.template decode<F>(up, row, 0);
    const float scale = norm_scale(streams.norm, row);
    pdl_wait();

    auto product = [&](int index) {
        float sum = 0;
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) sum += streams.sums[stream * GATE_SUMS_PITCH + index];
        return sum;
    };
    const float value = streams.updated[row];
    const float factor = streams.sums[(warp() + 1) * GATE_SUMS_PITCH - 1];
#pragma unroll
    for (int first = 0; first < RANK; first += 32 * STREAMS) {
        const int index = min(first + (int)threadIdx.x, RANK - 1);
        low_rank[index] = apply_activation<SILU>(product(index));
    }
    if (gains && blockIdx.x == 0 && threadIdx.x < STREAMS) gains[threadIdx.x] = product(RANK + threadIdx.x);
    streams.data[row] = value;
    __syncthreads();
    gated[warp()][quad()] = apply_activation<SIGMOID>(weights.times(low_rank)) * factor * scale * value;
    __syncthreads();
    if (threadIdx.x >= ROW_GROUP) return;
    Run<1> mean = {};
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) mean.at[0] += gated[stream][threadIdx.x];
    mean.store<T>(out, ROW_GROUP * blockIdx.x + threadIdx.x);
    if (cleared) cleared[ROW_GROUP * blockIdx.x + threadIdx.x] = 0;
}

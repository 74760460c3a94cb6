// Attention residuals, and the gates on a looped layer's messages.
// A block of THREADS holds a row in its registers, and each thread has eight neighbouring channels.
#pragma once
#include "common/skip_convolution.cuh"

// Replaces each of a thread's values by its sum over the block.
template <int THREADS, int COUNT>
DEVICE void block_sums(float (&values)[COUNT]) {
    constexpr int WARPS = THREADS / 32;
    __shared__ float parts[WARPS][COUNT];
    static_assert(COUNT <= 32, "a lane adds up each");
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = warp_sum(values[i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (lane() == 0) parts[warp()][i] = values[i];
    __syncthreads();
    float own = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++) own += parts[other][min(lane(), COUNT - 1)];
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = __shfl_sync(FULL_MASK, own, i);
}

DEVICE float dot(const Vec8& x, const Vec8& y) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += x.at[i] * y.at[i];
    return sum;
}

// The thread's channels of a row, or zeros past its end.
DEVICE Vec8 channels_of(const float* buffer, u64 row, int width) {
    return 8 * threadIdx.x < width ? Vec8::load(buffer + row * width + 8 * threadIdx.x) : Vec8{};
}

DEVICE Vec8 channels_of(const Vector& vector, int first, int width) {
    return 8 * threadIdx.x < width ? load_vec8(vector, first + 8 * threadIdx.x) : Vec8{};
}

DEVICE void prefetch_channels(const Vector& vector, int width) {
    const int bytes = vector.type == TYPE_FP32 ? 4 : 2;
    if (vector.data && 8 * threadIdx.x < width) prefetch_l2((const u8*)vector.data + 8 * bytes * threadIdx.x);
}

template <int THREADS, int SOURCES>
DEVICE void do_read(const ResidualRead& read, u64 row, int width, float source_eps) {
    Vec8 sources[SOURCES];
#pragma unroll
    for (int i = 0; i < SOURCES; i++) sources[i] = i < read.count ? channels_of(read.sources[i], row, width) : Vec8{};
    const Vec8 query = channels_of(read.query, 0, width);
    const Vec8 scale = channels_of(read.norm.scale, 0, width);

    Vec8 result = sources[0];
    if (read.query.data) {
        float sums[2 * SOURCES];
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
            sums[2 * i] = dot(sources[i], sources[i]);
            sums[2 * i + 1] = dot(sources[i], query);
        }
        block_sums<THREADS>(sums);
        float inverses[SOURCES], scores[SOURCES];
        float top = NEGATIVE_INFINITY;
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
            inverses[i] = rsqrtf(sums[2 * i] / width + source_eps);
            scores[i] = i < read.count ? sums[2 * i + 1] * inverses[i] * rsqrtf(width) : NEGATIVE_INFINITY;
            top = fmaxf(top, scores[i]);
        }
        float weights = 0;
        result = {};
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
            const float weight = __expf(scores[i] - top);
            weights += weight;
#pragma unroll
            for (int j = 0; j < 8; j++) result.at[j] += weight * inverses[i] * sources[i].at[j];
        }
        result = result.times(1 / weights);
    }
    if (read.norm.scale.data) {
        const float inverse = rsqrtf(block_sum(dot(result, result)) / width + read.norm.eps);
#pragma unroll
        for (int j = 0; j < 8; j++) result.at[j] *= inverse * (scale.at[j] + read.norm.offset);
    }
    if (8 * threadIdx.x >= width) return;
    const u64 first = row * width + 8 * threadIdx.x;
    if (read.out_type == TYPE_FP32) store_as<Fp32>(read.out, first, result);
    if (read.out_type == TYPE_FP16) store_as<Fp16>(read.out, first, result);
    if (read.out_type == TYPE_BF16) store_as<Bf16>(read.out, first, result);
}

// Writes the thread's channels of the total, for the block's rows. It waits for the kernel before.
template <int TAPS>
DEVICE void write_total(const BlockRows<TAPS>& rows, const Convolved& update, const float* base, float* total) {
    if (8 * threadIdx.x >= update.channels || rows.first == rows.end) return pdl_wait();
    const ChannelConvolution<TAPS, 8> convolution(update, rows, 8 * threadIdx.x);
    pdl_wait();
    for (int number = rows.first; number < rows.end; number++) {
        const u64 first = (u64)(rows.span.first_row + number) * update.channels + 8 * threadIdx.x;
        const Run<8> before = base ? Run<8>::load(base, first) : Run<8>{};
        const Run<8> added = convolution.result(number);
        Run<8>::of([&](int i) { return before.at[i] + added.at[i]; }).store(total, first);
    }
    convolution.keep_history();
}

// The grid is (row, task). With an update, which TAPS tells, the first task is the total with its reads. Each other
// task is one read.
template <int THREADS, int TAPS, int SOURCES>
__global__ __launch_bounds__(THREADS) void attend_residuals(StepView step, int width, Convolved update,
                                                            const float* base, float* total, float* cleared,
                                                            const __grid_constant__ ResidualReads reads) {
    pdl_launch_dependents();
    const bool totals = TAPS && blockIdx.y == 0;
    const int first_read = totals ? 0 : reads.of_total + blockIdx.y - (TAPS > 0);
    const int end_read = totals ? reads.of_total : first_read + 1;
    for (int i = first_read; i < end_read; i++) {
        prefetch_channels(reads.each[i].query, width);
        prefetch_channels(reads.each[i].norm.scale, width);
    }
    const bool live = blockIdx.x < num_rows(step);
    int rows = live;
    if constexpr (TAPS > 0) {
        if (totals) {
            const BlockRows<TAPS> taken(step);
            write_total(taken, update, base, total);
            rows = taken.end - taken.first;
        }
    }
    if (!totals) pdl_wait();
    if (cleared && live && blockIdx.y == 0 && 8 * threadIdx.x < width)
        Vec8{}.store(cleared + (u64)blockIdx.x * width + 8 * threadIdx.x);
    for (int row = blockIdx.x; row < blockIdx.x + rows; row++) {
        for (int i = first_read; i < end_read; i++)
            do_read<THREADS, SOURCES>(reads.each[i], row, width, reads.source_eps);
    }
}

// The grid is (ranks, message, turn). A block keeps DOWN_RANKS rows of `down`, and the turns share out the step's rows.
template <int THREADS>
__global__ __launch_bounds__(THREADS) void gate_messages_down(StepView step,
                                                              const __grid_constant__ GatedMessages messages) {
    pdl_launch_dependents();
    const GatedMessage& each = messages.each[blockIdx.y];
    const int width = messages.width;
    const int first_rank = DOWN_RANKS * blockIdx.x;
    const int rows = num_rows(step);
    Vec8 weights[2 * DOWN_RANKS];  // for x and for the message, in turn
#pragma unroll
    for (int i = 0; i < 2 * DOWN_RANKS; i++) weights[i] = channels_of(each.down, (2 * first_rank + i) * width, width);
    pdl_wait();
    for (int row = blockIdx.z; row < rows; row += gridDim.z) {
        const Vec8 inputs[2] = {channels_of(each.x, row, width), channels_of(each.message, row, width)};
        float sums[2 + 2 * DOWN_RANKS] = {dot(inputs[0], inputs[0]), dot(inputs[1], inputs[1])};
#pragma unroll
        for (int i = 0; i < 2 * DOWN_RANKS; i++) sums[2 + i] = dot(inputs[i % 2], weights[i]);
        block_sums<THREADS>(sums);
        if (threadIdx.x) continue;
        const float for_x = rsqrtf(sums[0] / width + each.eps);
        const float for_message = rsqrtf(sums[1] / width + each.eps);
        Run<DOWN_RANKS>::of([&](int i) {
            return for_x * sums[2 + 2 * i] + for_message * sums[3 + 2 * i];
        }).store(each.low_rank, (u64)row * messages.rank + first_rank);
    }
}

// The grid is (channels, message, turn). UP_LANES lanes keep a channel's two rows of weights, in RUNS of eight each.
template <int RUNS>
__global__ __launch_bounds__(UP_THREADS) void gate_messages_up(StepView step,
                                                               const __grid_constant__ GatedMessages messages) {
    pdl_launch_dependents();
    const GatedMessage& each = messages.each[blockIdx.y];
    const int own_channel = (blockIdx.x * UP_THREADS + threadIdx.x) / UP_LANES;
    const int channel = min(own_channel, messages.width - 1);
    const int rows = num_rows(step);
    auto rank_of = [](int run) { return 8 * (run * UP_LANES + (int)threadIdx.x % UP_LANES); };
    Vec8 forget[RUNS] = {}, gain[RUNS] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        if (rank_of(run) >= messages.rank) continue;
        forget[run] = load_vec8(each.forget, channel * messages.rank + rank_of(run));
        gain[run] = load_vec8(each.gain, channel * messages.rank + rank_of(run));
    }
    pdl_wait();
    for (u64 row = blockIdx.z; row < rows; row += gridDim.z) {
        const u64 at = row * messages.width + channel;
        const float x = each.x[at];
        const float message = each.message[at];
        float forgotten = 0;
        float gained = 0;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const Vec8 low_rank =
                Vec8::load(each.low_rank + row * messages.rank + min(rank_of(run), messages.rank - 8));
            forgotten += dot(low_rank, forget[run]);
            gained += dot(low_rank, gain[run]);
        }
        forgotten = tanhf(warp_sum<UP_LANES>(forgotten));
        gained = tanhf(warp_sum<UP_LANES>(gained));
        if (threadIdx.x % UP_LANES == 0 && channel == own_channel)
            each.out[at] = (1 - forgotten) * x + gained * message;
    }
}

// Gated residual streams. Where a kernel normalizes, block (x, y) has stream y of row x in its registers.
#pragma once
#include "common/row_share.cuh"

DEVICE u64 stream_number() { return (u64)blockIdx.x * gridDim.y + blockIdx.y; }

// Without `gains`, the update has a part for each stream.
template <class T, int EACH>
__global__ __launch_bounds__(NORM_THREADS) void normalize_streams(StepView step, const float* update,
                                                                  const float* gains, float* streams, Norm norm,
                                                                  int width, float* normed, u16* out) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    auto scale = Share<EACH>::load(norm.scale, blockIdx.y * width, norm.offset, width);
    scale.update([](float value, int, int) { return value / gridDim.y; });
    pdl_wait();
    if (!live) return;
    const u64 first = stream_number() * width;
    auto values = Share<EACH>::load(streams + first, width);
    if (update) {
        const auto added = Share<EACH>::load(update + (gains ? (u64)blockIdx.x * width : first), width);
        const float gain = gains ? 2 * apply_activation<SIGMOID>(gains[stream_number()]) : 1;
        values.update([&](float value, int run, int i) { return value + gain * added.runs[run].at[i]; });
        values.template store<Fp32>(streams, first);
    }
    values.normalize(scale, norm.eps);
    values.template store<Fp32>(normed, first);
    if (out) values.template store<T>(out, first);
}

// The grid is (row, channels), and a thread has four channels of every stream.
template <class T, int STREAMS>
__global__ void mix_streams(StepView step, const float* normed, const float* gates, int width, float* cleared,
                            void* out) {
    pdl_launch_dependents();
    const int channel = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const bool live = blockIdx.x < num_rows(step) && channel < width;
    pdl_wait();
    if (!live) return;
    Run<4> sum = {};
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        const u64 first = ((u64)blockIdx.x * STREAMS + stream) * width + channel;
        const Run<4> values = Run<4>::load(normed, first);
        const Run<4> logits = Run<4>::load(gates, first);
#pragma unroll
        for (int i = 0; i < 4; i++) sum.at[i] += apply_activation<SIGMOID>(logits.at[i]) * values.at[i];
    }
    const u64 first = (u64)blockIdx.x * width + channel;
    sum.store<T>(out, first);
    if (cleared) Run<4>{}.store(cleared, first);
}

template <int EACH>
__global__ __launch_bounds__(NORM_THREADS) void gate_by_streams(StepView step, const float* queries, const float* keys,
                                                                const float* value, Norm key_norm, Norm out_norm,
                                                                int width, float* streams, float* out) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step);
    const auto key_scale = Share<EACH>::load(key_norm.scale, blockIdx.y * width, key_norm.offset, width);
    const auto out_scale = Share<EACH>::load(out_norm.scale, blockIdx.y * width, out_norm.offset, width);
    pdl_wait();
    if (!live) return;
    const u64 first = stream_number() * width;
    const auto query = Share<EACH>::load(queries + first, width);
    auto products = Share<EACH>::load(keys + first, width);
    auto gated = Share<EACH>::load(value + (u64)blockIdx.x * width, width);
    auto stream = Share<EACH>::load(streams + first, width);
    products.normalize(key_scale, key_norm.eps);
    products.update([&](float key, int run, int i) { return key * query.runs[run].at[i]; });
    const float match = products.sum([](float product) { return product; }) * gridDim.y * rsqrtf(width);
    const float root = match == 0 ? 0 : copysignf(sqrtf(fabsf(match) < 1e-6f ? 1e-6f : fabsf(match)), match);
    const float gate = apply_activation<SIGMOID>(root);
    gated.update([&](float channel, int, int) { return gate * channel; });
    stream.add(gated);
    stream.template store<Fp32>(streams, first);
    gated.normalize(out_scale, out_norm.eps);
    gated.template store<Fp32>(out, first);
}

// Learnt positions of patches, a tower's calibration, and the rows of images among those of text. A block has a row.
#pragma once
#include "common/images.cuh"
#include "common/runs.cuh"

__global__ void add_table_rows(StepView step, const float* taps, int taps_width, Vector table, int width, float* x) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_rows(step)) return;
    taps += blockIdx.x * taps_width;
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        Vec8 sums = load_as<Fp32>(x, (u64)blockIdx.x * width + column);
        for (int tap = 0; tap < taps_width; tap += 2) {
            const Vec8 entry = load_vec8(table, (int)taps[tap] * width + column);
#pragma unroll
            for (int i = 0; i < 8; i++) sums.at[i] += taps[tap + 1] * entry.at[i];
        }
        store_as<Fp32>(x, (u64)blockIdx.x * width + column, sums);
    }
}

// `piece` is that of the first row's features, and the next row's lies `pitch` further on.
__global__ void place_image_rows(StepView step, const float* is_image, const float* piece, int pitch, int adds,
                                 int width, float* x) {
    pdl_launch_dependents();
    const bool live = blockIdx.x < num_rows(step) && has_images(step, step.rows[blockIdx.x]);
    pdl_wait();
    if (!live || !is_image[blockIdx.x]) return;
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        Vec8 values = load_as<Fp32>(piece, (u64)blockIdx.x * pitch + column);
        const Vec8 text = adds ? load_as<Fp32>(x, (u64)blockIdx.x * width + column) : Vec8{};
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] += text.at[i];
        store_as<Fp32>(x, (u64)blockIdx.x * width + column, values);
    }
}

// x is an X, and out a T: each is Fp32, Fp16 or Bf16.
template <class X, class T>
__global__ void calibrate(const int* live_rows, const void* x, float gain, Vector bias, Vector scale, Vector least,
                          Vector greatest, int width, void* out) {
    pdl_launch_dependents();
    const float low = load_value(least, 0, NEGATIVE_INFINITY);
    const float high = load_value(greatest, 0, -NEGATIVE_INFINITY);
    pdl_wait();
    if (blockIdx.x >= *live_rows) return;
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        Vec8 values = load_as<X>(x, (u64)blockIdx.x * width + column);
        const Vec8 biases = load_vec8(bias, column);
        const Vec8 scales = load_vec8(scale, column);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float value = (gain * values.at[i] - biases.at[i]) * (scale.data ? scales.at[i] : 1);
            values.at[i] = value < low ? low : value > high ? high : value;  // which keeps a NaN
        }
        store_as<T>(out, (u64)blockIdx.x * width + column, values);
    }
}

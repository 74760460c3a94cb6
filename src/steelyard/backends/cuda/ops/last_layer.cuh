// Makes a step's output rows its only rows, in the residual and in the step table.
#pragma once
#include "common/primitives.cuh"

// One block. Outputs are in the order of their rows, so no row is overwritten before it has moved.
//
// Other kernels read the step table before their `pdl_wait`. So this one overlaps neither the last nor the next.
__global__ __launch_bounds__(1024) void keep_output_rows(StepView step, float* residual, int width) {
    constexpr int AT_ONCE = 8;
    const bool outputs_only = *(const int*)(step.rows + num_rows(step));
    if (!outputs_only) return;
    const int outputs = num_outputs(step);
    // Those of replies are in place already, and come first.
    int in_place = 0;
    for (int first = 0; first < outputs; first += blockDim.x) {
        const int output = first + threadIdx.x;
        in_place += __syncthreads_count(output < outputs && step.outputs[output].row == output);
    }

    auto at = [&](int row, int column) { return (float4*)(residual + (u64)row * width + column); };
    for (int column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) {
        for (int first = in_place; first < outputs; first += AT_ONCE) {
            float4 values[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) values[i] = *at(step.outputs[min(first + i, outputs - 1)].row, column);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) *at(min(first + i, outputs - 1), column) = values[i];
        }
    }
    __syncthreads();
    for (int output = threadIdx.x; output < outputs; output += blockDim.x)
        ((OutputEntry*)step.outputs)[output].row = output;
    if (threadIdx.x == 0) ((StepHeader*)step.words)->rows = max(outputs, 1);  // no kernel expects an empty step
    __threadfence();
}

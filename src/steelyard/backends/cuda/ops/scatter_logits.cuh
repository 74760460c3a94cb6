// From the logits of some tokens to those of all. Each block takes an output.
#pragma once
#include "common/primitives.cuh"

__global__ void scatter_logits(StepView step, const float* x, int listed, const long long* offsets, float unlisted,
                               float* out, int vocabulary) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_outputs(step)) return;
    x += (u64)blockIdx.x * listed;
    out += (u64)blockIdx.x * vocabulary;
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) out[token] = unlisted;
    __syncthreads();
    for (int index = threadIdx.x; index < listed; index += blockDim.x) {
        const u64 token = index + (u64)offsets[index];
        if (token < vocabulary) out[token] = x[index];
    }
}

// The ops that only drafts have.
#pragma once
#include "ops/sample.cuh"

// The grid is (row, channels), and a thread has one channel.
__global__ void convolve_block(StepView step, const float* x, int width, Vector taps, const float* token_taps, int side,
                               int kernel_size, int groups, int add, float* out) {
    pdl_launch_dependents();
    pdl_wait();
    const int row = blockIdx.x;
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= num_rows(step) || channel >= width) return;
    const int lags = min(kernel_size, row + 1 - step.spans[step.rows[row].span].first_row);
    const u64 at = (u64)row * width + channel;
    token_taps += (u64)row * 2 * kernel_size * groups + channel / (width / groups);
    float sum = add ? out[at] : 0;
    for (int lag = 0; lag < lags; lag++) {
        const int tap = side * kernel_size + lag;
        sum += (load_value(taps, tap * width + channel, 0) + token_taps[tap * groups]) * x[at - lag * width];
    }
    out[at] = sum;
}

// A block moves an output's best logits into `candidates`, as their bits and their tokens. Each thread knows the best
// that is left among its own tokens. Once that is taken, the whole block finds the thread's next.
__global__ __launch_bounds__(SAMPLE_THREADS) void take_candidates(StepView step, float* logits, int count, int top_k,
                                                                  float unlisted, int2* candidates) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x >= num_outputs(step)) return;
    logits += (u64)blockIdx.x * count;
    Best own;
#pragma unroll 16
    for (int token = threadIdx.x; token < count; token += SAMPLE_THREADS) own.consider(logits[token], token);
    for (int rank = 0; rank < top_k; rank++) {
        Best taken = own;
        taken.across_block();
        taken.token = min(taken.token, count - 1);  // where only NaNs are left
        if (threadIdx.x == 0) candidates[blockIdx.x * top_k + rank] = {__float_as_int(taken.score), taken.token};
        const int owner = taken.token % SAMPLE_THREADS;
        Best next;
        for (int token = owner + SAMPLE_THREADS * threadIdx.x; token < count;
             token += SAMPLE_THREADS * SAMPLE_THREADS) {
            const float logit = logits[token];
            if (logit < taken.score || (logit == taken.score && token > taken.token)) next.consider(logit, token);
        }
        next.across_block();
        if (threadIdx.x == owner) own = next;
    }
    for (int token = threadIdx.x; token < count; token += SAMPLE_THREADS) logits[token] = unlisted;
}

// The block of a span's first output takes all of that span's in turn, with a warp for each candidate.
__global__ __launch_bounds__(SAMPLE_THREADS) void select_path(StepView step, const int2* candidates, int top_k,
                                                              const float* hidden, int rank, Vector predecessors,
                                                              Vector successors, float* logits, int count) {
    pdl_launch_dependents();
    pdl_wait();
    auto follows = [&](int index) {
        return 0 < index && index < num_outputs(step) && step.outputs[index - 1].row == step.outputs[index].row - 1;
    };
    int index = blockIdx.x;
    if (index >= num_outputs(step) || follows(index)) return;
    int before = step.rows[max(step.outputs[index].row - 1, 0)].token;
    do {
        Best sampled;
        if (warp() < top_k) {
            const int2 candidate = candidates[index * top_k + warp()];
            const int token = candidate.y;
            float sum = 0;
            for (int i = lane(); i < rank; i += 32) {
                const float edge =
                    load_value(successors, token * rank + i, 0) * load_value(predecessors, before * rank + i, 0);
                sum += edge * hidden[index * rank + i];
            }
            const float score = __int_as_float(candidate.x) + warp_sum(sum);
            if (lane() == 0) logits[(u64)index * count + token] = score;
            const OutputEntry& params = step.outputs[index];
            sampled.consider(score - params.temperature * __logf(exponential_noise(params.key, token)), token);
        }
        sampled.across_block();
        before = min(sampled.token, count - 1);
    } while (follows(++index));
}

// The grid is (output, clusters), and a warp takes a cluster.
__global__ void mask_clusters(StepView step, const float* scores, int clusters, const long long* tokens, int top_k,
                              float unlisted, float* logits, int count) {
    pdl_launch_dependents();
    pdl_wait();
    const int cluster = blockIdx.y * (blockDim.x / 32) + warp();
    if (blockIdx.x >= num_outputs(step) || cluster >= clusters) return;
    scores += (u64)blockIdx.x * clusters;
    int higher = 0;
    for (int other = lane(); other < clusters; other += 32) higher += scores[other] > scores[cluster];
    if (__reduce_add_sync(FULL_MASK, higher) < top_k) return;
    const int size = count / clusters;
    for (int i = lane(); i < size; i += 32) {
        const u64 token = tokens[cluster * size + i];
        if (token < count) logits[(u64)blockIdx.x * count + token] = unlisted;
    }
}

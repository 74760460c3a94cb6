// Small-M matmuls with their adapters' updates. A launch's first blocks shrink, while the others multiply.
#pragma once
#include "common/adapters.cuh"
#include "common/l2_prefetch.cuh"
#include "common/small_m.cuh"

// A lane's part of the expansion, in a block of a small-M matmul: one output, for each token that its warp finishes.
template <class S, int TOKENS, int WARPS>
struct Expansion {
    const Updates& updates;
    int out, output;

    static DEVICE int& adapter(int token) {
        __shared__ int adapters[TOKENS];
        return adapters[token];
    }

    DEVICE void prepare(const StepView& step, int tokens) const {
        for (int token = warp(); token < tokens; token += WARPS) {
            const int found = adapter_of(step, token);
            const Update& update = update_of(updates, out, found);
            prefetch_values({update.b, update.b_type}, (u64)output * update.rank, update.rank, 0, 1);
            if (lane() == 0) adapter(token) = found;
        }
    }

    // The blocks that shrink are the launch's first, so they have started, and the wait for them ends.
    DEVICE float of(int token) const { return expand_when_shrunk<S>(updates, out, adapter(token), token, output); }
};

// Up to three projections of one input, with their updates. With ADD, they are added to what is there.
template <class T, int TILES, int WARPS, class Shrinker, bool ADD, class F0, class F1 = F0, class F2 = F1>
SMALL_M_KERNEL project_adapted(StepView step, const __grid_constant__ Updates updates, int shrinkers, Operand x,
                               Projection p0, Projection p1, Projection p2) {
    pdl_launch_dependents();
    const int index = blockIdx.x - shrinkers;
    if (index < 0) return Shrinker(step, updates).run(updates, x, p0.linear.w.width);
    const int end0 = (p0.linear.w.rows + 31) / 32;
    const int end1 = end0 + (p1.linear.w.rows + 31) / 32;
    const int out = (index >= end0) + (index >= end1);
    const Projection p = out == 0 ? p0 : out == 1 ? p1 : p2;
    const int first_row = 32 * (index - (out == 0 ? 0 : out == 1 ? end0 : end1));
    const int row = first_row + lane();

    SmallMatmul<T, TILES, WARPS> matmul(x, 0, num_rows(step), index);
    matmul.find_tokens(p0.linear.w.width, [](int token) { return token; });
    const Expansion<typename Shrinker::Factor, 8 * TILES, WARPS> expansion = {updates, out,
                                                                              min(row, p.linear.w.rows - 1)};
    expansion.prepare(step, matmul.tokens);
    const float bias = load_value(p.linear.bias, expansion.output, 0);
    if (!SAME<F2, F0> && out == 2)
        matmul.template multiply_32_rows<F2>(p.linear.w, first_row);
    else if (!SAME<F1, F0> && out == 1)
        matmul.template multiply_32_rows<F1>(p.linear.w, first_row);
    else
        matmul.template multiply_32_rows<F0>(p.linear.w, first_row);
    matmul.finish([&](u64 token, float sum) {
        sum += bias + expansion.of(token);
        if (row >= p.linear.w.rows) return;
        float* to = p.out + token * p.linear.w.rows + row;
        if (ADD)
            atomicAdd(to, sum);  // each element has one writer; the atomic only spares it waiting for a load
        else
            *to = sum;
    });
}

// out = activation(gate(x)) * up(x), with the updates of both. The last blocks prefetch, as the base's own do.
template <class T, int TILES, int WARPS, class Shrinker, class Out, Activation ACTIVATION, class Gate, class Up,
          class Next>
SMALL_M_KERNEL gate_adapted(StepView step, const __grid_constant__ Updates updates, int shrinkers, Operand x,
                            Linear gate, Linear up, Operand out, float limit, L2Prefetch next, int prefetchers) {
    pdl_launch_dependents();
    const int index = blockIdx.x - shrinkers;
    if (index < 0) return Shrinker(step, updates).run(updates, x, gate.w.width);
    const int row = 16 * index + lane() % 16;

    SmallMatmul<T, TILES, WARPS> matmul(x, 0, num_rows(step), index);
    matmul.find_tokens(gate.w.width, [](int token) { return token; });
    const Expansion<typename Shrinker::Factor, 8 * TILES, WARPS> expansion = {updates, lane() / 16,
                                                                              min(row, gate.w.rows - 1)};
    expansion.prepare(step, matmul.tokens);
    const float bias = load_value(lane() < 16 ? gate.bias : up.bias, expansion.output, 0);
    matmul.template multiply_gate_up<Gate, Up>(gate.w, up.w, 0);
    const int from_last = gridDim.x - 1 - blockIdx.x;
    if (from_last < prefetchers) prefetch_weights<Next>(next, from_last, prefetchers);
    matmul.finish([&](u64 token, float sum) {
        sum += bias + expansion.of(token);
        const float product = gated_product<ACTIVATION>(sum, __shfl_down_sync(FULL_MASK, sum, 16), limit);
        if (lane() < 16 && row < gate.w.rows)
            out.data[token * gate.w.rows + row] = Out::narrow(product * out.inverse_scale);
    });
}

// What a stage of `matvec` does with its sums.
//
// A thread has one row. It calls `prepare` before the row is multiplied, and may then read only weights, the step table
// and what earlier steps kept. `finish` is given the row's sum, and that of the lane that differs in the bit PARTNER.
#pragma once
#include "common/rope_turn.cuh"

// A row of one of a stage's products.
struct ProductRow {
    int which, row;
};

struct Written {
    static constexpr int APART = 8;  // from a tile's upper rows to its lower ones; 0 if those are the next product's
    static constexpr int PARTNER = 8;

    DEVICE void prepare(const Chain&, ProductRow) {}
    DEVICE void finish(const Chain&, const Stage& stage, ProductRow at, float sum, float) const {
        stage.products[at.which].out[at.row] = sum;
    }
};

struct Added : Written {
    // Each element has one writer; the atomic only spares it a load.
    DEVICE void finish(const Chain&, const Stage& stage, ProductRow at, float sum, float) const {
        atomicAdd(stage.products[0].out + at.row, sum);
    }
};

// activation(gate) * up, within the stage's limit.
template <class Out, Activation ACTIVATION>
struct Gated : Written {
    static constexpr int APART = 0;

    DEVICE void finish(const Chain&, const Stage& stage, ProductRow at, float gate, float up) const {
        if (at.which > 0) return;
        const float product = gated_product<ACTIVATION>(gate, up, stage.limit);
        stage.gated.data[at.row] = Out::narrow(product * stage.gated.inverse_scale);
    }
};

// Queries, keys and values, with RoPE and the cache's store. A tile has 8 pairs.
template <class C, int HEAD_SIZE, bool INTERLEAVED>
struct Turned {
    static constexpr int APART = INTERLEAVED ? 8 : HEAD_SIZE / 2;
    static constexpr int PARTNER = INTERLEAVED ? 1 : 8;
    Turn<C, HEAD_SIZE, INTERLEAVED> turn;

    DEVICE void prepare(const Chain& chain, ProductRow at) {
        turn = turn.of(chain.rotation, at.which, at.row / HEAD_SIZE, at.row % HEAD_SIZE);
    }
    DEVICE void finish(const Chain&, const Stage&, ProductRow at, float sum, float partner) const {
        turn.write(at.which, sum, partner);
    }
};

// The first product goes through a convolution with four taps. A slot of its history is [earlier token][channel].
struct Convolved : Written {
    float4 taps;
    float earlier[3];

    static DEVICE float& kept(const Convolution& op, int slot, int i, int channel) {
        return op.history[((u64)slot * 3 + i) * op.channels + channel];
    }
    DEVICE void prepare(const Chain& chain, ProductRow at) {
        if (at.which > 0) return;
        const Convolution& op = chain.convolution;
        const int source = op.step.spans[0].source_slot;
        taps = ((const float4*)op.taps)[at.row];
#pragma unroll
        for (int i = 0; i < 3; i++) earlier[i] = source >= 0 ? kept(op, source, i, at.row) : 0;
    }
    DEVICE void finish(const Chain& chain, const Stage& stage, ProductRow at, float input, float) const {
        if (at.which > 0) return Written::finish(chain, stage, at, input, 0);
        const Convolution& op = chain.convolution;
        const SpanEntry span = op.step.spans[0];
        const float sum = taps.x * earlier[0] + taps.y * earlier[1] + taps.z * earlier[2] + taps.w * input;
        column_of(op.outs, at.row)[0] = apply_activation<SILU>(sum);
        const float latest[3] = {earlier[1], earlier[2], input};
#pragma unroll
        for (int i = 0; i < 3; i++) {
            kept(op, span.own_slot, i, at.row) = latest[i];
            if (span.snapshot_rows) kept(op, span.snapshot_slot, i, at.row) = latest[i];
        }
    }
};

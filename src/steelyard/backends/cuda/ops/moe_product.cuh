// What the kernels of the experts' matmuls share.
#pragma once
#include "ops/moe_pairs.cuh"

template <bool IS_INNER, bool READS_PLACES, int WHICH_FACTORS, Activation ACTIVATION, bool LIMITED, bool WEIGHS,
          class OutType, bool SOFT_CAPPED>
struct ProductKind {
    static constexpr bool INNER = IS_INNER;
    static constexpr bool BY_PLACE = READS_PLACES;
    static constexpr int FACTORS = WHICH_FACTORS;
    static constexpr bool WEIGHS_INPUT = WEIGHS;
    using Out = OutType;

    // The one that has the first or the second tile of a block's weights.
    static DEVICE const Linear& linear(const ExpertProduct& product, int tile) {
        return FACTORS == APART && tile ? product.up : product.gate;
    }
    // After this, a kernel may read the routing. See moe_pairs.cuh.
    static DEVICE void await_routing() {
        if (!BY_PLACE) pdl_wait();
        pdl_launch_dependents();
    }
    // An output, as `product.out` holds it. Unlike `fminf`, these comparisons keep a NaN.
    static DEVICE float activated(const ExpertProduct& product, float gate, float up) {
        if (!INNER) return gate;
        if (FACTORS == SINGLE) return apply_activation<ACTIVATION>(gate) * product.out.inverse_scale;
        if (SOFT_CAPPED) {
            const float capped_gate = product.gate_cap * tanhf(__fdividef(gate, product.gate_cap));
            const float capped_up = product.up_cap * tanhf(__fdividef(up, product.up_cap));
            return capped_gate * apply_activation<SIGMOID>(gate) * capped_up * product.out.inverse_scale;
        }
        if (LIMITED && gate > product.limit) gate = product.limit;
        if (LIMITED && fabsf(up) > product.limit) up = copysignf(product.limit, up);
        if (ACTIVATION == OFFSET_SWIGLU) up += 1;
        return apply_activation<ACTIVATION>(gate) * up * product.out.inverse_scale;
    }
};

// Past the last row it is the last's, for a result that is dropped.
DEVICE float bias_of(const Linear& linear, int expert, int row) {
    return load_value(linear.bias, expert * linear.w.rows + min(row, linear.w.rows - 1), 0);
}

// The first of up's rows, in a matrix of its own or after the gate's.
DEVICE int first_up_row(const ExpertProduct& product) { return product.up.w.rows - product.outputs; }

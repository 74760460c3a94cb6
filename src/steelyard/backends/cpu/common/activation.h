// Activation functions, most of them on one vector.
#pragma once

#include <math.h>

#include "abi.h"
#include "common/vector.h"

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Both keep a NaN.
INLINE floats at_most(floats x, float limit) { return choose_floats(x > limit, splat(limit), x); }
INLINE floats within(floats x, float limit) { return -at_most(-at_most(x, limit), limit); }

// x * sigmoid(y), by way of e^-|y|, which cannot overflow.
INLINE floats times_sigmoid(floats x, floats y) {
    floats decay = exp_negative((floats)((words)y | 0x80000000));
    return x * choose_floats(y < 0, decay, splat(1)) / (1 + decay);
}

// (1 + erf(x / sqrt(2))) / 2, to within 3e-7: formula 7.1.26 of Abramowitz and Stegun. libm's erff takes one value at a
// time, and would cost a small encoder as much as its matmuls.
INLINE floats normal_cdf(floats x) {
    floats size = (floats)((words)x & 0x7FFFFFFF) * 0.70710678f;
    floats t = 1 / multiply_add(size, splat(0.3275911f), splat(1));
    floats series = splat(1.061405429f);
    series = multiply_add(series, t, splat(-1.453152027f));
    series = multiply_add(series, t, splat(1.421413741f));
    series = multiply_add(series, t, splat(-0.284496736f));
    series = multiply_add(series, t, splat(0.254829592f));
    floats tail = 0.5f * t * series * exp_negative(-size * size);
    return choose_floats(x < 0, tail, 1 - tail);
}

// It is not inlined, since it is rare and `activate` is in every matmul.
__attribute__((noinline, unused)) static floats softplus_of_each(floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = softplus(x[lane]);
    return x;
}

INLINE floats activate(Activation activation, floats x) {
    switch (activation) {
    case SILU:
        return times_sigmoid(x, x);
    case SIGMOID:
        return times_sigmoid(splat(1), x);
    case GELU_PYTORCH_TANH:
    case GELU_NEW:  // (1 + tanh(y)) / 2 is sigmoid(2y)
        return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case GELU:
        return x * normal_cdf(x);
    case RELU:
        return maximum(splat(0), x);
    case RELU2:
        return maximum(splat(0), x) * x;
    case SOFTPLUS:
        return softplus_of_each(x);
    case IDENTITY:
        return x;
    }
    __builtin_unreachable();
}

// activation(gate) * up, with the gate at most `limit` and up within it. `offset_swiglu` replaces the activation.
INLINE floats gated_product(Activation activation, bool offset_swiglu, float limit, floats gate, floats up) {
    gate = at_most(gate, limit);
    up = within(up, limit);
    return offset_swiglu ? times_sigmoid(gate, 1.702f * gate) * (up + 1) : activate(activation, gate) * up;
}

// cap * tanh(x / cap). Near zero, where 1 - e^-2y would lose its digits, it takes the Taylor series.
INLINE floats soft_cap(floats x, float cap) {
    floats y = x / cap;
    floats square = y * y;
    floats decay = exp_negative((floats)((words)(y + y) | 0x80000000));
    floats far = (floats)((words)(cap * (1 - decay) / (1 + decay)) | ((words)x & 0x80000000));
    return choose_floats(square < 0.01f, x * (1 + square * (square * (2.0f / 15) - 1.0f / 3)), far);
}

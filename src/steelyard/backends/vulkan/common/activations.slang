// The activations. `kind` is one of gpu/structs.py's `Activation`; give it as a macro, and the other cases fold away.
#pragma once

float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80.0))); }

// Some drivers' own tanh overflows on large values.
float safe_tanh(float x) {
    if (abs(x) < 0.05) return x * (1 - x * x / 3 * (1 - 0.4 * x * x));
    return 2 * sigmoid(2 * x) - 1;
}

float soft_capped(float x, float cap) { return cap * safe_tanh(x / cap); }

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
float error_function(float x) {
    const float t = 1 / (1 + 0.3275911 * abs(x));
    const float series =
        t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return sign(x) * (1 - series * exp(-x * x));
}

float softplus(float x) {
    const float small = exp(-abs(x));
    return max(x, 0) + (small < 0.01 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}

float activation(int kind, float x) {
    switch (kind) {
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    case GELU_TANH: return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
    case GELU: return x / 2 * (1 + error_function(x * 0.7071067812));
    case RELU: return x < 0 ? 0 : x;
    case RELU_SQUARED: return x < 0 ? 0 : x * x;
    case OFFSET_SWIGLU: return x * sigmoid(1.702 * x);
    case SOFTPLUS: return softplus(x);
    default: return x;
    }
}

// activation(gate) * up, with the gate at most `limit` and up within it. Without a limit, give infinity.
float gated(float gate, float up, int kind, float limit) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return activation(kind, gate) * (kind == OFFSET_SWIGLU ? up + 1 : up);
}

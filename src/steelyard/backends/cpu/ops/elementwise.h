// The part of the elementwise ops that other ops fuse.
#pragma once

#include "abi.h"

// sum += factor * x
void add_scaled(float* restrict sum, float factor, const float* restrict x, int count);

float dot_product(const float* x, const float* y, int count);

// The product of x with `count` values of a float weight, from `first` on.
float dot_weight(const float* x, const Weight* weight, int first, int count);

// out = activation(gate) * up, or without `up`, activation(gate). `out` may be either.
void activate_and_mul(Activation activation, const float* gate, const float* up, float* out, int count);

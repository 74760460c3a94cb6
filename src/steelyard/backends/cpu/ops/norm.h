// The part of the norm ops that other ops fuse.
#pragma once

#include "abi.h"

// out = norm(x), as wide as the norm's scale. `out` may be `x`.
void rms_norm(const RmsNorm* norm, const float* x, float* out);

// The same for `width` values, which meet the norm's scale from channel `first` on.
void rms_norm_part(const RmsNorm* norm, int first, int width, const float* x, float* out);

// The same without a learnt scale.
void unit_rms_norm(float eps, const float* x, float* out, int width);

// The factor that it multiplies x by.
float reciprocal_rms(float eps, const float* x, int width);

#pragma once

#include "formats.h"

typedef struct {
    Weight scale;
    float eps, offset;
} RmsNorm;

// out = norm(x), as wide as the norm's scale. `out` may be `x`.
void rms_norm(const RmsNorm *norm, const float *x, float *out);

// The convolution with a skip connection, which other ops fuse. Its rows only read the history, so any order will do.
#pragma once

#include "abi.h"

// `count` channels, from `first` on, of the result for the step's row `index`. With token taps they are of one head.
void convolve_row(const Context* ctx, const Convolved* of, int index, int first, int count, float* out);

// Writes the history and any snapshot of each span, once all the rows are done.
void keep_history(const Context* ctx, const Convolved* of);

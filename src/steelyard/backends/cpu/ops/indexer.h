// The part of the indexer that other indexers share.
#pragma once

#include <stdint.h>

// Lists the best `top_k` of `seen` scores in rising order of index, and then -1. Where all fit, it reads no score.
void choose_best(const float* scores, int seen, int top_k, int32_t* chosen);

// Weights that a later product reads first, fetched into L2 while memory would otherwise stand idle.
#pragma once
#include "formats.cuh"

// The first rows of a matrix, in whole groups: a block of the product waits for its slowest load.
template <class F> struct Ahead {
    Matrix w;
    int groups;

    // Each of `shares` thread blocks takes one run of them. If the last shares do not come, fewer rows are fetched.
    DEVICE void fetch(int share, int shares) const {
        const int across = (w.width + F::BLOCK - 1) / F::BLOCK, each = (groups * across + shares - 1) / shares;
        const int end = min(each * (share + 1), groups * across);
        typename F::Raw unused;
        for (int i = each * share + warp(); i < end; i += blockDim.x / 32)
            F::template visit<Prefetch>(unused, w, i / across * ROW_GROUP + quad(), i % across * F::BLOCK);
    }
};

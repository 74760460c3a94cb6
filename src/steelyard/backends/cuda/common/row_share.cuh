// A row of values that a thread block holds in its registers, as norms need it.
#pragma once
#include "common/runs.cuh"

// The threads that share out a row.
struct WholeBlock {
    static DEVICE int count() { return blockDim.x; }
    static DEVICE float sum(float value) { return block_sum(value); }
};

// A thread's share of a group of `width` values: EACH runs of eight. Those past the end are zeros.
template <int EACH, class Threads = WholeBlock>
struct Share {
    int width;
    Vec8 runs[EACH];

    // Calls body(run, column) for each run that is inside the group.
    template <class Body>
    DEVICE void each_run(Body body) {
#pragma unroll
        for (int run = 0; run < EACH; run++) {
            const int column = 8 * (run * Threads::count() + threadIdx.x);
            if (column < width) body(run, column);
        }
    }
    // Replaces each value that is inside the group by change(value, run, i).
    template <class Change>
    DEVICE void update(Change change) {
        each_run([&](int run, int) {
#pragma unroll
            for (int i = 0; i < 8; i++) runs[run].at[i] = change(runs[run].at[i], run, i);
        });
    }
    template <class Read>
    static DEVICE Share read(int width, Read read_run) {
        Share share = {width};
        share.each_run([&](int run, int column) { share.runs[run] = read_run(column); });
        return share;
    }
    static DEVICE Share load(const float* from, int width) {
        return read(width, [&](int column) { return Vec8::load(from + column); });
    }
    // A vector's elements from `first` on, plus `offset`. An absent vector is zeros.
    static DEVICE Share load(const Vector& vector, int first, float offset, int width) {
        Share share = read(width, [&](int column) { return load_vec8(vector, first + column); });
        share.update([&](float value, int, int) { return value + offset; });
        return share;
    }
    template <class T>
    DEVICE void store(void* out, u64 first) {
        each_run([&](int run, int column) { store_as<T>(out, first + column, runs[run]); });
    }

    // The sum of term(value) over the whole group, where term(0) is 0.
    template <class Term>
    DEVICE float sum(Term term) const {
        float total = 0;
#pragma unroll
        for (int i = 0; i < 8 * EACH; i++) total += term(runs[i / 8].at[i % 8]);
        return Threads::sum(total);
    }
    DEVICE float sum_of_squares() const {
        return sum([](float value) { return value * value; });
    }
    DEVICE void normalize(const Share& scale, float mean_square, float eps) {
        const float inverse = rsqrtf(mean_square + eps);
        update([&](float value, int run, int i) { return value * (inverse * scale.runs[run].at[i]); });
    }
    DEVICE void normalize(const Share& scale, float eps) { normalize(scale, sum_of_squares() / width, eps); }
    DEVICE void add(const Share& other) {
        update([&](float value, int run, int i) { return value + other.runs[run].at[i]; });
    }
};

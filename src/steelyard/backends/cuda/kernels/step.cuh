// The step table of backends/step.py, and the cache that its page tables point into.
#pragma once
#include "common.cuh"

struct Span {
    int first_row, rows, carried_step, carried_owner;
};

struct Output {
    int row, owner;
    float temperature, top_p, min_p, repetition;
    int top_k, penalties, penalty_count, bias_count;
    u64 key;
    int mask, scored, forced;
};

struct Result {
    int token, step, owner;
    float own_score;
    int likeliest[MAX_SCORED];
    float scores[MAX_SCORED];
};

struct alignas(16) Row {
    int token, position, pages, span;
};

struct Step {
    int* words;
    const Span* spans;
    const Output* outputs;
    const Row* rows;

    DEVICE int row_count() const { return words[0]; }
    DEVICE int output_count() const { return words[1]; }
    DEVICE int number() const { return words[3]; }
};

// [page][keys, values][head][position in page][channel], in a 16-bit type. Unwritten slots may hold NaN.
template <int HEAD_SIZE> struct Cache {
    u16* data;
    int heads;

    DEVICE u16* keys(const int* pages, int head, int position) const {
        return data + (((u64)pages[position / PAGE] * 2 * heads + head) * PAGE + position % PAGE) * HEAD_SIZE;
    }
    DEVICE int keys_to_values() const { return heads * PAGE * HEAD_SIZE; }
};

// The step table of backends/step.py, and the cache that its page tables point into.
#pragma once
#include "common.cuh"

struct alignas(16) Span {
    int first_row, rows, carried_step, carried_owner;
    int window_pages, source, own, snapshot, snapshot_rows;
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
    DEVICE int span_count() const { return words[2]; }
    DEVICE int number() const { return words[3]; }
};

// [page][keys, values][head][position in page][channel], in a 16-bit type. Unwritten slots may hold NaN.
template <int HEAD_SIZE> struct Cache {
    u16* data;
    int heads;
    int window;  // or the whole context
    int rolls;

    DEVICE const int* pages_of(const Step& step, const Row& row) const {
        return step.words + (rolls ? step.spans[row.span].window_pages : row.pages);
    }
    DEVICE int first_seen(int position) const { return max(0, position + 1 - window); }
    DEVICE u16* keys(const int* pages, int head, int position) const {
        return data + (((u64)pages[position / PAGE] * 2 * heads + head) * PAGE + position % PAGE) * HEAD_SIZE;
    }
    DEVICE int keys_to_values() const { return heads * PAGE * HEAD_SIZE; }
};

// Turns a product of a query and a key into a score in base 2. With CAPPED, `inner` is the scale over the cap.
template <bool CAPPED> struct Scoring {
    float inner, outer;
    int whole_span;  // each row sees as far as its span's last

    DEVICE float capped(float product) const { return CAPPED ? tanhf(product * inner) : product; }
};

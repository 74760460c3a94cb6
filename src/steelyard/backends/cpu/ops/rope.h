// The part of the RoPE ops that other ops fuse.
#pragma once

#include <stdbool.h>

#include "abi.h"

// The cosine and sine of each pair's angle, at one position.
typedef struct {
    int pairs;
    bool interleaved;
    float cos[MAX_HEAD_SIZE / 2];
    float sin[MAX_HEAD_SIZE / 2];
} CosSin;

// A negative position turns backwards.
void compute_cos_sin(const Rope* rope, const SpanEntry* span, int position, CosSin* table);

// The same, where each pair's position is moved by its entry in a row of `shifts`, if there are any.
void shifted_cos_sin(const Rope* rope, const SpanEntry* span, int position, const Buffer* shifts, int row,
                     CosSin* table);

// Turns the last channels of each head of `size`, among `width` values.
void rope_last(const CosSin* table, float* heads, int width, int size);

// head = rope(norm(head)), where RoPE turns the first channels. The norm may be absent.
void norm_and_rope(const RmsNorm* norm, const CosSin* table, float* head);

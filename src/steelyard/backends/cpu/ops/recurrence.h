// What the recurrences share.
//
// A work item is a strip of one span's channels, whose state stays in the processor's cache. It takes the span's rows
// in order, so it makes no difference where a sequence is cut into steps.
#pragma once

#include <math.h>

#include "common/activation.h"
#include "common/formats.h"
#include "common/step.h"

enum {
    STRIP_VECTORS = 4,
    STRIP = STRIP_VECTORS * LANES,
};

// The strip's state in the span's own slot, set to what the span starts from. Slots are `slot` floats apart.
INLINE float* start_state(const SpanEntry* span, float* strips, size_t slot, size_t bytes) {
    float* state = strips + span->own_slot * slot;
    if (span->source_slot < 0) {
        memset(state, 0, bytes);
    } else if (span->source_slot != span->own_slot) {
        memcpy(state, strips + span->source_slot * slot, bytes);
    }
    return state;
}

// Saves the strip's state if there is a snapshot after `row`.
INLINE void snapshot_state(const Context* ctx, int row, float* strips, size_t slot, size_t bytes) {
    const int snapshot = slot_after(ctx, row);
    if (snapshot >= 0)
        memmove(strips + snapshot * slot, strips + ctx->spans[ctx->rows[row].span].own_slot * slot, bytes);
}

// The logarithm of a head's decay over one unit of time.
INLINE float rate_of(const Weight* rates, bool exponentiated, int head) {
    return exponentiated ? element_at(rates, head) : -expf(element_at(rates, head));
}

INLINE float decay_over(float step, float rate) {
    float decay = expf(rate * step);
    return decay < 0x1p-64f ? 0 : decay;  // spares slow denormals
}

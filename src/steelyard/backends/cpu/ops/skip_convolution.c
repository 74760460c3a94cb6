#include "ops/skip_convolution.h"

#include "common/formats.h"
#include "common/step.h"

enum { STRIP = 128 };  // channels

static float* kept(const Convolved* of, int slot, int token) {
    return of->history + ((size_t)slot * (of->size - 1) + token) * of->x.width;
}

// A strip of the input at a span's row of that number, which is negative for one in the history.
static const float* input(const Convolved* of, const SpanEntry* span, int number, int first) {
    static const float zeros[STRIP];
    if (number >= 0) return row_of(&of->x, span->first_row + number) + first;
    return span->source_slot < 0 ? zeros : kept(of, span->source_slot, of->size - 1 + number) + first;
}

// Widens `count` of a weight's values. `out` has room for whole vectors.
static void widen_taps(const Weight* weight, int first, int count, float* out) {
    for (int index = 0; index < count; index += LANES) store(out + index, load_vector(weight, first + index));
}

static void convolve_strip(const Context* ctx, const Convolved* of, int index, int first, int count,
                           float* restrict out) {
    const SpanEntry* span = &ctx->spans[ctx->rows[index].span];
    const int size = of->size;
    const int heads = of->token_taps.width / size;
    float taps[MAX_TAPS * STRIP];
    if (!of->by_lag) widen_taps(&of->taps, first * size, count * size, taps);
    memset(out, 0, count * sizeof *out);
    for (int lag = 0; lag < size; lag++) {
        if (of->by_lag) widen_taps(&of->taps, lag * of->x.width + first, count, taps);
        const float* own = of->by_lag ? taps : taps + size - 1 - lag;
        const int step = of->by_lag ? 1 : size;
        const float* x = input(of, span, index - span->first_row - lag, first);
        float shared = lag == 0;
        if (heads) shared += row_of(&of->token_taps, index)[first / (of->x.width / heads) * size + lag];
        for (int channel = 0; channel < count; channel++) out[channel] += (own[channel * step] + shared) * x[channel];
    }
    for (int channel = 0; channel < count; channel++) out[channel] *= of->scale;
}

void convolve_row(const Context* ctx, const Convolved* of, int index, int first, int count, float* out) {
    for (int done = 0; done < count; done += STRIP) {
        convolve_strip(ctx, of, index, first + done, min_int(STRIP, count - done), out + done);
    }
}

// Puts the inputs that follow a span's first `rows` in a slot. Within one slot, each moves to an earlier place.
static void keep_after(const Convolved* of, const SpanEntry* span, int rows, int slot) {
    const int earlier = of->size - 1;
    for (int token = 0; token < earlier; token++) {
        for (int first = 0; first < of->x.width; first += STRIP) {
            const size_t bytes = min_int(STRIP, of->x.width - first) * sizeof(float);
            memcpy(kept(of, slot, token) + first, input(of, span, rows - earlier + token, first), bytes);
        }
    }
}

// The slot that a span started from may be one of those that it writes, so that one is written last.
void keep_history(const Context* ctx, const Convolved* of) {
    for (const SpanEntry* span = ctx->spans; span < ctx->spans + ctx->header->spans; span++) {
        int source_rows = span->own_slot == span->source_slot ? span->rows : 0;
        if (!source_rows) keep_after(of, span, span->rows, span->own_slot);
        for (int rows = 1; rows <= span->rows; rows++) {
            const int slot = slot_after(ctx, span->first_row + rows - 1);
            if (slot < 0) continue;
            if (slot == span->source_slot) {
                source_rows = rows;
            } else {
                keep_after(of, span, rows, slot);
            }
        }
        if (source_rows) keep_after(of, span, source_rows, span->source_slot);
    }
}

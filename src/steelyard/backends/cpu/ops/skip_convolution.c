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

// The slot that a span started from may be one of those that it writes, so a strip is read whole first.
void keep_history(const Context* ctx, const Convolved* of) {
    const int earlier = of->size - 1;
    for (const SpanEntry* span = ctx->spans; span < ctx->spans + ctx->header->spans; span++) {
        const int ends[2] = {span->rows, span->snapshot_rows};
        const int slots[2] = {span->own_slot, span->snapshot_slot};
        const int tokens = (span->snapshot_rows ? 2 : 1) * earlier;
        for (int first = 0; first < of->x.width; first += STRIP) {
            const size_t bytes = min_int(STRIP, of->x.width - first) * sizeof(float);
            float latest[2 * MAX_TAPS][STRIP];
            for (int token = 0; token < tokens; token++) {
                memcpy(latest[token], input(of, span, ends[token / earlier] - earlier + token % earlier, first), bytes);
            }
            for (int token = 0; token < tokens; token++) {
                memcpy(kept(of, slots[token / earlier], token % earlier) + first, latest[token], bytes);
            }
        }
    }
}

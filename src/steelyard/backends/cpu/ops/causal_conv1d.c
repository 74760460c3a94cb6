// The short causal convolution before a recurrent layer.
//
// A work item is a strip of one span's channels. It takes the span's rows in order, so it makes no difference where
// a sequence is cut into steps.
#include "common/formats.h"
#include "common/step.h"
#include "ops/elementwise.h"

enum { STRIP = 256 };  // channels

typedef struct {
    const Context* ctx;
    const CausalConv1dArgs* op;
    int strips;  // of each span
} Job;

// Copies `count` channels, from `first` on, of buffers that lie side by side: into `strip`, or if `outward` from it.
static void move_channels(const Buffer* buffer, int row, int first, int count, float* strip, bool outward) {
    for (; count; buffer++) {
        int here = max_int(0, min_int(count, buffer->width - first));
        if (here) {
            float* channels = row_of(buffer, row) + first;
            memcpy(outward ? channels : strip, outward ? strip : channels, here * sizeof *strip);
        }
        strip += here;
        count -= here;
        first = max_int(0, first - buffer->width);
    }
}

static void convolve_strip(const void* argument, int item) {
    const Job* job = argument;
    const CausalConv1dArgs* op = job->op;
    const SpanEntry* span = &job->ctx->spans[item / job->strips];
    const int channels = op->taps.rows;
    const int taps = op->taps.width;
    const int first = item % job->strips * STRIP;
    const int count = min_int(STRIP, channels - first);
    const size_t bytes = count * sizeof(float);
    const int earlier = (taps - 1) * op->dilation;
    const int window = earlier + 1;
    const size_t slot = (size_t)earlier * channels;

    // The input at the span's row t is in recent[(t + earlier) % window].
    float weights[MAX_TAPS][STRIP];
    float recent[MAX_TAPS * MAX_DILATION][STRIP];
    float sums[STRIP];
    float bias[STRIP] = {0};
    for (int channel = 0; op->bias.bytes && channel < count; channel += LANES) {
        store(bias + channel, load_vector(&op->bias, first + channel));
    }
    for (int tap = 0; tap < taps; tap++) {
        for (int channel = 0; channel < count; channel++) {
            weights[tap][channel] = element_at(&op->taps, (size_t)(first + channel) * taps + tap);
        }
    }
    for (int token = 0; token < earlier; token++) {
        if (span->source_slot < 0) {
            memset(recent[token], 0, bytes);
        } else {
            memcpy(recent[token], op->history + span->source_slot * slot + token * channels + first, bytes);
        }
    }
    for (int row = 0; row < span->rows; row++) {
        move_channels(op->inputs, span->first_row + row, first, count, recent[(row + earlier) % window], false);
        memcpy(sums, bias, bytes);
        for (int tap = 0; tap < taps; tap++) {
            const float* input = recent[(row + tap * op->dilation) % window];
            for (int channel = 0; channel < count; channel++) sums[channel] += weights[tap][channel] * input[channel];
        }
        activate_and_mul(op->activation, sums, NULL, sums, count);
        move_channels(op->outs, span->first_row + row, first, count, sums, true);

        // The history is saved for a snapshot, and after the span's last row.
        const int to[2] = {slot_after(job->ctx, span->first_row + row), row + 1 == span->rows ? span->own_slot : -1};
        for (int each = 0; each < 2; each++) {
            for (int token = 0; to[each] >= 0 && token < earlier; token++) {
                float* kept = op->history + to[each] * slot + token * channels + first;
                memcpy(kept, recent[(row + 1 + token) % window], bytes);
            }
        }
    }
}

void op_causal_conv1d(const Context* ctx, const CausalConv1dArgs* op) {
    Job job = {ctx, op, ceil_div(op->taps.rows, STRIP)};
    pool_run(ctx->pool, convolve_strip, &job, ctx->header->spans * job.strips);
}

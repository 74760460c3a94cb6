// Attention residuals, and the gates on a looped layer's messages.
#include <math.h>

#include "common/activation.h"
#include "common/step.h"
#include "ops/elementwise.h"
#include "ops/norm.h"
#include "ops/skip_convolution.h"

enum {
    ITEM_RANKS = 16,
    ITEM_CHANNELS = 256,
};

static void weigh_sources(const ResidualRead* read, float eps, int row, float* out) {
    const int width = read->out.width;
    float inverses[MAX_SOURCES];
    float scores[MAX_SOURCES];
    float top = -INFINITY;
    for (int index = 0; index < read->count; index++) {
        const float* source = row_of(&read->sources[index], row);
        inverses[index] = reciprocal_rms(eps, source, width);
        scores[index] = dot_weight(source, &read->queries, read->query * width, width) * inverses[index] / sqrtf(width);
        top = fmaxf(top, scores[index]);
    }
    float sum = 0;
    for (int index = 0; index < read->count; index++) sum += expf(scores[index] - top);
    memset(out, 0, width * sizeof *out);
    for (int index = 0; index < read->count; index++) {
        add_scaled(out, expf(scores[index] - top) / sum * inverses[index], row_of(&read->sources[index], row), width);
    }
}

static void attend_residuals_row(const Context* ctx, const void* argument, int row) {
    const AttendResidualsArgs* op = argument;
    if (op->total.values) convolve_row(ctx, &op->update, row, 0, op->total.width, row_of(&op->total, row));
    if (op->base.values) add_scaled(row_of(&op->total, row), 1, row_of(&op->base, row), op->total.width);
    if (op->cleared.values) memset(row_of(&op->cleared, row), 0, op->cleared.width * sizeof(float));
    for (const ResidualRead* read = op->reads; read < op->reads + op->count; read++) {
        float* out = row_of(&read->out, row);
        if (read->queries.bytes) {
            weigh_sources(read, op->source_eps, row, out);
        } else {
            memcpy(out, row_of(read->sources, row), read->out.width * sizeof *out);
        }
        if (read->norm.scale.bytes) rms_norm(&read->norm, out, out);
    }
}

void op_attend_residuals(const Context* ctx, const AttendResidualsArgs* op) {
    for_each_row(ctx, attend_residuals_row, op, op->count ? &op->reads->out : &op->total);
    if (op->total.values) keep_history(ctx, &op->update);
}

// An item is a part of one message of one row. Rows vary fastest, so that a thread keeps to the same weights.
typedef struct {
    const GateMessagesArgs* op;
    int rows;
} Job;

static void project_down(const void* argument, int item) {
    const Job* job = argument;
    const int row = item % job->rows;
    const GatedMessage* each = &job->op->messages[item / job->rows % job->op->count];
    const int first = item / job->rows / job->op->count * ITEM_RANKS;
    const int width = each->x.width;
    const float* x = row_of(&each->x, row);
    const float* message = row_of(&each->message, row);
    const float for_x = reciprocal_rms(each->eps, x, width);
    const float for_message = reciprocal_rms(each->eps, message, width);
    for (int rank = first; rank < min_int(first + ITEM_RANKS, each->low_rank.width); rank++) {
        const float of_x = dot_weight(x, &each->down, 2 * rank * width, width);
        const float of_message = dot_weight(message, &each->down, (2 * rank + 1) * width, width);
        row_of(&each->low_rank, row)[rank] = for_x * of_x + for_message * of_message;
    }
}

static void project_up_and_gate(const void* argument, int item) {
    const Job* job = argument;
    const int row = item % job->rows;
    const GatedMessage* each = &job->op->messages[item / job->rows % job->op->count];
    const int first = item / job->rows / job->op->count * ITEM_CHANNELS;
    const int count = min_int(ITEM_CHANNELS, each->x.width - first);
    const int rank = each->low_rank.width;
    float forget[ITEM_CHANNELS];
    float gain[ITEM_CHANNELS];
    for (int channel = 0; channel < count; channel++) {
        forget[channel] = dot_weight(row_of(&each->low_rank, row), &each->forget, (first + channel) * rank, rank);
        gain[channel] = dot_weight(row_of(&each->low_rank, row), &each->gain, (first + channel) * rank, rank);
    }
    for (int channel = 0; channel < count; channel += LANES) {
        const int left = count - channel;
        const floats x = load_first(row_of(&each->x, row) + first + channel, left);
        const floats message = load_first(row_of(&each->message, row) + first + channel, left);
        const floats kept = (1 - soft_cap(load_first(forget + channel, left), 1)) * x;  // a cap of 1 is tanh
        const floats gained = soft_cap(load_first(gain + channel, left), 1) * message;
        store_first(row_of(&each->out, row) + first + channel, kept + gained, left);
    }
}

void op_gate_messages(const Context* ctx, const GateMessagesArgs* op) {
    const Job job = {op, ctx->header->rows};
    const int pairs = job.rows * op->count;
    pool_run(ctx->pool, project_down, &job, pairs * ceil_div(op->messages->low_rank.width, ITEM_RANKS));
    pool_run(ctx->pool, project_up_and_gate, &job, pairs * ceil_div(op->messages->x.width, ITEM_CHANNELS));
}

// Hyper-connections: reading, writing and mixing several residual streams. A row holds its streams side by side.
#include <math.h>

#include "common/activation.h"
#include "common/formats.h"
#include "common/step.h"
#include "ops/norm.h"

typedef float Mixing[MAX_STREAMS][MAX_STREAMS];  // [from][to]

static void expand_streams_row(const Context* ctx, const void* argument, int row) {
    const ExpandStreamsArgs* op = argument;
    for (int first = 0; first < op->streams.width; first += op->x.width) {
        memcpy(row_of(&op->streams, row) + first, row_of(&op->x, row), op->x.width * sizeof(float));
    }
}

void op_expand_streams(const Context* ctx, const ExpandStreamsArgs* op) {
    for_each_row(ctx, expand_streams_row, op, &op->streams);
}

static void average_streams_row(const Context* ctx, const void* argument, int row) {
    const AverageStreamsArgs* op = argument;
    const int width = op->out.width;
    const int count = op->streams.width / width;
    float* restrict out = row_of(&op->out, row);
    memset(out, 0, width * sizeof *out);
    for (int index = 0; index < count; index++) {
        const float* restrict stream = row_of(&op->streams, row) + index * width;
        for (int channel = 0; channel < width; channel++) out[channel] += stream[channel] / count;
    }
}

void op_average_streams(const Context* ctx, const AverageStreamsArgs* op) {
    for_each_row(ctx, average_streams_row, op, &op->out);
}

static void read_streams_row(const Context* ctx, const void* argument, int row) {
    const ReadStreamsArgs* op = argument;
    const Buffer* streams = &op->mixing.matmul.x;
    const Buffer* all_logits = &op->mixing.matmul.projections[0].out;
    const int width = op->out.width;
    const int count = streams->width / width;

    const float factor = reciprocal_rms(op->norm_eps, row_of(streams, row), streams->width);
    float* logits = row_of(all_logits, row);
    for (int index = 0; index < all_logits->width; index++) {
        const int kind = min_int(index / count, 2);  // pre, post or comb
        logits[index] = element_at(&op->scale, kind) * factor * logits[index] + element_at(&op->base, index);
    }

    float* restrict out = row_of(&op->out, row);
    memset(out, 0, width * sizeof *out);
    for (int index = 0; index < count; index++) {
        const float* restrict stream = row_of(streams, row) + index * width;
        const float pre = sigmoid(logits[index]) + op->eps;
        for (int channel = 0; channel < width; channel++) out[channel] += pre * stream[channel];
    }
}

void op_read_streams(const Context* ctx, const ReadStreamsArgs* op) {
    op_project(ctx, &op->mixing);
    for_each_row(ctx, read_streams_row, op, &op->mixing.matmul.x);
}

// Divides `count` values that are `step` apart by their sum plus `eps`.
static void normalize_line(float* line, int count, int step, float eps) {
    float sum = 0;
    for (int index = 0; index < count; index++) sum += line[index * step];
    for (int index = 0; index < count; index++) line[index * step] /= sum + eps;
}

static void sinkhorn(const WriteStreamsArgs* op, const float* logits, int count, Mixing mixing) {
    for (int from = 0; from < count; from++, logits += count) {
        float top = logits[0];
        for (int to = 1; to < count; to++) top = fmaxf(top, logits[to]);
        for (int to = 0; to < count; to++) mixing[from][to] = expf(logits[to] - top);
        normalize_line(mixing[from], count, 1, 0);
        for (int to = 0; to < count; to++) mixing[from][to] += op->eps;
    }
    float* const matrix = (float*)mixing;
    for (int iteration = 0; iteration < op->sinkhorn_iters; iteration++) {
        for (int from = 0; iteration > 0 && from < count; from++) normalize_line(mixing[from], count, 1, op->eps);
        for (int to = 0; to < count; to++) normalize_line(matrix + to, count, MAX_STREAMS, op->eps);
    }
}

static void write_streams_row(const Context* ctx, const void* argument, int row) {
    const WriteStreamsArgs* op = argument;
    const int width = op->update.width;
    const int count = op->streams.width / width;
    const float* logits = row_of(&op->logits, row);
    float post[MAX_STREAMS];
    for (int to = 0; to < count; to++) post[to] = 2 * sigmoid(logits[count + to]);
    Mixing mixing;
    sinkhorn(op, logits + 2 * count, count, mixing);

    float* streams = row_of(&op->streams, row);
    for (int channel = 0; channel < width; channel += LANES) {
        const int left = width - channel;
        const floats update = load_first(row_of(&op->update, row) + channel, left);
        floats before[MAX_STREAMS];
        for (int from = 0; from < count; from++) before[from] = load_first(streams + from * width + channel, left);
        for (int to = 0; to < count; to++) {
            floats sum = post[to] * update;
            for (int from = 0; from < count; from++) sum = multiply_add(splat(mixing[from][to]), before[from], sum);
            store_first(streams + to * width + channel, sum, left);
        }
    }
}

void op_write_streams(const Context* ctx, const WriteStreamsArgs* op) {
    for_each_row(ctx, write_streams_row, op, &op->streams);
}

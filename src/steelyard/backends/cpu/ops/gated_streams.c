// Gated residual streams. A row holds its streams side by side.
#include <math.h>

#include "common/activation.h"
#include "common/step.h"
#include "ops/elementwise.h"
#include "ops/norm.h"

static void normalize_streams_row(const Context* ctx, const void* argument, int row) {
    const NormalizeStreamsArgs* op = argument;
    const int width = op->streams.width / op->count;
    float* streams = row_of(&op->streams, row);
    float* normed = row_of(&op->normed, row);
    for (int stream = 0; stream < op->count; stream++) {
        const int first = stream * width;
        if (op->gains.values) {
            add_scaled(streams + first, 2 * sigmoid(row_of(&op->gains, row)[stream]), row_of(&op->update, row), width);
        } else if (op->update.values) {
            add_scaled(streams + first, 1, row_of(&op->update, row) + first, width);
        }
        rms_norm_part(&op->norm, first, width, streams + first, normed + first);
    }
    const float share = 1.0f / op->count;
    for (int channel = 0; channel < op->streams.width; channel++) normed[channel] *= share;
    if (op->out.values) memcpy(row_of(&op->out, row), normed, op->out.width * sizeof *normed);
}

void op_normalize_streams(const Context* ctx, const NormalizeStreamsArgs* op) {
    for_each_row(ctx, normalize_streams_row, op, &op->streams);
}

static void mix_streams_row(const Context* ctx, const void* argument, int row) {
    const MixStreamsArgs* op = argument;
    const int width = op->out.width;
    const float* normed = row_of(&op->normed, row);
    const float* gates = row_of(&op->gates, row);
    for (int channel = 0; channel < width; channel += LANES) {
        const int left = width - channel;
        floats sum = {0};
        for (int at = channel; at < op->normed.width; at += width) {
            sum += times_sigmoid(load_first(normed + at, left), load_first(gates + at, left));
        }
        store_first(row_of(&op->out, row) + channel, sum, left);
    }
    if (op->cleared.values) memset(row_of(&op->cleared, row), 0, width * sizeof(float));
}

void op_mix_streams(const Context* ctx, const MixStreamsArgs* op) {
    for_each_row(ctx, mix_streams_row, op, &op->normed);
}

static float signed_root(float x) { return x == 0 ? 0 : copysignf(sqrtf(fabsf(x) < 1e-6f ? 1e-6f : fabsf(x)), x); }

// A stream's part of `out` holds its normed key at first.
static void gate_by_streams_row(const Context* ctx, const void* argument, int row) {
    const GateByStreamsArgs* op = argument;
    const int width = op->value.width;
    const int count = op->streams.width / width;
    const float* value = row_of(&op->value, row);
    for (int first = 0; first < op->streams.width; first += width) {
        float* out = row_of(&op->out, row) + first;
        rms_norm_part(&op->key_norm, first, width, row_of(&op->keys, row) + first, out);
        const float match = count * dot_product(row_of(&op->queries, row) + first, out, width) / sqrtf(width);
        const float gate = sigmoid(signed_root(match));
        for (int channel = 0; channel < width; channel++) out[channel] = gate * value[channel];
        add_scaled(row_of(&op->streams, row) + first, 1, out, width);
        rms_norm_part(&op->out_norm, first, width, out, out);
    }
}

void op_gate_by_streams(const Context* ctx, const GateByStreamsArgs* op) {
    for_each_row(ctx, gate_by_streams_row, op, &op->streams);
}

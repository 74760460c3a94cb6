// Mamba-2's selective scan, in its recurrent form.
#include "ops/recurrence.h"

typedef struct {
    const Context* ctx;
    const SelectiveScanArgs* op;
    int strips;  // of each span
} Job;

// What one token gives all the channels of a head.
typedef struct {
    const float* b;
    const float* c;
    float step;
    float decay;
    float skip;
} Token;

// Updates a strip of the state with one token, and writes its output. The strip is `lanes` floats wide, or `vectors`.
INLINE void advance(int vectors, int lanes, int state_size, float* restrict state, Token token, const float* x,
                    float* out) {
    floats inputs[STRIP_VECTORS];
    floats sums[STRIP_VECTORS];
    UNROLL for (int at = 0; at < vectors; at++) {
        floats value = load_first(x + at * LANES, lanes - at * LANES);
        inputs[at] = value * token.step;
        sums[at] = value * token.skip;
    }
    for (int index = 0; index < state_size; index++) {
        UNROLL for (int at = 0; at < vectors; at++) {
            float* place = state + index * lanes + at * LANES;
            floats kept = load_first(place, lanes - at * LANES) * token.decay;
            kept = multiply_add(inputs[at], splat(token.b[index]), kept);
            store_first(place, kept, lanes - at * LANES);
            sums[at] = multiply_add(kept, splat(token.c[index]), sums[at]);
        }
    }
    UNROLL for (int at = 0; at < vectors; at++) store_first(out + at * LANES, sums[at], lanes - at * LANES);
}

static void scan_strip(const void* argument, int item) {
    const Job* job = argument;
    const SelectiveScanArgs* op = job->op;
    const SpanEntry* span = &job->ctx->spans[item / job->strips];
    const int heads = op->dt.width;
    const int state_size = op->state_size;
    const int head_size = op->x.width / heads;
    const int head_strips = job->strips / heads;
    const int head = item % job->strips / head_strips;
    const int first = item % head_strips * STRIP;
    const int group = head * (op->b.width / state_size) / heads;
    const int lanes = min_int(STRIP, head_size - first);
    const int channel = head * head_size + first;
    const size_t slot = (size_t)op->x.width * state_size;
    const size_t bytes = (size_t)state_size * lanes * sizeof(float);

    float* strips = op->state + (size_t)channel * state_size;
    float* state = start_state(span, strips, slot, bytes);
    const float rate = rate_of(&op->rate, op->exponentiated, head);
    for (int row = span->first_row; row < span->first_row + span->rows; row++) {
        float step = softplus(row_of(&op->dt, row)[head] + element_at(&op->bias, head));
        if (step < op->least_step) step = op->least_step;
        const Token token = {
            .b = row_of(&op->b, row) + group * state_size,
            .c = row_of(&op->c, row) + group * state_size,
            .step = step,
            .decay = decay_over(step, rate),
            .skip = element_at(&op->skip, head),
        };
        const float* x = row_of(&op->x, row) + channel;
        float* out = row_of(&op->out, row) + channel;
        if (lanes == STRIP) {
            advance(STRIP_VECTORS, STRIP, state_size, state, token, x, out);
        } else {
            for (int at = 0; at < lanes; at += LANES) {  // a narrow strip is laid out as strips of one vector
                advance(1, min_int(LANES, lanes - at), state_size, state + at * state_size, token, x + at, out + at);
            }
        }
        snapshot_state(job->ctx, row, strips, slot, bytes);
    }
}

void op_selective_scan(const Context* ctx, const SelectiveScanArgs* op) {
    Job job = {ctx, op, op->dt.width * ceil_div(op->x.width / op->dt.width, STRIP)};
    pool_run(ctx->pool, scan_strip, &job, ctx->header->spans * job.strips);
}

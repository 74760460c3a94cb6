// Convolve and DeltaRule. A work item is a strip of one span's channels, which takes the span's rows in order,
// so it makes no difference where a sequence is cut into steps.
#include "formats.h"
#include "functions.h"
#include "step.h"

enum { MAX_TAPS = 8, MAX_PIECES = 3, CONVOLVED = 256, STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

// A slot of the history is [earlier token][channel].
typedef struct {
    Buffer inputs[MAX_PIECES], outs[MAX_PIECES];
    Weight taps;  // [channel][tap]
    Activation activation;
    float *history;
} Convolve;

// A slot of the state is [head][strip][key's channel][value's channel in the strip].
typedef struct {
    Buffer q, k, v, beta, dt, out;
    Weight rate, bias;
    float *state;
    int32_t key_size;
    bool exponentiated, tiled;
} DeltaRule;

typedef struct {
    const Context *context;
    const void *op;
    int strips;  // of each span
} Job;

static float element_at(const Weight *weight, size_t index) {
    if (weight->format->element != F32) return load_elements(weight->format->element, weight->bytes, index)[0];
    float value;
    memcpy(&value, weight->bytes + 4 * index, sizeof value);
    return value;
}

// Between `strip` and `count` channels, from `first` on, of buffers that lie side by side.
static void move_channels(const Buffer *buffer, int row, int first, int count, float *strip, bool outward) {
    for (; count; buffer++) {
        int here = larger(0, smaller(count, buffer->width - first));
        if (here) {
            float *channels = row_of(buffer, row) + first;
            memcpy(outward ? channels : strip, outward ? strip : channels, here * sizeof *strip);
        }
        strip += here, count -= here, first = larger(0, first - buffer->width);
    }
}

static void convolve_strip(const void *argument, int item) {
    const Job *job = argument;
    const Convolve *op = job->op;
    const Span *span = &job->context->spans[item / job->strips];
    const int channels = op->taps.rows, taps = op->taps.width, first = item % job->strips * CONVOLVED;
    const int count = smaller(CONVOLVED, channels - first);
    const size_t bytes = count * sizeof(float), slot = (size_t)(taps - 1) * channels;

    // The input at the span's row t is in recent[(t + taps - 1) % taps].
    float weights[MAX_TAPS][CONVOLVED], recent[MAX_TAPS][CONVOLVED], sums[CONVOLVED];
    for (int tap = 0; tap < taps; tap++) {
        for (int channel = 0; channel < count; channel++) {
            weights[tap][channel] = element_at(&op->taps, (size_t)(first + channel) * taps + tap);
        }
        if (span->slots.source < 0) {
            memset(recent[tap], 0, bytes);
        } else if (tap < taps - 1) {
            memcpy(recent[tap], op->history + span->slots.source * slot + tap * channels + first, bytes);
        }
    }
    for (int row = 0; row < span->rows; row++) {
        move_channels(op->inputs, span->first_row + row, first, count, recent[(row + taps - 1) % taps], false);
        memset(sums, 0, bytes);
        for (int tap = 0; tap < taps; tap++) {
            const float *input = recent[(row + tap) % taps];
            for (int channel = 0; channel < count; channel++) sums[channel] += weights[tap][channel] * input[channel];
        }
        apply_gate(op->activation, sums, NULL, sums, count);
        move_channels(op->outs, span->first_row + row, first, count, sums, true);

        const int ends[2] = {span->slots.snapshot_rows, span->rows}, to[2] = {span->slots.snapshot, span->slots.own};
        for (int each = 0; each < 2; each++) {
            for (int tap = 0; row + 1 == ends[each] && tap < taps - 1; tap++) {
                memcpy(op->history + to[each] * slot + tap * channels + first, recent[(row + 1 + tap) % taps], bytes);
            }
        }
    }
}

static float inverse_length(const float *x, int count) {
    floats squares = {0};
    for (int index = 0; index < count; index += LANES) {
        floats value = load_first(x + index, count - index);
        squares = multiply_add(value, value, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + 1e-6f);
}

// One token, on the `vectors` of a strip whose rows are `lanes` wide.
INLINE void advance(int vectors, int lanes, int key_size, float *restrict state, const float *q, const float *k,
                    const float *v, float beta, float decay, float *out) {
    floats recalled[STRIP_VECTORS] = {0}, sums[STRIP_VECTORS] = {0};
    for (int key = 0; key < key_size; key++) {
        UNROLL for (int at = 0; at < vectors; at++) {
            floats kept = load_first(state + key * lanes + at * LANES, lanes - at * LANES);
            recalled[at] = multiply_add(kept, splat(k[key]), recalled[at]);
        }
    }
    float per_k = inverse_length(k, key_size), per_q = inverse_length(q, key_size) / sqrtf(key_size);
    UNROLL for (int at = 0; at < vectors; at++) {
        floats value = load_first(v + at * LANES, lanes - at * LANES);
        recalled[at] = (value - recalled[at] * (decay * per_k)) * (beta * per_k);
    }
    for (int key = 0; key < key_size; key++) {
        UNROLL for (int at = 0; at < vectors; at++) {
            float *place = state + key * lanes + at * LANES;
            floats kept = multiply_add(recalled[at], splat(k[key]), load_first(place, lanes - at * LANES) * decay);
            store_first(place, kept, lanes - at * LANES);
            sums[at] = multiply_add(kept, splat(q[key]), sums[at]);
        }
    }
    UNROLL for (int at = 0; at < vectors; at++) store_first(out + at * LANES, sums[at] * per_q, lanes - at * LANES);
}

static void delta_strip(const void *argument, int item) {
    const Job *job = argument;
    const DeltaRule *op = job->op;
    const Span *span = &job->context->spans[item / job->strips];
    const int heads = op->beta.width, key_size = op->key_size, value_size = op->v.width / heads;
    const int each = job->strips / heads, head = item % job->strips / each, first = item % each * STRIP;
    const int key_heads = op->k.width / key_size, key_head = op->tiled ? head % key_heads : head / (heads / key_heads);
    const int lanes = smaller(STRIP, value_size - first), channel = head * value_size + first;
    const size_t slot = (size_t)op->v.width * key_size, bytes = (size_t)key_size * lanes * sizeof(float);

    float *strips = op->state + (size_t)channel * key_size, *state = strips + span->slots.own * slot;
    if (span->slots.source < 0) {
        memset(state, 0, bytes);
    } else if (span->slots.source != span->slots.own) {
        memcpy(state, strips + span->slots.source * slot, bytes);
    }
    const float stored_rate = element_at(&op->rate, head), rate = op->exponentiated ? stored_rate : -expf(stored_rate);
    for (int row = span->first_row; row < span->first_row + span->rows; row++) {
        float dt = row_of(&op->dt, row)[head] + element_at(&op->bias, head);
        float decay = expf(rate * (dt > 20 ? dt : log1pf(expf(dt))));
        decay = decay < 0x1p-64f ? 0 : decay;  // spares slow denormals
        float beta = 1 / (1 + expf(-row_of(&op->beta, row)[head]));
        const float *q = row_of(&op->q, row) + key_head * key_size, *k = row_of(&op->k, row) + key_head * key_size;
        float *v = row_of(&op->v, row) + channel, *out = row_of(&op->out, row) + channel;
        if (lanes == STRIP) {
            advance(STRIP_VECTORS, STRIP, key_size, state, q, k, v, beta, decay, out);
        } else {
            for (int at = 0; at < lanes; at += LANES) {  // a narrow strip is laid out as strips of one vector
                advance(1, smaller(LANES, lanes - at), key_size, state + at * key_size, q, k, v + at, beta, decay,
                        out + at);
            }
        }
        if (row + 1 - span->first_row == span->slots.snapshot_rows) {
            memcpy(strips + span->slots.snapshot * slot, state, bytes);
        }
    }
}

EXPORT void op_convolve(const Context *context, const Convolve *op) {
    Job job = {context, op, divide_up(op->taps.rows, CONVOLVED)};
    pool_run(context->pool, convolve_strip, &job, context->header->spans * job.strips);
}

EXPORT void op_delta_rule(const Context *context, const DeltaRule *op) {
    Job job = {context, op, op->beta.width * divide_up(op->v.width / op->beta.width, STRIP)};
    pool_run(context->pool, delta_strip, &job, context->header->spans * job.strips);
}

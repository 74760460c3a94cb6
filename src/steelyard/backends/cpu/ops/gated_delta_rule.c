// The gated delta rule, in its recurrent form.
#include "ops/recurrence.h"

typedef struct {
    const Context* ctx;
    const GatedDeltaRuleArgs* op;
    int strips;  // of each span
} Job;

// For a device that must know how states are laid out.
EXPORT int recurrence_strip(void) { return STRIP; }

static float inverse_length(const float* x, int count) {
    floats squares = {0};
    for (int index = 0; index < count; index += LANES) {
        floats value = load_first(x + index, count - index);
        squares = multiply_add(value, value, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + 1e-6f);
}

// The decay of each row of a head's state, for the step's row `row`.
static void find_decays(const GatedDeltaRuleArgs* op, int row, int head, float rate, float* decays) {
    const int count = op->dt.width / op->beta.width;
    const float* dt = row_of(&op->dt, row) + head * count;
    for (int first = 0; first < count; first += LANES) {
        floats logarithm = load_first(dt + first, count - first) + load_vector(&op->bias, head * count + first);
        if (op->floor) {
            logarithm = times_sigmoid(splat(op->floor), -rate * logarithm);
        } else {
            for (int lane = 0; lane < min_int(LANES, count - first); lane++)
                logarithm[lane] = rate * softplus(logarithm[lane]);
        }
        store(decays + first, exp_negative(logarithm));
    }
    for (int key = count; key < op->key_size; key++) decays[key] = decays[0];
}

// Updates a strip of the state with one token, and writes its output. The strip is `lanes` floats wide, or `vectors`.
INLINE void advance(int vectors, int lanes, int key_size, float* restrict state, const float* q, const float* k,
                    const float* v, float beta, const float* decays, float* out) {
    float decayed_k[MAX_HEAD_SIZE];
    for (int key = 0; key < key_size; key++) decayed_k[key] = k[key] * decays[key];
    floats recalled[STRIP_VECTORS] = {0};
    floats sums[STRIP_VECTORS] = {0};
    for (int key = 0; key < key_size; key++) {
        UNROLL for (int at = 0; at < vectors; at++) {
            floats kept = load_first(state + key * lanes + at * LANES, lanes - at * LANES);
            recalled[at] = multiply_add(kept, splat(decayed_k[key]), recalled[at]);
        }
    }
    float k_scale = inverse_length(k, key_size);
    float q_scale = inverse_length(q, key_size) / sqrtf(key_size);
    UNROLL for (int at = 0; at < vectors; at++) {
        floats value = load_first(v + at * LANES, lanes - at * LANES);
        recalled[at] = (value - recalled[at] * k_scale) * (beta * k_scale);
    }
    for (int key = 0; key < key_size; key++) {
        UNROLL for (int at = 0; at < vectors; at++) {
            float* place = state + key * lanes + at * LANES;
            floats kept = load_first(place, lanes - at * LANES) * decays[key];
            kept = multiply_add(recalled[at], splat(k[key]), kept);
            store_first(place, kept, lanes - at * LANES);
            sums[at] = multiply_add(kept, splat(q[key]), sums[at]);
        }
    }
    UNROLL for (int at = 0; at < vectors; at++) store_first(out + at * LANES, sums[at] * q_scale, lanes - at * LANES);
}

static void delta_strip(const void* argument, int item) {
    const Job* job = argument;
    const GatedDeltaRuleArgs* op = job->op;
    const SpanEntry* span = &job->ctx->spans[item / job->strips];
    const int heads = op->beta.width;
    const int key_size = op->key_size;
    const int value_size = op->v.width / heads;
    const int head_strips = job->strips / heads;
    const int head = item % job->strips / head_strips;
    const int first = item % head_strips * STRIP;
    const int key_heads = op->k.width / key_size;
    const int key_head = op->tiled ? head % key_heads : head / (heads / key_heads);
    const int lanes = min_int(STRIP, value_size - first);
    const int channel = head * value_size + first;
    const size_t slot = (size_t)op->v.width * key_size;
    const size_t bytes = (size_t)key_size * lanes * sizeof(float);

    float* strips = op->state + (size_t)channel * key_size;
    float* state = start_state(span, strips, slot, bytes);
    const float rate = rate_of(&op->rate, op->exponentiated, head);
    for (int row = span->first_row; row < span->first_row + span->rows; row++) {
        _Alignas(CACHE_LINE) float decays[MAX_HEAD_SIZE];
        find_decays(op, row, head, rate, decays);
        float beta = 1 / (1 + expf(-row_of(&op->beta, row)[head]));
        const float* q = row_of(&op->q, row) + key_head * key_size;
        const float* k = row_of(&op->k, row) + key_head * key_size;
        float* v = row_of(&op->v, row) + channel;
        float* out = row_of(&op->out, row) + channel;
        if (lanes == STRIP) {
            advance(STRIP_VECTORS, STRIP, key_size, state, q, k, v, beta, decays, out);
        } else {
            for (int at = 0; at < lanes; at += LANES) {  // a narrow strip is laid out as strips of one vector
                advance(1, min_int(LANES, lanes - at), key_size, state + at * key_size, q, k, v + at, beta, decays,
                        out + at);
            }
        }
        snapshot_state(job->ctx, row, strips, slot, bytes);
    }
}

void op_gated_delta_rule(const Context* ctx, const GatedDeltaRuleArgs* op) {
    Job job = {ctx, op, op->beta.width * ceil_div(op->v.width / op->beta.width, STRIP)};
    pool_run(ctx->pool, delta_strip, &job, ctx->header->spans * job.strips);
}

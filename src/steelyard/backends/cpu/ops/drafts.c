// The ops that only drafts have.
#include <math.h>

#include "common/formats.h"
#include "common/step.h"

static void convolve_row(const Context* ctx, const void* argument, int row) {
    const ConvolveBlockArgs* op = argument;
    const int width = op->x.width;
    const int group = width / op->groups;
    const int lags = min_int(op->kernel_size, row + 1 - ctx->spans[ctx->rows[row].span].first_row);
    float* out = row_of(&op->out, row);
    if (!op->add) memset(out, 0, width * sizeof *out);
    for (int lag = 0; lag < lags; lag++) {
        const int tap = op->first_tap + lag;
        const float* x = row_of(&op->x, row - lag);
        const float* token_taps = row_of(&op->token_taps, row) + tap * op->groups;
        for (int channel = 0; channel < width; channel++) {
            out[channel] += (element_at(&op->taps, tap * width + channel) + token_taps[channel / group]) * x[channel];
        }
    }
}

void op_convolve_block(const Context* ctx, const ConvolveBlockArgs* op) { for_each_row(ctx, convolve_row, op, &op->x); }

typedef struct {
    int token;
    float logit;
} Candidate;

// Moves a row's best logits into `best`, in falling order, and leaves all of the row unlisted.
static void take_candidates(const SelectPathArgs* op, float* logits, Candidate* best) {
    for (int token = 0; token < op->logits.width; token++) {
        int place = min_int(token, op->top_k);
        for (; place > 0 && logits[token] > best[place - 1].logit; place--) best[place] = best[place - 1];
        best[place] = (Candidate){token, logits[token]};
        logits[token] = op->unlisted;
    }
}

// As in backends/sampling.py.
static double exponential_noise(uint64_t key, int token) {
    uint64_t bits = key + (token + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return -log1p(-((bits >> 32) + 0.5) * 0x1p-32);
}

// Writes an output's new logits, and returns the token that it samples.
static int select_token(const SelectPathArgs* op, const OutputEntry* output, int index, size_t before) {
    const int rank = op->hidden.width;
    const float* hidden = row_of(&op->hidden, index);
    float* logits = row_of(&op->logits, index);
    Candidate best[MAX_CANDIDATES + 1];
    take_candidates(op, logits, best);
    int sampled = best[0].token;
    double highest = -INFINITY;
    for (const Candidate* each = best; each < best + op->top_k; each++) {
        float score = each->logit;
        for (int i = 0; i < rank; i++) {
            const float successor = element_at(&op->successors, (size_t)each->token * rank + i);
            score += successor * element_at(&op->predecessors, before * rank + i) * hidden[i];
        }
        logits[each->token] = score;
        const double noisy = score - output->temperature * log(exponential_noise(output->key, each->token));
        if (noisy > highest) {
            highest = noisy;
            sampled = each->token;
        }
    }
    return sampled;
}

void op_select_path(const Context* ctx, const SelectPathArgs* op) {
    int sampled = 0;
    for (int index = 0; index < ctx->header->outputs; index++) {
        const OutputEntry* output = &ctx->outputs[index];
        const bool follows = index > 0 && output[-1].row == output->row - 1;
        sampled = select_token(op, output, index, follows ? sampled : ctx->rows[max_int(output->row - 1, 0)].token);
    }
}

static void mask_row(const Context* ctx, const void* argument, int row) {
    const MaskClustersArgs* op = argument;
    const int clusters = op->scores.width;
    const int size = op->logits.width / clusters;
    const float* scores = row_of(&op->scores, row);
    for (int cluster = 0; cluster < clusters; cluster++) {
        int higher = 0;
        for (int other = 0; other < clusters && higher < op->top_k; other++) higher += scores[other] > scores[cluster];
        for (int i = 0; higher == op->top_k && i < size; i++) {
            const uint64_t token = op->tokens[cluster * size + i];
            if (token < (uint64_t)op->logits.width) row_of(&op->logits, row)[token] = op->unlisted;
        }
    }
}

void op_mask_clusters(const Context* ctx, const MaskClustersArgs* op) { for_each_row(ctx, mask_row, op, &op->scores); }

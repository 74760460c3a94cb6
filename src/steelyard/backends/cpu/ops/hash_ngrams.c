// The hash from a token's n-grams to rows of a table. It is too little work to share among threads.
#include "common/step.h"
#include "common/vector.h"

// `earlier` holds the tokens before `token`, oldest first.
static void hash_token(const NgramHash* rule, int token, const float* earlier, int32_t* ids) {
    uint64_t multipliers[MAX_NGRAM];
    const void* source = rule->stored_multipliers ? (const void*)rule->stored_multipliers : rule->multipliers;
    memcpy(multipliers, source, rule->length * sizeof *multipliers);
    const int heads_each = rule->heads / (rule->length - 1);
    uint64_t hash = token * multipliers[0];
    bool before_start = false;
    for (int back = 1; back < rule->length; back++) {
        const int each = before_start ? rule->boundary : (int)earlier[rule->length - 1 - back];
        before_start = each == rule->boundary;
        hash ^= each * multipliers[back];
        for (int head = (back - 1) * heads_each; head < back * heads_each; head++) {
            const int size = rule->starts[head + 1] - rule->starts[head];
            const int remainder = (int64_t)hash % size;
            ids[head] = rule->starts[head] + remainder + (remainder < 0 ? size : 0);
        }
    }
}

void op_hash_ngrams(const Context* ctx, const HashNgramsArgs* op) {
    const NgramHash* rule = &op->rule;
    const int kept = rule->length - 1;
    for (const SpanEntry* span = ctx->spans; span < ctx->spans + ctx->header->spans; span++) {
        float earlier[MAX_NGRAM];
        for (int place = 0; place < kept; place++) {
            earlier[place] = span->source_slot < 0 ? rule->boundary : rule->history[span->source_slot * kept + place];
        }
        for (int row = 0; row < span->rows; row++) {
            const int token = ctx->rows[span->first_row + row].token;
            hash_token(rule, token, earlier, (int32_t*)row_of(&op->ids, span->first_row + row));
            earlier[kept] = token;
            memmove(earlier, earlier + 1, kept * sizeof *earlier);
            const int snapshot = slot_after(ctx, span->first_row + row);
            if (snapshot >= 0) memcpy(rule->history + snapshot * kept, earlier, kept * sizeof *earlier);
        }
        memcpy(rule->history + span->own_slot * kept, earlier, kept * sizeof *earlier);
    }
}

// The embedding look-up. The table is an ordinary matrix, so that a tied head can multiply by it.
#include <math.h>

#include "common/formats.h"
#include "common/step.h"

typedef struct {
    const Context* ctx;
    const EmbedArgs* op;
} Job;

static void embed_row(const void* argument, int row) {
    const Job* job = argument;
    const EmbedArgs* op = job->op;
    int token = job->ctx->rows[row].token - op->first_token;
    float* out = row_of(&op->out, row);
    if (token < 0 || token >= op->table.rows) {
        memset(out, 0, op->out.width * sizeof *out);
        return;
    }
    Panel panel = panel_of(&op->table, token / PANEL);
    op->table.format->decode(&panel, token % PANEL, out);
    for (int column = 0; column < op->out.width; column++) out[column] *= op->scale;
}

void op_embed(const Context* ctx, const EmbedArgs* op) {
    pool_run(ctx->pool, embed_row, &(Job){ctx, op}, ctx->header->rows);
}

static void look_up_row(const Context* ctx, const void* argument, int row) {
    const LookUpRowsArgs* op = argument;
    const int32_t* ids = (const int32_t*)row_of(&op->ids, row);
    float* out = row_of(&op->out, row);
    for (int index = 0; index < op->ids.width; index++, out += op->table.width) {
        if (ids[index] < 0) {
            for (int column = 0; column < op->table.width; column++) out[column] = NAN;
            continue;
        }
        const Weight shard = expert_of(&op->table, ids[index] / op->table.rows);
        const int within = ids[index] % op->table.rows;
        Panel panel = panel_of(&shard, within / PANEL);
        shard.format->decode(&panel, within % PANEL, out);
    }
}

void op_look_up_rows(const Context* ctx, const LookUpRowsArgs* op) { for_each_row(ctx, look_up_row, op, &op->out); }

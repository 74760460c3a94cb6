// Embed. The table is an ordinary matrix, so that a tied head can multiply by it.
#include "formats.h"
#include "step.h"

typedef struct {
    Weight table;
    Buffer out;
    float scale;
    int32_t first_token;  // of this rank's rows
} Embed;

typedef struct {
    const Context *context;
    const Embed *op;
} Job;

static void embed_row(const void *argument, int row) {
    const Job *job = argument;
    const Embed *op = job->op;
    int token = job->context->rows[row].token - op->first_token;
    float *out = row_of(&op->out, row);
    if (token < 0 || token >= op->table.rows) {
        memset(out, 0, op->out.width * sizeof *out);
        return;
    }
    Panel panel = panel_of(&op->table, token / PANEL);
    op->table.format->decode(&panel, token % PANEL, out);
    for (int column = 0; column < op->out.width; column++) out[column] *= op->scale;
}

EXPORT void op_embed(const Context *context, const Embed *op) {
    pool_run(context->pool, embed_row, &(Job){context, op}, context->header->rows);
}

#include "step.h"

#include "clock.h"
#include "vector.h"

enum { PATIENCE_NS = 500 * 1000 * 1000, VALUES_PER_ITEM = 16 << 10 };

typedef struct {
    const Context *context;
    RowTask *task;
    const void *op;
    int rows, item_rows;
} Rows;

static void run_rows(const void *argument, int item) {
    const Rows *job = argument;
    for (int row = item * job->item_rows; row < smaller((item + 1) * job->item_rows, job->rows); row++) {
        job->task(job->context, job->op, row);
    }
}

void each_row(const Context *context, RowTask *task, const void *op, const Buffer *buffer) {
    Rows job = {context, task, op, live_rows(context, buffer), divide_up(VALUES_PER_ITEM, buffer->width)};
    pool_run(context->pool, run_rows, &job, divide_up(job.rows, job.item_rows));
}

// Runs the calls from `next` on, and returns the first that it has not run. A step that lasts long enough
// for someone to press Ctrl-C returns early, since Python handles signals only between native calls.
EXPORT int run_step(const Context *context, const Call *calls, int next, int count) {
    int64_t deadline = nanoseconds() + PATIENCE_NS;
    for (; next < count && nanoseconds() < deadline; next++) {
        if (calls[next].op) calls[next].op(context, calls[next].arguments);
    }
    return next;
}

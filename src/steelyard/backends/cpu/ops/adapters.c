// LoRA adapters. A row is first shrunk to its adapter's rank, and then expanded onto each output. Both steps are dot
// products with rows of a factor, and no row's result depends on the others in the step.
#include "common/formats.h"
#include "common/step.h"

enum {
    AT_ONCE = 4,          // rows of a factor, which share their loads of the other operand
    EXPANDED_RUN = 1024,  // outputs in one work item
};

typedef struct {
    const Context* ctx;
    const AddLowRankArgs* op;
    int parts;  // work items for one output of one row
} Job;

// What a work item is about.
typedef struct {
    int row, part;
    const Buffer* out;
    const Update* update;
    float* shrunk;
} Item;

static Item item_at(const Job* job, int index) {
    const AddLowRankArgs* op = job->op;
    const int pair = index / job->parts;
    const int row = pair / op->count;
    const AdaptedOutput* output = &op->outputs[pair % op->count];
    const int adapter = job->ctx->table[job->ctx->rows[row].block_table - 1];
    float* shrunk = op->shrunk + (size_t)pair * op->largest_rank;
    return (Item){row, index % job->parts, &output->out, &output->by_adapter[adapter], shrunk};
}

// out[i] += scale * dot(x, row i of the factor), for its rows from `first` to before `end`.
INLINE void add_dots_as(Element element, const uint8_t* factor, int width, int first, int end, const float* x,
                        float scale, float* out) {
    const int whole = width - width % LANES;
    const ints is_left = (ints)lane_numbers() < width - whole;
    const floats last_x = load_first(x + whole, width - whole);
    for (int row = first; row < end; row += AT_ONCE) {
        floats sums[AT_ONCE] = {0};
        size_t starts[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) starts[i] = (size_t)min_int(row + i, end - 1) * width;
        for (int column = 0; column < whole; column += LANES) {
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                sums[i] = multiply_add(load_elements(element, factor, starts[i] + column), load(x + column), sums[i]);
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (whole < width) {  // what lies past the row's end may be no number
                floats last = choose_floats(is_left, load_elements(element, factor, starts[i] + whole), splat(0));
                sums[i] = multiply_add(last, last_x, sums[i]);
            }
            if (row + i < end) out[row + i] += scale * sum_lanes(sums[i]);
        }
    }
}

static void add_dots(Element element, const uint8_t* factor, int width, int first, int end, const float* x, float scale,
                     float* out) {
    if (element == F32) add_dots_as(F32, factor, width, first, end, x, scale, out);
    if (element == F16) add_dots_as(F16, factor, width, first, end, x, scale, out);
    if (element == BF16) add_dots_as(BF16, factor, width, first, end, x, scale, out);
}

static void shrink(const void* argument, int index) {
    const Job* job = argument;
    const Item item = item_at(job, index);
    const Update* update = item.update;
    const Buffer* x = &job->op->x;
    const int first = item.part * AT_ONCE;
    const int end = min_int(first + AT_ONCE, update->rank);
    if (first >= end) return;
    memset(item.shrunk + first, 0, (end - first) * sizeof(float));
    add_dots(update->a_element, update->a, x->width, first, end, row_of(x, item.row), 1, item.shrunk);
}

static void expand(const void* job, int index) {
    const Item item = item_at(job, index);
    const Update* update = item.update;
    if (!update->rank) return;
    const int first = item.part * EXPANDED_RUN;
    const int end = min_int(first + EXPANDED_RUN, item.out->width);
    add_dots(update->b_element, update->b, update->rank, first, end, item.shrunk, update->scale,
             row_of(item.out, item.row));
}

void op_add_low_rank(const Context* ctx, const AddLowRankArgs* op) {
    const int pairs = ctx->header->rows * op->count;
    int widest = 0;
    for (int index = 0; index < op->count; index++) widest = max_int(widest, op->outputs[index].out.width);
    Job job = {ctx, op, ceil_div(op->largest_rank, AT_ONCE)};
    pool_run(ctx->pool, shrink, &job, pairs * job.parts);
    job.parts = ceil_div(widest, EXPANDED_RUN);
    pool_run(ctx->pool, expand, &job, pairs * job.parts);
}

// Matmuls, with what is fused into them. A work item is one panel of a matrix with one tile of rows.
#include "ops/matmul.h"

#include "common/activation.h"
#include "common/amx.h"
#include "common/hadamard.h"
#include "common/quantize.h"
#include "ops/elementwise.h"

enum { ITEMS_A_THREAD = 8 };  // enough for threads to end close together

typedef float TallSums[GRID_TILE_ROWS][PANEL];

typedef struct {
    const Matmul* op;
    Operand operand;
    int rows;
    int tile_rows;
    int panels;             // that each tile meets
    Activation activation;  // of a gated linear
    float limit;            // likewise
} Job;

void prepare_for(Operand* operand, const Weight* matrix) {
    Reads reads = matrix->format->reads;
    operand->rounds |= reads == READS_ROUNDED;
    operand->quantizes |= reads == READS_QUANTIZED || reads == READS_LIMITED_PAIRS;
    operand->limits_pairs |= reads == READS_LIMITED_PAIRS;
    if (matrix->rotation) operand->rotated = matrix;
    operand->order = column_order(matrix);
}

Tile tile_of(const Operand* operand, int first_row, int rows) {
    size_t first = (size_t)first_row * operand->x.width;
    return (Tile){
        .rows = rows,
        .values = operand->x.values + first,
        .rounded = operand->rounds ? operand->scratch.rounded + first : NULL,
        .quantized = operand->quantizes ? operand->scratch.quantized + first / GROUP : NULL,
    };
}

static void round_row(const float* values, int width, uint16_t* rounded) {
    uint16_t last[LANES];
    int column = 0;
    for (; column + LANES <= width; column += LANES) store_bf16(rounded + column, load(values + column));
    store_bf16(last, load_first(values + column, width - column));
    memcpy(rounded + column, last, (width - column) * sizeof *last);
    if (has_amx) amx_deal(rounded, width);
}

// The rotated values go straight on to be quantized, and are never written back.
static void quantize_rotated(const Operand* operand, const float* values, Q8Group* groups, size_t stride) {
    const int rotation = operand->rotated->rotation;
    _Alignas(CACHE_LINE) float rotated[2 * MAX_ROTATION];
    for (int first = 0; first < operand->x.width; first += 2 * MAX_ROTATION) {
        int count = min_int(2 * MAX_ROTATION, operand->x.width - first);
        for (int run = 0; run < count; run += rotation) {
            hadamard(values + first + run, operand->rotated->signs, rotation, rotated + run);
        }
        quantize(rotated, count / GROUP, operand->limits_pairs, groups + first / GROUP * stride, stride);
    }
}

static void quantize_sorted(const Operand* operand, const float* values, Q8Group* groups, size_t stride) {
    enum { AT_ONCE = 16 * GROUP };
    _Alignas(CACHE_LINE) float sorted[AT_ONCE];
    for (int first = 0; first < operand->x.width; first += AT_ONCE) {
        int count = min_int(AT_ONCE, operand->x.width - first);
        for (int place = 0; place < count; place++) sorted[place] = values[column_at(operand->order, first + place)];
        quantize(sorted, count / GROUP, operand->limits_pairs, groups + first / GROUP * stride, stride);
    }
}

void convert_row(const Operand* operand, int first_row, int rows, int row) {
    const size_t width = operand->x.width;
    const size_t groups = width / GROUP;
    const float* values = row_of(&operand->x, row);
    if (operand->rounds) round_row(values, width, operand->scratch.rounded + row * width);
    if (operand->quantizes) {
        Q8Group* first = operand->scratch.quantized + first_row * groups + (row - first_row);
        if (operand->rotated) {
            quantize_rotated(operand, values, first, rows);
        } else if (operand->order) {
            quantize_sorted(operand, values, first, rows);
        } else {
            quantize(values, groups, operand->limits_pairs, first, rows);
        }
    }
}

void matmul_panel(const Weight* matrix, const Weight* bias, int index, const Tile* x, float (*sums)[PANEL]) {
    for (int lane = 0; lane < PANEL; lane += LANES) {
        floats start = bias && bias->bytes ? load_vector(bias, index * PANEL + lane) : splat(0);
        for (int row = 0; row < x->rows; row++) store(sums[row] + lane, start);
    }
    Panel panel = panel_of(matrix, index);
    matrix->format->matmul(&panel, x, sums);
}

static int panels_of(const Projection* projection) { return ceil_div(projection->matrix.rows, PANEL); }
static int rows_from(const Job* job, int first_row) { return min_int(job->tile_rows, job->rows - first_row); }

static void convert_task(const Context* ctx, const void* argument, int row) {
    const Job* job = argument;
    int first_row = row - row % job->tile_rows;
    convert_row(&job->operand, first_row, rows_from(job, first_row), row);
}

INLINE void write_panel(const Buffer* out, int index, int first_row, int rows, float (*sums)[PANEL], bool add) {
    write_sums(row_of(out, first_row) + index * PANEL, out->width, out->width - index * PANEL, rows, sums, add);
}

INLINE void linear_panel(const Job* job, int item, bool add) {
    int first_row = item / job->panels * job->tile_rows;
    int index = item % job->panels;
    const Projection* projection = job->op->projections;
    for (; index >= panels_of(projection); projection++) index -= panels_of(projection);
    Tile x = tile_of(&job->operand, first_row, rows_from(job, first_row));
    _Alignas(CACHE_LINE) TallSums sums;
    matmul_panel(&projection->matrix, &projection->bias, index, &x, sums);
    write_panel(&projection->out, index, first_row, x.rows, sums, add);
}

static void project_panel(const void* job, int item) { linear_panel(job, item, false); }
static void linear_add_panel(const void* job, int item) { linear_panel(job, item, true); }

static void clamp_gate_and_up(float limit, float* gate, float* up, int count) {
    for (int index = 0; index < count; index += LANES) {
        store(gate + index, at_most(load(gate + index), limit));
        store(up + index, within(load(up + index), limit));
    }
}

static void gated_linear_panel(const void* argument, int item) {
    const Job* job = argument;
    const Projection* projections = job->op->projections;
    int first_row = item / job->panels * job->tile_rows;
    int index = item % job->panels;
    Tile x = tile_of(&job->operand, first_row, rows_from(job, first_row));
    _Alignas(CACHE_LINE) TallSums gate;
    _Alignas(CACHE_LINE) TallSums up;
    matmul_panel(&projections[0].matrix, &projections[0].bias, index, &x, gate);
    matmul_panel(&projections[1].matrix, &projections[1].bias, index, &x, up);
    if (job->limit < INFINITY) clamp_gate_and_up(job->limit, gate[0], up[0], x.rows * PANEL);
    activate_and_mul(job->activation, gate[0], up[0], up[0], x.rows * PANEL);
    write_panel(&projections[0].out, index, first_row, x.rows, up, false);
}

// A grid's entries are looked up once for each tile, so its tiles are as tall as leaves every thread enough work.
static int count_tiles(const Context* ctx, const Job* job) {
    const int short_tiles = ceil_div(job->rows, TILE_ROWS);
    if (!job->op->projections[0].matrix.format->has_grid) return short_tiles;
    const int to_share = ceil_div(ITEMS_A_THREAD * pool_threads(ctx->pool), job->panels);
    return max_int(ceil_div(job->rows, GRID_TILE_ROWS), min_int(short_tiles, to_share));
}

// Converts the activations, then runs `task` for each tile and panel. The caller sets the job's `op` and `panels`.
static void run_matmul(const Context* ctx, Job* job, Task* task) {
    const Matmul* op = job->op;
    job->rows = live_rows(ctx, &op->x);
    if (!job->rows) return;
    int tiles = count_tiles(ctx, job);
    job->tile_rows = ceil_div(job->rows, tiles);
    job->operand = (Operand){.scratch = op->scratch, .x = op->x};
    for (int index = 0; index < op->count; index++) prepare_for(&job->operand, &op->projections[index].matrix);
    if (job->operand.rounds || job->operand.quantizes) for_each_row(ctx, convert_task, job, &op->x);
    pool_run(ctx->pool, task, job, tiles * job->panels);
}

void op_project(const Context* ctx, const ProjectArgs* op) {
    Job job = {.op = &op->matmul};
    for (int index = 0; index < op->matmul.count; index++) job.panels += panels_of(&op->matmul.projections[index]);
    run_matmul(ctx, &job, project_panel);
}

void op_gated_linear(const Context* ctx, const GatedLinearArgs* op) {
    Job job = {.op = &op->matmul, .panels = panels_of(&op->matmul.projections[0])};
    job.activation = op->activation;
    job.limit = op->limit;
    run_matmul(ctx, &job, gated_linear_panel);
}

void op_linear_add(const Context* ctx, const LinearAddArgs* op) {
    Job job = {.op = &op->matmul, .panels = panels_of(&op->matmul.projections[0])};
    run_matmul(ctx, &job, linear_add_panel);
}

// The experts of a mixture, as grouped matmuls. A pair is one row with one of its experts.
//
// Pairs are sorted by expert and cut into tiles, so each expert is read once. A row then adds its pairs' results in
// its own order, so its sum does not depend on the other rows of the step.
#include "ops/fused_moe.h"

#include "common/activation.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"

typedef struct {
    const FusedMoeArgs* op;
    int top_k;
    int tiles;
    int panels;  // that each tile meets in the current matmul
    int slices;  // into which they are cut
    Operand gathered;
    Operand activated;
} Job;

// A counting sort. Returns how many tiles there are, and sets `local_pairs` to how many pairs are this rank's.
static int sort_pairs(const Job* job, int pairs, int* local_pairs) {
    const FusedMoeArgs* op = job->op;
    int32_t* next = op->cursors;
    const Choice* choices = (const Choice*)op->routes.values;
    memset(next, 0, op->experts * sizeof *next);
    for (int pair = 0; pair < pairs; pair++) {
        int expert = choices[pair].expert - op->first_expert;
        op->places[pair] = expert >= 0 && expert < op->experts ? next[expert]++ : -1;
    }
    int tiles = 0;
    int end = 0;
    for (int expert = 0; expert < op->experts; expert++) {
        int left = next[expert];
        next[expert] = end;
        while (left) {
            int count = ceil_div(left, ceil_div(left, TILE_ROWS));
            op->tiles[tiles] = (ExpertTile){expert, end, count};
            for (int row = 0; row < count; row++) op->sorted[end++].tile = tiles;
            left -= count;
            tiles++;
        }
    }
    for (int pair = 0; pair < pairs; pair++) {
        if (op->places[pair] < 0) continue;
        op->places[pair] += next[choices[pair].expert - op->first_expert];
        op->sorted[op->places[pair]].row = pair / job->top_k;
        op->sorted[op->places[pair]].weight = choices[pair].weight;
    }
    *local_pairs = end;
    return tiles;
}

static void convert_place(const Job* job, const Operand* operand, int place) {
    const ExpertTile* tile = &job->op->tiles[job->op->sorted[place].tile];
    Operand for_expert = *operand;
    if (operand->order) for_expert.order += (size_t)tile->expert * operand->x.width * sizeof(uint32_t);
    convert_row(&for_expert, tile->first, tile->count, place);
}

static void gather(const void* argument, int place) {
    const Job* job = argument;
    const Buffer* x = &job->op->x;
    const SortedPair pair = job->op->sorted[place];
    float* gathered = row_of(&job->gathered.x, place);
    memcpy(gathered, row_of(x, pair.row), x->width * sizeof(float));
    if (job->op->weighs_input) {
        for (int column = 0; column < x->width; column++) gathered[column] *= pair.weight;
    }
    convert_place(job, &job->gathered, place);
}

static void expert_panel(const ExpertLinear* experts, const ExpertTile* tile, int index, const Operand* operand,
                         float* out, size_t pitch) {
    Weight matrix = expert_of(&experts->matrices, tile->expert);
    Weight bias = experts->biases;
    if (bias.bytes) bias.bytes += tile->expert * bias.row_bytes;
    Tile x = tile_of(operand, tile->first, tile->count);
    _Alignas(CACHE_LINE) Sums sums;
    matmul_panel(&matrix, &bias, index, &x, sums);
    write_sums(out + tile->first * pitch + index * PANEL, pitch, matrix.rows - index * PANEL, x.rows, sums, false);
}

typedef struct {
    const ExpertTile* tile;
    int panel;
} Item;

// Items take one slice of the panels with each tile, and then the next slice. With a slice for each thread, a thread
// reads the same part of an expert whichever others are chosen, and so it can prefetch that part before it knows.
static Item item_at(const Job* job, int item) {
    const int slice = ((item / job->tiles + 1) * job->slices - 1) / job->panels;
    const int first = job->panels * slice / job->slices;
    const int count = job->panels * (slice + 1) / job->slices - first;
    const int within = item - first * job->tiles;
    return (Item){&job->op->tiles[within / count], first + within % count};
}

static void gate_up_panel(const void* argument, int index) {
    const Job* job = argument;
    const Item item = item_at(job, index);
    const ExpertLinear* inner = job->op->inner;
    int matrix_panels = ceil_div(inner->matrices.rows, PANEL);
    int which = item.panel / matrix_panels;  // the gate, or up
    expert_panel(inner + which, item.tile, item.panel % matrix_panels, &job->gathered,
                 job->op->gate_up + which * inner->matrices.rows, 2 * job->op->down.matrices.width);
}

// out = activation(gate) * up, from one pair's results of the inner matrices.
static void apply_gate(const FusedMoeArgs* op, const float* inner, float* out, int width) {
    for (int column = 0; column < width; column += LANES) {
        const int count = min_int(LANES, width - column);
        floats gate = {0};
        floats up = {0};
        if (op->interleaved) {
            for (int lane = 0; lane < count; lane++) {
                gate[lane] = inner[2 * (column + lane)];
                up[lane] = inner[2 * (column + lane) + 1];
            }
        } else {
            gate = load_first(inner + column, count);
            up = load_first(inner + width + column, count);
        }
        if (op->soft_caps[0]) {
            gate = at_most(gate, op->limit);
            up = within(up, op->limit);
            const floats capped = times_sigmoid(soft_cap(gate, op->soft_caps[0]), gate);
            store_first(out + column, capped * soft_cap(up, op->soft_caps[1]), count);
        } else {
            store_first(out + column, gated_product(op->activation, op->offset_swiglu, op->limit, gate, up), count);
        }
    }
}

static void activate_place(const void* argument, int place) {
    const Job* job = argument;
    const int width = job->activated.x.width;
    const float* inner = job->op->gate_up + (size_t)place * 2 * width;
    float* out = row_of(&job->activated.x, place);
    if (job->op->gated) {
        apply_gate(job->op, inner, out, width);
    } else {
        activate_and_mul(job->op->activation, inner, NULL, out, width);
    }
    convert_place(job, &job->activated, place);
}

static void down_panel(const void* argument, int index) {
    const Job* job = argument;
    const Item item = item_at(job, index);
    expert_panel(&job->op->down, item.tile, item.panel, &job->activated, job->op->gathered, job->op->out.width);
}

// Adds a row's weighted results to its output.
static void combine(const Context* ctx, const void* argument, int row) {
    const Job* job = argument;
    const int width = job->op->out.width;
    const Choice* choices = (const Choice*)row_of(&job->op->routes, row);
    float* restrict out = row_of(&job->op->out, row);
    for (int choice = 0; choice < job->top_k; choice++) {
        int place = job->op->places[row * job->top_k + choice];
        if (place < 0) continue;
        const float* restrict result = job->op->gathered + (size_t)place * width;
        const float weight = job->op->weighs_input ? 1 : choices[choice].weight;
        for (int column = 0; column < width; column++) out[column] += weight * result[column];
    }
}

static int inner_matrices(const FusedMoeArgs* op) { return op->inner[1].matrices.bytes ? 2 : 1; }

typedef struct {
    int count;
    Upcoming upcoming[MOST_UPCOMING];
} Expected;

// Adds an expert's planes and side in each of the matrices of one matmul, if there is room.
static void expect(Expected* expected, const ExpertLinear* linears, int matrices, int expert) {
    for (int which = 0; which < matrices && expected->count + 2 <= MOST_UPCOMING; which++) {
        const Weight matrix = expert_of(&linears[which].matrices, expert);
        const Panel panel = panel_of(&matrix, 0);
        const size_t side_bytes = matrix.rows * matrix.row_bytes - PLANES * panel.pitch;
        expected->upcoming[expected->count++] = (Upcoming){panel.planes, panel.pitch, PLANES, which, matrices};
        expected->upcoming[expected->count++] = (Upcoming){panel.side, side_bytes, 1, which, matrices};
    }
}

void prefetch_inner(Pool* pool, const FusedMoeArgs* op, const int32_t* experts, int count) {
    Expected expected = {0};
    for (int index = 0; index < count; index++) {
        const int expert = experts[index] - op->first_expert;
        if (expert >= 0 && expert < op->experts) expect(&expected, op->inner, inner_matrices(op), expert);
    }
    pool_expect(pool, expected.upcoming, expected.count);
}

static void prefetch_down(Pool* pool, const Job* job) {
    Expected expected = {0};
    for (int tile = 0; tile < job->tiles; tile++) expect(&expected, &job->op->down, 1, job->op->tiles[tile].expert);
    pool_expect(pool, expected.upcoming, expected.count);
}

static void multiply(const Context* ctx, Task* task, Job* job, int panels) {
    job->panels = panels;
    job->slices = ctx->header->rows == 1 ? min_int(pool_threads(ctx->pool), panels) : 1;
    pool_run(ctx->pool, task, job, job->tiles * panels);
}

void run_experts(const Context* ctx, const FusedMoeArgs* op, void (*before_last)(void*), void* argument) {
    int top_k = op->routes.width / 2;
    int pairs = ctx->header->rows * top_k;
    Job job = {
        .op = op,
        .top_k = top_k,
        .gathered = {.scratch = op->operands, .x = {op->gathered, op->x.width, false}},
        .activated = {.scratch = op->operands, .x = {op->activated.values, op->down.matrices.width, false}},
    };
    int local_pairs;
    job.tiles = sort_pairs(&job, pairs, &local_pairs);
    int matrices = inner_matrices(op);
    for (int index = 0; index < matrices; index++) prepare_for(&job.gathered, &op->inner[index].matrices);
    prepare_for(&job.activated, &op->down.matrices);

    pool_run(ctx->pool, gather, &job, local_pairs);
    if (ctx->header->rows == 1) prefetch_down(ctx->pool, &job);
    multiply(ctx, gate_up_panel, &job, matrices * ceil_div(op->inner[0].matrices.rows, PANEL));
    pool_run(ctx->pool, activate_place, &job, local_pairs);
    if (before_last) before_last(argument);
    multiply(ctx, down_panel, &job, ceil_div(op->down.matrices.rows, PANEL));
    for_each_row(ctx, combine, &job, &op->out);
}

void op_fused_moe(const Context* ctx, const FusedMoeArgs* op) { run_experts(ctx, op, NULL, NULL); }

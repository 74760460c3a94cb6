// Grouped-query attention over the paged KV cache, with an online softmax.
//
// A sequence is cut into segments at fixed positions. Each gives a query a partial result, and those are merged in
// order. `attention_prefill` does all of that for a bundle of queries. A step of few rows would leave threads idle
// that way, so `attention_decode_*` share out the segments and merge afterwards (split-K). The arithmetic is the same.
#include <math.h>

#include "common/activation.h"
#include "common/kv_cache.h"
#include "common/matmul_float.h"
#include "common/minifloats.h"

enum { BUNDLE = 24 };  // queries that meet a page at once; a multiple of every level's FLOAT_ROWS

typedef struct {
    const Context* ctx;
    const PagedAttentionArgs* op;
    int gqa_ratio;  // query heads for each KV head
    int bundles;    // for each KV head
    int segments;   // the most that one span sees
} Job;

// Queries of one span that read one KV head, in order of position.
typedef struct {
    const RowEntry* sequence;  // any row of the span: it names the block table
    int head;
    int count;
    int from[BUNDLE];     // the first position that each query sees
    int seen[BUNDLE];     // and the one after the last
    int indices[BUNDLE];  // of each query, among the step's [row][query head]
    _Alignas(CACHE_LINE) float queries[BUNDLE][ROW_PITCH];
} Bundle;

// Over some positions: the largest score, the sum of e^(score - largest), and the values under those weights.
typedef struct {
    _Alignas(CACHE_LINE) float values[MAX_HEAD_SIZE];
    float largest;
    float sum;
} Partial;

static_assert(sizeof(Partial) == ROW_PITCH * sizeof(float), "partials are the rows of a float GEMM");
static_assert(SEGMENT + LANES <= ROW_PITCH, "scores are padded with a vector");

typedef float Scores[BUNDLE][ROW_PITCH];

static int bundles_of(const Job* job, const SpanEntry* span) { return ceil_div(span->rows * job->gqa_ratio, BUNDLE); }

static int first_seen(const Job* job, const RowEntry* row) {
    const int window = job->op->cache.window;
    return job->op->chunked ? row->position / window * window : max_int(0, row->position + 1 - window);
}

static int last_seen(const Job* job, const RowEntry* row) {
    const SpanEntry* span = &job->ctx->spans[row->span];
    if (job->op->ahead.values) return row->position + (int)*row_of(&job->op->ahead, row - job->ctx->rows);
    return (job->op->whole_span ? &job->ctx->rows[span->first_row + span->rows - 1] : row)->position;
}

// The first segment that any row of this row's span sees.
static int first_segment(const Job* job, const RowEntry* row) {
    return first_seen(job, &job->ctx->rows[job->ctx->spans[row->span].first_row]) / SEGMENT;
}

// What `page_gemm` leaves its products to be multiplied by.
static float unit_of(const Cache* cache) { return cache->element == E4M3 ? FP8_UNIT : 1; }

// Fills in the step's bundle number `number`, with its queries already scaled.
static void gather_bundle(const Job* job, int number, Bundle* bundle) {
    const PagedAttentionArgs* op = job->op;
    int size = op->cache.head_size;
    int index = number % job->bundles;
    float scale = op->scale * unit_of(&op->cache);
    const SpanEntry* span = job->ctx->spans;
    for (; index >= bundles_of(job, span); span++) index -= bundles_of(job, span);

    bundle->sequence = &job->ctx->rows[span->first_row];
    bundle->head = number / job->bundles;
    bundle->count = min_int(BUNDLE, span->rows * job->gqa_ratio - index * BUNDLE);
    for (int query = 0; query < bundle->count; query++) {
        int within = index * BUNDLE + query;
        int row = span->first_row + within / job->gqa_ratio;
        bundle->from[query] = first_seen(job, &job->ctx->rows[row]);
        bundle->seen[query] = last_seen(job, &job->ctx->rows[row]) + 1;
        bundle->indices[query] = (row * op->cache.heads + bundle->head) * job->gqa_ratio + within % job->gqa_ratio;
        const float* q = op->q.values + (size_t)bundle->indices[query] * size;
        for (int channel = 0; channel < size; channel++) bundle->queries[query][channel] = q[channel] * scale;
    }
}

static const uint8_t* keys(const Job* job, const Bundle* bundle, int position) {
    return keys_at(job->ctx, &job->op->cache, bundle->sequence, position, bundle->head);
}

static const uint8_t* values(const Job* job, const Bundle* bundle, int position) {
    return values_at(job->ctx, &job->op->cache, bundle->sequence, position, bundle->head);
}

// Interleaves the two halves of an array of `count` values, each of `size` bytes.
INLINE void interleave_halves(const uint8_t* restrict from, uint8_t* restrict to, size_t count, size_t size) {
    for (size_t index = 0; index < count / 2; index++) {
        memcpy(to + 2 * index * size, from + index * size, size);
        memcpy(to + (2 * index + 1) * size, from + (count / 2 + index) * size, size);
    }
}

// Turns a slab of [token][channel] into [channel][token]. Each interleaving moves one of the five bits of the token's
// number to the low end of an index, and is a loop that compilers vectorize.
INLINE void transpose_slab(const uint8_t* from, uint8_t* to, int channels, size_t size) {
    static_assert(PAGE == 1 << 5, "five interleavings");
    _Alignas(CACHE_LINE) uint8_t between[2 * SLAB_CODES];
    interleave_halves(from, to, PAGE * channels, size);
    KEEP_LOOP for (int pair = 0; pair < 2; pair++) {
        interleave_halves(to, between, PAGE * channels, size);
        interleave_halves(between, to, PAGE * channels, size);
    }
}

// Lays a page of latents out as a page of keys.
static void transpose_page(const Cache* cache, const uint8_t* latents, uint8_t* keys) {
    for (int first = 0; first < cache->head_size; first += PANEL) {
        const uint8_t* from = latents + channel_bytes(cache, first);
        uint8_t* to = keys + channel_bytes(cache, first);
        if (cache->element == I8) {
            transpose_slab(from, to, PANEL, 1);
            memcpy(to + SLAB_CODES, from + SLAB_CODES, 2 * PAGE);
        } else if (cache->element == E4M3) {
            transpose_slab(from, to, min_int(PANEL, cache->head_size - first), 1);
        } else {
            transpose_slab(from, to, min_int(PANEL, cache->head_size - first), 2);
        }
    }
}

// Scores one page of an int8 cache. Each slab is multiplied as codes, and the tokens' scales then apply to its sums.
static void score_codes(PageGemm page, const Cache* cache, Scores scores, int place) {
    _Alignas(CACHE_LINE) Scores sums;
    for (int first = 0; first < cache->head_size; first += PANEL) {
        for (int query = 0; query < page.rows; query++) memset(sums[query], 0, PAGE * sizeof(float));
        page.columns = min_int(PANEL, cache->head_size - first);
        page.sums = sums[0];
        __builtin_prefetch(page.next + SLAB_CODES);
        page_gemm(&page);
        for (int token = 0; token < PAGE; token += LANES) {
            floats scales = load_f16(page.panel + SLAB_CODES + 2 * token);
            for (int query = 0; query < page.rows; query++) {
                float* score = scores[query] + place + token;
                store(score, multiply_add(load(sums[query] + token), scales, load(score)));
            }
        }
        page.x += PANEL;
        page.panel += channel_bytes(cache, PANEL);
        page.next += channel_bytes(cache, PANEL);
    }
}

// Scores whole pages of the segment at `start`, from the one that holds `from`. Whatever lies past a query's
// position, NaN perhaps, stays in its own lane.
static void score_pages(const Job* job, const Bundle* bundle, int start, int from, int end, Scores scores) {
    for (int query = 0; query < bundle->count; query++) {
        memset(scores[query], 0, ceil_div(end - start, PAGE) * PAGE * sizeof(float));
    }
    for (int position = from - from % PAGE; position < end; position += PAGE) {
        PageGemm page = {
            .element = job->op->cache.element,
            .panel = keys(job, bundle, position),
            .lanes = PAGE,
            .columns = job->op->cache.head_size,
            .rows = bundle->count,
            .x = bundle->queries[0],
            .sums = scores[0] + position - start,
            .next = position + PAGE < end ? keys(job, bundle, position + PAGE) : values(job, bundle, from),
        };
        _Alignas(CACHE_LINE) uint8_t transposed[2 * PAGE * MAX_HEAD_SIZE];
        if (job->op->cache.planes == 1) {
            transpose_page(&job->op->cache, page.panel, transposed);
            page.panel = transposed;
        }
        if (page.element == I8) {
            score_codes(page, &job->op->cache, scores, position - start);
        } else {
            page_gemm(&page);
        }
    }
}

// Adds a query's bias to its first `count` scores. The first belongs to the token that lies `distance` back.
static void add_distance_bias(const PagedAttentionArgs* op, int index, int distance, float* scores, int count) {
    const int extent = op->distance_bias.width / op->row_sinks.width;
    const float* bias = op->distance_bias.values + (size_t)index * extent;
    for (int place = max_int(0, distance + 1 - extent); place < count; place++) scores[place] += bias[distance - place];
}

// Turns the first `count` scores into weights, of which the first `unseen` are zero, and starts their partial.
static void softmax_segment(const PagedAttentionArgs* op, float* scores, int unseen, int count, Partial* partial) {
    for (int index = 0; op->soft_cap && index < count; index += LANES) {
        store(scores + index, soft_cap(load(scores + index), op->soft_cap));
    }
    for (int index = 0; index < unseen; index++) scores[index] = -INFINITY;
    store(scores + count, splat(-INFINITY));
    floats largest = splat(-INFINITY);
    floats sum = {0};
    for (int index = 0; index < count; index += LANES) largest = maximum(load(scores + index), largest);
    float top = largest[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) top = largest[lane] > top ? largest[lane] : top;
    for (int index = 0; index < count; index += LANES) {
        floats weights = exp_negative(load(scores + index) - top);
        store(scores + index, weights);
        sum += weights;
    }
    partial->largest = top;
    partial->sum = sum_lanes(sum);
    memset(partial->values, 0, ceil_div(op->value_size, PANEL) * PANEL * sizeof(float));
}

// Adds one slab of an int8 cache's values, from token `first` on. The tokens' scales apply to the weights.
static void add_codes(PageGemm slab, int first) {
    _Alignas(CACHE_LINE) Scores scaled;
    for (int token = 0; token < slab.columns; token += LANES) {
        floats scales = load_f16(slab.panel + SLAB_CODES + 2 * (first + token));
        for (int query = 0; query < slab.rows; query++) {
            store(scaled[query] + token, load(slab.x + query * ROW_PITCH + token) * scales);
        }
    }
    slab.panel += first * PANEL;
    slab.lanes = PANEL;
    slab.x = scaled[0];
    __builtin_prefetch(slab.next + SLAB_CODES);
    page_gemm(&slab);
}

// Adds the values from `from` to `to` to the partials of `count` queries. weights[0] belongs to `from`.
static void add_values(const Job* job, const Bundle* bundle, int from, int to, const float* weights, int count,
                       Partial* partials) {
    const Cache* cache = &job->op->cache;
    int size = cache->value_size;
    int last = bundle->seen[bundle->count - 1] - 1;
    int end;
    for (int position = from; position < to; position = end) {
        end = min_int(to, (position / PAGE + 1) * PAGE);
        const uint8_t* page = values(job, bundle, position);
        const uint8_t* next = (end % SEGMENT ? values : keys)(job, bundle, min_int(end, last));
        for (int first = 0; first < job->op->value_size; first += PANEL) {
            PageGemm slab = {
                .element = cache->element,
                .panel = page + channel_bytes(cache, first),
                .lanes = min_int(PANEL, size - first),
                .columns = end - position,
                .rows = count,
                .x = weights + position - from,
                .sums = partials->values + first,
                .next = next + channel_bytes(cache, first),
            };
            if (slab.element == I8) {
                add_codes(slab, position % PAGE);
            } else {
                slab.panel += value_bytes(slab.element) * (position % PAGE) * slab.lanes;
                page_gemm(&slab);
            }
        }
    }
}

typedef struct {
    int first;
    int end;
} Queries;

// The partials of the segment at `start`. Returns the queries that see any of it; the others have none.
static Queries attend_segment(const Job* job, const Bundle* bundle, int start, Partial* partials) {
    int count = bundle->count;
    int first = 0;
    int limit = start + SEGMENT;
    while (first < count && bundle->seen[first] <= start) first++;
    while (count > first && bundle->from[count - 1] >= limit) count--;
    if (first == count) return (Queries){first, count};

    _Alignas(CACHE_LINE) Scores scores;
    int from = max_int(start, bundle->from[first]);
    score_pages(job, bundle, start, from, min_int(limit, bundle->seen[count - 1]), scores);
    for (int query = first; query < count; query++) {
        int unseen = bundle->from[query] - start;
        int seen = min_int(limit, bundle->seen[query]) - start;
        if (job->op->distance_bias.values) {
            add_distance_bias(job->op, bundle->indices[query], bundle->seen[query] - 1 - start, scores[query], seen);
        }
        softmax_segment(job->op, scores[query], unseen, seen, &partials[query]);
    }

    // A zero weight would not hide a later value that is infinite. So the queries go together as far as all
    // of them see, and then those of each row go on alone.
    int shared = min_int(limit, bundle->seen[first]);
    add_values(job, bundle, from, shared, scores[first] + from - start, count - first, &partials[first]);
    int next = first;
    for (int query = first; query < count; query = next) {
        while (next < count && bundle->seen[next] == bundle->seen[query]) next++;
        int end = min_int(limit, bundle->seen[query]);
        add_values(job, bundle, shared, end, scores[query] + shared - start, next - query, &partials[query]);
    }
    return (Queries){first, count};
}

// Merges a segment's partial into `total`, rescaling both to the larger maximum.
static void merge_partial(Partial* total, bool is_first, const float* values, float largest, float sum, int size) {
    if (is_first) {
        memcpy(total->values, values, size * sizeof(float));
        total->largest = largest;
        total->sum = sum;
        return;
    }
    float top = largest > total->largest ? largest : total->largest;
    floats shares = exp_negative((floats){total->largest - top, largest - top});
    for (int channel = 0; channel < size; channel++) {
        total->values[channel] = total->values[channel] * shares[0] + values[channel] * shares[1];
    }
    total->largest = top;
    total->sum = total->sum * shares[0] + sum * shares[1];
}

// A sink has no value, so it only adds to the weights' sum. One that overflows there rightly leaves zeros.
static void write_query(const PagedAttentionArgs* op, int index, const Partial* total) {
    int size = op->value_size;
    float* out = op->out.values + (size_t)index * size;
    float sum = total->sum;
    if (op->sinks.bytes) sum += expf(element_at(&op->sinks, index % (op->out.width / size)) - total->largest);
    if (op->row_sinks.values) sum += expf(op->row_sinks.values[index] - total->largest);
    float reciprocal = unit_of(&op->cache) / sum;
    for (int channel = 0; channel < size; channel++) out[channel] = total->values[channel] * reciprocal;
}

// An item is one bundle, with all of its segments.
static void attention_prefill(const void* argument, int item) {
    const Job* job = argument;
    Bundle bundle;
    gather_bundle(job, item, &bundle);
    Partial totals[BUNDLE];
    Partial partials[BUNDLE];
    for (int start = bundle.from[0] / SEGMENT * SEGMENT; start < bundle.seen[bundle.count - 1]; start += SEGMENT) {
        Queries seeing = attend_segment(job, &bundle, start, partials);
        for (int query = seeing.first; query < seeing.end; query++) {
            const Partial* partial = &partials[query];
            merge_partial(&totals[query], bundle.from[query] >= start, partial->values, partial->largest, partial->sum,
                          job->op->value_size);
        }
    }
    for (int query = 0; query < bundle.count; query++) write_query(job->op, bundle.indices[query], &totals[query]);
}

// In the scratch region a partial is its largest score, its sum, then its values.
// Segments are counted from the span's first.
static float* stored_partial(const Job* job, int index, int segment) {
    return job->op->partials + ((size_t)index * job->segments + segment) * (PARTIAL_HEADER + job->op->value_size);
}

// An item is one segment of one bundle.
static void attention_decode_segment(const void* argument, int item) {
    const Job* job = argument;
    int segment = item % job->segments;
    Bundle bundle;
    gather_bundle(job, item / job->segments, &bundle);
    Partial partials[BUNDLE];
    Queries seeing = attend_segment(job, &bundle, (first_segment(job, bundle.sequence) + segment) * SEGMENT, partials);
    for (int query = seeing.first; query < seeing.end; query++) {
        float* stored = stored_partial(job, bundle.indices[query], segment);
        stored[0] = partials[query].largest;
        stored[1] = partials[query].sum;
        memcpy(stored + PARTIAL_HEADER, partials[query].values, job->op->value_size * sizeof(float));
    }
}

// An item is one row's queries of one KV head.
static void attention_decode_reduce(const void* argument, int item) {
    const Job* job = argument;
    const RowEntry* row = &job->ctx->rows[item / job->op->cache.heads];
    int first = first_seen(job, row) / SEGMENT;
    for (int index = item * job->gqa_ratio; index < (item + 1) * job->gqa_ratio; index++) {
        Partial total;
        total.largest = total.sum = 0;  // the first segment sets them all
        for (int segment = first; segment <= last_seen(job, row) / SEGMENT; segment++) {
            const float* stored = stored_partial(job, index, segment - first_segment(job, row));
            merge_partial(&total, segment == first, stored + PARTIAL_HEADER, stored[0], stored[1], job->op->value_size);
        }
        write_query(job->op, index, &total);
    }
}

void op_paged_attention(const Context* ctx, const PagedAttentionArgs* op) {
    int heads = op->cache.heads;
    int rows = ctx->header->rows;
    Job job = {.ctx = ctx, .op = op, .gqa_ratio = op->q.width / op->cache.head_size / heads};
    for (const SpanEntry* span = ctx->spans; span < ctx->spans + ctx->header->spans; span++) {
        job.bundles += bundles_of(&job, span);
    }
    for (const RowEntry* row = ctx->rows; row < ctx->rows + rows; row++) {
        job.segments = max_int(job.segments, row->position / SEGMENT + 1 - first_segment(&job, row));
    }

    if (rows <= SPLIT_ROWS && job.segments > 1) {
        pool_run(ctx->pool, attention_decode_segment, &job, heads * job.bundles * job.segments);
        pool_run(ctx->pool, attention_decode_reduce, &job, rows * heads);
    } else {
        pool_run(ctx->pool, attention_prefill, &job, heads * job.bundles);
    }
}

// Attend. A sequence is cut into segments at fixed positions. Each gives a query a partial result, and
// those are folded together in order. One work item may do all of that for a bundle of queries, or, in
// a small step, threads share out the segments and fold afterwards: the arithmetic is the same.
#include <math.h>

#include "cache.h"
#include "floats.h"
#include "functions.h"

enum {
    SEGMENT = 8 * PAGE,
    SPLIT_ROWS = 8,
    BUNDLE = 24,  // queries that meet a page at once; a multiple of every level's FLOAT_ROWS
};

typedef struct {
    Buffer q, out;
    Cache cache;
    float scale, cap;  // a cap of 0 is none
    bool whole_span;
} Attend;

typedef struct {
    const Context *context;
    const Attend *op;
    int sharers;   // query heads for each cache head
    int bundles;   // for each cache head
    int segments;  // the most that one span sees
} Job;

// Queries of one span that read one cache head, in order of position.
typedef struct {
    const Row *sequence;  // any row of the span: it names the page table
    int head, count;
    int from[BUNDLE];     // the first position that each query sees
    int seen[BUNDLE];     // and the one after the last
    int indices[BUNDLE];  // of each query, among the step's [row][query head]
    _Alignas(CACHE_LINE) float queries[BUNDLE][ROW_PITCH];
} Bundle;

// Over some positions: the largest score, the sum of e^(score - largest), and the values under those weights.
typedef struct {
    _Alignas(CACHE_LINE) float values[MAX_HEAD_SIZE];
    float largest, sum;
} Partial;

_Static_assert(sizeof(Partial) == ROW_PITCH * sizeof(float), "partials are the rows of a float product");
_Static_assert(SEGMENT + LANES <= ROW_PITCH, "scores are padded with a vector");

typedef float Scores[BUNDLE][ROW_PITCH];

static int bundles_of(const Job *job, const Span *span) { return divide_up(span->rows * job->sharers, BUNDLE); }

static int first_seen(const Job *job, const Row *row) { return larger(0, row->position + 1 - job->op->cache.window); }

static int last_seen(const Job *job, const Row *row) {
    const Span *span = &job->context->spans[row->span];
    return (job->op->whole_span ? &job->context->rows[span->first_row + span->rows - 1] : row)->position;
}

// That any row of this one's span sees.
static int first_segment(const Job *job, const Row *row) {
    return first_seen(job, &job->context->rows[job->context->spans[row->span].first_row]) / SEGMENT;
}

static void gather_bundle(const Job *job, int number, Bundle *bundle) {
    const Attend *op = job->op;
    int size = op->cache.head_size, index = number % job->bundles;
    const Span *span = job->context->spans;
    for (; index >= bundles_of(job, span); span++) index -= bundles_of(job, span);

    bundle->sequence = &job->context->rows[span->first_row];
    bundle->head = number / job->bundles;
    bundle->count = smaller(BUNDLE, span->rows * job->sharers - index * BUNDLE);
    for (int query = 0; query < bundle->count; query++) {
        int within = index * BUNDLE + query, row = span->first_row + within / job->sharers;
        bundle->from[query] = first_seen(job, &job->context->rows[row]);
        bundle->seen[query] = last_seen(job, &job->context->rows[row]) + 1;
        bundle->indices[query] = (row * op->cache.heads + bundle->head) * job->sharers + within % job->sharers;
        const float *q = op->q.values + (size_t)bundle->indices[query] * size;
        for (int channel = 0; channel < size; channel++) bundle->queries[query][channel] = q[channel] * op->scale;
    }
}

static const uint8_t *keys(const Job *job, const Bundle *bundle, int position) {
    return keys_at(job->context, &job->op->cache, bundle->sequence, position, bundle->head);
}

static const uint8_t *values(const Job *job, const Bundle *bundle, int position) {
    return values_at(job->context, &job->op->cache, bundle->sequence, position, bundle->head);
}

// Each slab is multiplied as codes, and the tokens' scales then apply to its sums.
static void score_codes(PageProduct page, const Cache *cache, Scores scores, int place) {
    _Alignas(CACHE_LINE) Scores sums;
    for (int first = 0; first < cache->head_size; first += PANEL) {
        for (int query = 0; query < page.rows; query++) memset(sums[query], 0, PAGE * sizeof(float));
        page.columns = smaller(PANEL, cache->head_size - first);
        page.sums = sums[0];
        __builtin_prefetch(page.next + SLAB_CODES);
        multiply_page(&page);
        for (int token = 0; token < PAGE; token += LANES) {
            floats scales = load_f16(page.panel + SLAB_CODES + 2 * token);
            for (int query = 0; query < page.rows; query++) {
                float *score = scores[query] + place + token;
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
static void score_pages(const Job *job, const Bundle *bundle, int start, int from, int end, Scores scores) {
    for (int query = 0; query < bundle->count; query++) {
        memset(scores[query], 0, divide_up(end - start, PAGE) * PAGE * sizeof(float));
    }
    for (int position = from - from % PAGE; position < end; position += PAGE) {
        PageProduct page = {
            .element = job->op->cache.element,
            .panel = keys(job, bundle, position),
            .lanes = PAGE,
            .columns = job->op->cache.head_size,
            .rows = bundle->count,
            .x = bundle->queries[0],
            .sums = scores[0] + position - start,
            .next = position + PAGE < end ? keys(job, bundle, position + PAGE) : values(job, bundle, from),
        };
        if (page.element == I8) {
            score_codes(page, &job->op->cache, scores, position - start);
        } else {
            multiply_page(&page);
        }
    }
}

// Turns the first `count` scores into weights, of which the first `unseen` are zero, and starts their partial.
static void weigh_scores(const Attend *op, float *scores, int unseen, int count, Partial *partial) {
    for (int index = 0; op->cap && index < count; index += LANES) {
        store(scores + index, soft_cap(load(scores + index), op->cap));
    }
    for (int index = 0; index < unseen; index++) scores[index] = -INFINITY;
    store(scores + count, splat(-INFINITY));
    floats largest = splat(-INFINITY), sum = {0};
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
    memset(partial->values, 0, divide_up(op->cache.head_size, PANEL) * PANEL * sizeof(float));
}

// The tokens' scales apply to the weights, and those multiply a slab's codes from token `first` on.
static void add_codes(PageProduct slab, int first) {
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
    multiply_page(&slab);
}

// Adds the values from `from` to `to` to the partials of `count` queries. weights[0] belongs to `from`.
static void add_values(const Job *job, const Bundle *bundle, int from, int to, const float *weights, int count,
                       Partial *partials) {
    const Cache *cache = &job->op->cache;
    int size = cache->head_size, last = bundle->seen[bundle->count - 1] - 1;
    for (int position = from, end; position < to; position = end) {
        end = smaller(to, (position / PAGE + 1) * PAGE);
        const uint8_t *page = values(job, bundle, position);
        const uint8_t *next = (end % SEGMENT ? values : keys)(job, bundle, smaller(end, last));
        for (int first = 0; first < size; first += PANEL) {
            PageProduct slab = {
                .element = cache->element,
                .panel = page + channel_bytes(cache, first),
                .lanes = smaller(PANEL, size - first),
                .columns = end - position,
                .rows = count,
                .x = weights + position - from,
                .sums = partials->values + first,
                .next = next + channel_bytes(cache, first),
            };
            if (slab.element == I8) {
                add_codes(slab, position % PAGE);
            } else {
                slab.panel += 2 * (position % PAGE) * slab.lanes;
                multiply_page(&slab);
            }
        }
    }
}

typedef struct {
    int first, end;
} Queries;

// The partials of the segment at `start`. Returns the queries that see any of it; the others have none.
static Queries attend_segment(const Job *job, const Bundle *bundle, int start, Partial *partials) {
    int count = bundle->count, first = 0, limit = start + SEGMENT;
    while (first < count && bundle->seen[first] <= start) first++;
    while (count > first && bundle->from[count - 1] >= limit) count--;
    if (first == count) return (Queries){first, count};

    _Alignas(CACHE_LINE) Scores scores;
    int from = larger(start, bundle->from[first]);
    score_pages(job, bundle, start, from, smaller(limit, bundle->seen[count - 1]), scores);
    for (int query = first; query < count; query++) {
        int unseen = bundle->from[query] - start, seen = smaller(limit, bundle->seen[query]) - start;
        weigh_scores(job->op, scores[query], unseen, seen, &partials[query]);
    }

    // A zero weight would not hide a later value that is infinite. So the queries go together as far as all
    // of them see, and then those of each row go on alone.
    int shared = smaller(limit, bundle->seen[first]);
    add_values(job, bundle, from, shared, scores[first] + from - start, count - first, &partials[first]);
    for (int query = first, next = first; query < count; query = next) {
        while (next < count && bundle->seen[next] == bundle->seen[query]) next++;
        int end = smaller(limit, bundle->seen[query]);
        add_values(job, bundle, shared, end, scores[query] + shared - start, next - query, &partials[query]);
    }
    return (Queries){first, count};
}

static void fold(Partial *total, bool is_first, const float *values, float largest, float sum, int size) {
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

static void write_query(const Attend *op, int index, const Partial *total) {
    int size = op->cache.head_size;
    float *out = op->out.values + (size_t)index * size, reciprocal = 1 / total->sum;
    for (int channel = 0; channel < size; channel++) out[channel] = total->values[channel] * reciprocal;
}

static void attend_bundle(const void *argument, int item) {
    const Job *job = argument;
    Bundle bundle;
    gather_bundle(job, item, &bundle);
    Partial totals[BUNDLE], partials[BUNDLE];
    for (int start = bundle.from[0] / SEGMENT * SEGMENT; start < bundle.seen[bundle.count - 1]; start += SEGMENT) {
        Queries seeing = attend_segment(job, &bundle, start, partials);
        for (int query = seeing.first; query < seeing.end; query++) {
            const Partial *partial = &partials[query];
            fold(&totals[query], bundle.from[query] >= start, partial->values, partial->largest, partial->sum,
                 job->op->cache.head_size);
        }
    }
    for (int query = 0; query < bundle.count; query++) write_query(job->op, bundle.indices[query], &totals[query]);
}

// In the scratch region a partial is its largest score, its sum, then its values.
// Segments are counted from the span's first.
static float *kept_partial(const Job *job, int index, int segment) {
    return job->context->partials + ((size_t)index * job->segments + segment) * (job->op->cache.head_size + 2);
}

static void attend_one_segment(const void *argument, int item) {
    const Job *job = argument;
    int segment = item % job->segments;
    Bundle bundle;
    gather_bundle(job, item / job->segments, &bundle);
    Partial partials[BUNDLE];
    Queries seeing = attend_segment(job, &bundle, (first_segment(job, bundle.sequence) + segment) * SEGMENT, partials);
    for (int query = seeing.first; query < seeing.end; query++) {
        float *kept = kept_partial(job, bundle.indices[query], segment);
        kept[0] = partials[query].largest;
        kept[1] = partials[query].sum;
        memcpy(kept + 2, partials[query].values, job->op->cache.head_size * sizeof(float));
    }
}

// An item is one row's queries of one cache head.
static void fold_segments(const void *argument, int item) {
    const Job *job = argument;
    const Row *row = &job->context->rows[item / job->op->cache.heads];
    int first = first_seen(job, row) / SEGMENT;
    for (int index = item * job->sharers; index < (item + 1) * job->sharers; index++) {
        Partial total = {0};
        for (int segment = first; segment <= last_seen(job, row) / SEGMENT; segment++) {
            const float *kept = kept_partial(job, index, segment - first_segment(job, row));
            fold(&total, segment == first, kept + 2, kept[0], kept[1], job->op->cache.head_size);
        }
        write_query(job->op, index, &total);
    }
}

EXPORT void op_attend(const Context *context, const Attend *op) {
    int heads = op->cache.heads, rows = context->header->rows;
    Job job = {.context = context, .op = op, .sharers = op->q.width / op->cache.head_size / heads};
    for (const Span *span = context->spans; span < context->spans + context->header->spans; span++) {
        job.bundles += bundles_of(&job, span);
    }
    for (const Row *row = context->rows; row < context->rows + rows; row++) {
        job.segments = larger(job.segments, row->position / SEGMENT + 1 - first_segment(&job, row));
    }

    if (rows <= SPLIT_ROWS && job.segments > 1) {
        pool_run(context->pool, attend_one_segment, &job, heads * job.bundles * job.segments);
        pool_run(context->pool, fold_segments, &job, rows * heads);
    } else {
        pool_run(context->pool, attend_bundle, &job, heads * job.bundles);
    }
}

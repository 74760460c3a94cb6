// What the kernels of paged attention share: scores, what a query sees, and how a block finds its work.
#pragma once
#include "common/fragments.cuh"
#include "common/images.cuh"
#include "common/kv_cache.cuh"
#include "common/staged_operand.cuh"

// The largest score before any is seen. It is finite, since a mask may hide all of the first ones.
constexpr float NO_SCORE = -1e30f;

DEVICE int divide_up(int count, int size) { return (count + size - 1) / size; }

// A query's product with a key, after any soft cap. Times `attention.outer`, it is a score in base 2.
template <bool CAPPED>
DEVICE float soft_capped(const Attention& attention, float product) {
    return CAPPED ? tanhf(product * attention.inner) : product;
}

// What a head's sink adds to the weights' sum, where the largest score in base 2 is `largest`. Zero without sinks.
// One that overflows rightly leaves zeros.
template <bool SINKS>
DEVICE float sink_weight(const Attention& attention, int head, float largest) {
    constexpr float LOG2_E = 1.44269504f;
    return SINKS ? exp2f(load_value(attention.sinks, head, 0) * LOG2_E - largest) : 0;
}

// What a query's own bias adds to its product with the key that lies `distance` back. Zero unless BIASED.
// `index` is the query's in `q`, in heads.
template <bool BIASED>
DEVICE float product_bias(const Attention& attention, u64 index, int distance) {
    if (!BIASED || (u32)distance >= attention.extent) return 0;
    return __fdividef(attention.distance_bias[index * attention.extent + distance], attention.inner);
}

// Whether this is the last of `count` arrivals, which leaves the counter at zero. With a barrier before and after the
// one thread that calls, the last to arrive sees all that the others wrote.
DEVICE bool count_arrival(u32* counter, int count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}

// A run of positions, with both of its ends.
struct Seen {
    int first;
    int last;
};

// What the token at `position` sees, in a span that ends at `span_last`.
DEVICE Seen seen_from(const Attention& attention, int position, int span_last) {
    const int last = attention.whole_span ? span_last : position;
    const int chunk_start = attention.chunked ? position - position % attention.window : 0;
    return {max(position + 1 - attention.window, chunk_start), last};
}

// The queries that a block takes at a time, all of one span and one KV head. The span's are numbered token by token
// and head by head, and these are `count` of them from `first`.
struct Queries {
    const int* block_table;
    int kv_head;
    int first_head;
    int heads_per_token;
    int first_row;  // these three are the span's
    int first_position;
    int last_position;
    int first;
    int count;
    bool look_ahead;  // by `attention.ahead`

    DEVICE int token(int query) const { return (first + query) / heads_per_token; }
    DEVICE int row(int query) const { return first_row + token(query); }
    DEVICE int head(int query) const { return first_head + (first + query) % heads_per_token; }
    // Where a query lies in `q` and in `out`, in heads.
    DEVICE u64 index(const Attention& attention, int query) const {
        return (u64)row(query) * attention.heads + head(query);
    }
    // A query past the last sees what the last does.
    DEVICE Seen seen_by(const Attention& attention, int query) const {
        const int own = token(min(query, count - 1));
        Seen seen = seen_from(attention, first_position + own, last_position);
        if (look_ahead) seen.last += (int)attention.ahead[first_row + own];
        return seen;
    }
    DEVICE Seen seen_by_any(const Attention& attention) const {
        return {seen_by(attention, 0).first, seen_by(attention, count).last};
    }
    DEVICE Seen seen_by_all(const Attention& attention) const {
        return {seen_by(attention, count).first, seen_by(attention, 0).last};
    }
};

// All the queries of a span that share a KV head.
DEVICE Queries queries_of(const StepView& step, const Attention& attention, const KvCacheView& cache, int span,
                          int kv_head) {
    const int first_row = step.spans[span].first_row;
    const int rows = step.spans[span].rows;
    const RowEntry row = step.rows[first_row];
    return {step.words + (cache.rolls ? step.spans[span].window_table : row.block_table),
            kv_head,
            kv_head * attention.queries_per_kv,
            attention.queries_per_kv,
            first_row,
            row.position,
            row.position + rows - 1,
            0,
            rows * attention.queries_per_kv,
            attention.ahead && has_images(step, row)};
}

// A piece of work, as a span and a number among that span's pieces.
struct SpanPiece {
    int span;
    int offset;
};

// Numbers the pieces of work of some spans consecutively, where span s has `pieces(s)`. Grids are fixed when a graph is
// captured, so this is how a block learns what to do. All of a warp's lanes work together, each on a run of spans.
struct SpanScan {
    int total;
    int run_start;
    int before_run;

    template <class Pieces>
    DEVICE SpanScan(int first_span, int end_span, Pieces pieces) {
        const int run = divide_up(end_span - first_span, 32);
        run_start = first_span + run * lane();
        int own = 0;
#pragma unroll 1
        for (int span = run_start; span < min(run_start + run, end_span); span++) own += pieces(span);
        int through_run = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            const int earlier = __shfl_up_sync(FULL_MASK, through_run, distance);
            if (lane() >= distance) through_run += earlier;
        }
        before_run = through_run - own;
        total = __shfl_sync(FULL_MASK, through_run, 31);
    }

    // `number` is less than `total`.
    template <class Pieces>
    DEVICE SpanPiece find(int number, Pieces pieces) const {
        const int holder = __popc(__ballot_sync(FULL_MASK, before_run <= number)) - 1;
        SpanPiece found = {__shfl_sync(FULL_MASK, run_start, holder),
                           number - __shfl_sync(FULL_MASK, before_run, holder)};
        while (found.offset >= pieces(found.span)) found.offset -= pieces(found.span++);
        return found;
    }
};

// The step's prefill spans, cut into tiles of QUERIES that share a KV head. A span's longest tiles come first.
template <int QUERIES>
struct PrefillTiles {
    struct Count {
        const SpanEntry* spans;
        int queries_per_kv;

        DEVICE int operator()(int span) const { return divide_up(spans[span].rows * queries_per_kv, QUERIES); }
    };
    const Count count;
    const SpanScan scan;
    const int total;

    DEVICE PrefillTiles(const StepView& step, const Attention& attention, int kv_heads)
        : count{step.spans, attention.queries_per_kv},
          scan(num_decode_spans(step), num_spans(step), count),
          total(scan.total * kv_heads) {}

    DEVICE Queries at(const StepView& step, const Attention& attention, const KvCacheView& cache, int number) const {
        const SpanPiece tile = scan.find(number / cache.heads, count);
        Queries queries = queries_of(step, attention, cache, tile.span, number % cache.heads);
        queries.first = (count(tile.span) - 1 - tile.offset) * QUERIES;
        queries.count = min(queries.count - queries.first, QUERIES);
        return queries;
    }
};

// What the kernels of attention to entries share: each row's list of entries, and each block's share of the work.
//
// A row's list is its sliding window, if there is one, and then its past: all of it, or what an indexer chose. An entry
// is every head's key, and its first VALUES channels are every head's value.
//
// A block takes a tile of QUERIES queries: TILE_HEADS heads of each of some rows of one span. Rows share a tile only
// where each one's list begins the next one's. If the tiles are too few to fill the GPU, or some lists are far longer
// than the rest, those lists are split among several blocks, and `merge_entry_splits` follows.
#pragma once
#include "common/entry_cache.cuh"
#include "common/fragments.cuh"

// The largest score before any is seen. It is finite, since a row may see nothing of a split.
constexpr float NO_ENTRY_SCORE = -1e30f;

// Where the partial results of a row's first head are, if it has more than one.
struct alignas(ROW_SPLITS_BYTES) RowSplits {
    int count, first, stride;
};

// With ABSORBED, a query's first VALUES channels are in `out`, which the result replaces. The others are the last
// channels of a head of `q`, which has QUERY_SIZE. An indexer chooses runs of RUN neighbouring entries.
template <class Out_, class Past_, int VALUES_, int QUERY_SIZE, bool ABSORBED, int QUERIES_, int TILE_HEADS, int RUN>
struct EntryTile {
    using Out = Out_;
    using Past = Past_;
    using Window = EntryCache<typename Past::Type, Past::WIDTH, 1>;
    using T = typename Past::Type;
    static constexpr int WIDTH = Past::WIDTH;
    static constexpr int VALUES = VALUES_;
    static constexpr int QUERIES = QUERIES_;
    static constexpr int ROWS = QUERIES / TILE_HEADS;

    const StepView& step;
    const EntryAttention& op;
    int first_row, rows = 0, first_head;
    RowEntry row;    // the first
    int begin, end;  // this block's part of the list
    int split, splits;
    int partial, partial_stride;  // this block's place among the partial results, and the next split's distance

    DEVICE int in_window(int position) const { return op.window.data ? min(position + 1, op.window.window) : 0; }
    DEVICE int length(int position) const {
        const int seen = (position + 1) / Past::RATIO;
        return in_window(position) + min(seen / RUN, op.most_past) * RUN + (op.tail ? seen % RUN : 0);
    }

    // Finds this block's share, with `rows` left at 0 if it has none. Each warp works it out alone, a span to a lane.
    // A span is split in proportion to its lists' length, so the split spans together have at most `op.wave` tiles.
    DEVICE EntryTile(const StepView& step, const EntryAttention& op, int keys_at_once) : step(step), op(op) {
        const int groups = (op.heads + TILE_HEADS - 1) / TILE_HEADS;
        const int spans = num_spans(step);
        auto tiles_and_length = [&](int span) {
            if (span >= spans) return int2{};
            const int count = step.spans[span].rows;
            return int2{(count + ROWS - 1) / ROWS, length(step.rows[step.spans[span].first_row + count - 1].position)};
        };
        u64 total = 0;
#pragma unroll 4
        for (int first = 0; first < spans; first += 32) {
            const int2 size = tiles_and_length(first + lane());
            total += (u64)size.x * size.y;
        }
#pragma unroll
        for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(FULL_MASK, total, distance);

        int index = blockIdx.x / groups;
        int earlier_partials = 0;
        for (int first = 0; first < spans; first += 32) {
            const int2 size = tiles_and_length(first + lane());
            const int most = min(MAX_ENTRY_SPLITS, (size.y + keys_at_once - 1) / keys_at_once);
            const int span_splits = max(1, min(most, (int)((u64)size.y * op.wave / max(total, 1ull))));
            const int shares = size.x * span_splits;
            const int through = warp_prefix_sum(shares);
            const int found = __popc(__ballot_sync(FULL_MASK, through <= index));
            earlier_partials += __reduce_add_sync(FULL_MASK, lane() < found && span_splits > 1 ? shares : 0);
            if (found == 32) {
                index -= __shfl_sync(FULL_MASK, through, 31);
                continue;
            }
            index -= __shfl_sync(FULL_MASK, through - shares, found);
            splits = __shfl_sync(FULL_MASK, span_splits, found);
            const int tiles = __shfl_sync(FULL_MASK, size.x, found);
            const int skipped = (tiles - 1 - index % tiles) * ROWS;  // the longest lists start first
            first_row = step.spans[first + found].first_row + skipped;
            rows = min(ROWS, step.spans[first + found].rows - skipped);
            first_head = blockIdx.x % groups * TILE_HEADS;
            row = step.rows[first_row];
            split = index / tiles;
            partial = (earlier_partials + index) * groups + blockIdx.x % groups;
            partial_stride = tiles * groups;
            const int longest = length(row.position + rows - 1);
            const int rounds = (longest + keys_at_once - 1) / keys_at_once;
            begin = split * rounds / splits * keys_at_once;
            end = min(longest, (split + 1) * rounds / splits * keys_at_once);
            return;
        }
    }

    // The i-th entry of the list, or none past this block's part.
    DEVICE Entry entry(int i) const {
        if (i >= end) return {};
        const int recent = in_window(row.position);
        if (i < recent) return Window(op.window, step, row)[row.position + 1 - recent + i];
        const Past past(op.past, step, row);
        if (!op.chosen) return past[i - recent];
        const u32 finished = (u32)(row.position + 1) / Past::RATIO / RUN;
        const u32 place = (u32)(i - recent) / RUN;
        const bool in_tail = RUN > 1 && place >= min(finished, op.most_past);
        // `bench --ops` runs an op alone, when its indices may have been overwritten.
        const u32 run = in_tail ? finished : min((u32)op.chosen[(u64)first_row * op.most_past + place], finished - 1);
        return past[run * RUN + (u32)(i - recent) % RUN];
    }

    DEVICE int head_of(int query) const { return first_head + query % TILE_HEADS; }
    DEVICE bool is_live(int query) const { return query / TILE_HEADS < rows && head_of(query) < op.heads; }
    DEVICE u64 index_of(int query) const { return (u64)(first_row + query / TILE_HEADS) * op.heads + head_of(query); }
    // A query sees the entries before this one.
    DEVICE int limit_of(int query) const { return min(end, length(row.position + query / TILE_HEADS)); }

    // Starts the copy of eight channels of a query to shared memory.
    DEVICE void copy_query(void* to, int query, int channel) const {
        const bool live = is_live(query) && channel < WIDTH;
        if (ABSORBED && channel < VALUES)
            return cp_async_or_zero(to, op.out + (live ? index_of(query) * VALUES + channel : 0), live);
        *(uint4*)to =
            live ? Vec8::load(op.q + (index_of(query) + 1) * QUERY_SIZE - WIDTH + channel).pack<T>() : uint4{};
    }

    // The softmax, in base 2, starts from a head's sink: its largest score, and the sum of its weights.
    DEVICE float2 first_softmax(int query) const {
        constexpr float LOG2_E = 1.44269504f;
        if (!op.sinks.data || split || !is_live(query)) return {NO_ENTRY_SCORE, 0};
        return {fmaxf(load_value(op.sinks, head_of(query), 0) * LOG2_E, NO_ENTRY_SCORE), 1};
    }

    // One thread for each query ends its softmax. Returns the factor for its sums.
    DEVICE float end_softmax(int query, float largest, float weight) const {
        if (splits > 1) op.log_weights[partial * QUERIES + query] = largest + __log2f(weight);
        if (!split && is_live(query) && !head_of(query)) {
            RowSplits* of_row = (RowSplits*)op.row_splits + first_row + query / TILE_HEADS;
            *of_row = {splits, partial * QUERIES + query, partial_stride * QUERIES};
        }
        return weight == 0 ? 0 : 1 / weight;
    }

    // A split's result is normalized too, so it fits the cache's type.
    DEVICE u16* result_of(int query) const {
        return splits > 1 ? op.partials + (u64)(partial * QUERIES + query) * VALUES : op.out + index_of(query) * VALUES;
    }
    DEVICE u32 pack_result(float first, float second) const {
        return splits > 1 ? T::pack(first, second) : Out::pack(first, second);
    }
};

// Copies the entries of a tile to shared memory. Eight neighbouring threads take one entry, 64 channels at a time, and
// `place(slab)` says where this thread's eight of them go.
template <class Cache>
struct EntryCopy {
    static constexpr int SLABS = (Cache::WIDTH + 63) / 64;
    uint4 codes[Cache::QUANTIZED ? SLABS : 1];

    template <class Place>
    DEVICE void start(const Entry& entry, const void* anywhere, Place place) {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            const int channel = 64 * slab + threadIdx.x % 8 * 8;
            const bool live = entry.codes && channel < Cache::WIDTH;
            if constexpr (Cache::QUANTIZED)
                codes[slab] = Cache::load(entry, channel);
            else
                cp_async_or_zero(place(slab), live ? entry.codes + 2 * channel : anywhere, live);
        }
    }

    // An 8-bit entry waits in registers until it is widened here.
    template <class Place>
    DEVICE void finish(Place place) const {
#pragma unroll
        for (int slab = 0; slab < Cache::QUANTIZED * SLABS; slab++) *(uint4*)place(slab) = Cache::pairs(codes[slab]);
    }
};

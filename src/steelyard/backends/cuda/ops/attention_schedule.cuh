// How the blocks of `attention_decode` share out a step, so that each reads about as much of the cache as any other.
//
// A span's queries of one KV head are cut into groups of up to GROUP_QUERIES: some heads of one token, or all the heads
// of a few. Groups that read the same context do so at the same time, on a crew of neighbouring blocks, so that L2
// serves all but one. A crew's walk through a context is a stream, and a stream is cut into chunks. The chunks of all
// streams are numbered consecutively, and each crew takes an equal run of them (as in Stream-K, arXiv 2301.03598).
// What a block does of one stream is a segment.
#pragma once
#include "common/attention.cuh"

constexpr int TILE = 16;  // positions that a warp takes at a time
static_assert(PAGE % TILE == 0);

struct Segment {
    Queries queries;  // none, after a block's last segment
    int first_tile;
    int end_tile;
    int split;
    int splits;       // the segments of its stream
    int first_block;  // that has one of those, for these queries; the next is `crew` blocks on
};

// What is left for one block to do.
struct DecodeSchedule {
    int crew;  // its number of blocks
    int chunk_tiles;
    int most_chunks;  // of one stream
    int share;        // of chunks, for each crew
    int next_chunk;   // these two bound what is left of this block's
    int end_chunk;
    SpanPiece place;  // of `next_chunk`

    // The tiles that any of a span's queries see, and the groups that those of one KV head make.
    struct Extent {
        int first_tile;
        int tiles;
        int groups;
    };

    static DEVICE int tokens_per_group(const Attention& attention) {
        return max(1, GROUP_QUERIES / attention.queries_per_kv);
    }
    static DEVICE int groups_per_token(const Attention& attention) {
        return divide_up(attention.queries_per_kv, GROUP_QUERIES);
    }
    static DEVICE Extent extent_of(const StepView& step, const Attention& attention, int span) {
        const int rows = step.spans[span].rows;
        const int position = step.rows[step.spans[span].first_row].position;
        const int last = position + rows - 1;
        const int first_tile = seen_from(attention, position, last).first / TILE;
        const int groups = divide_up(rows, tokens_per_group(attention)) * groups_per_token(attention);
        return {first_tile, last / TILE + 1 - first_tile, groups};
    }
    DEVICE int chunks_of(const Extent& extent) const { return min(divide_up(extent.tiles, chunk_tiles), most_chunks); }

    // A whole warp plans for the first `spans` spans.
    static DEVICE DecodeSchedule plan(const StepView& step, const Attention& attention, int kv_heads, int spans,
                                      int least_chunk) {
        constexpr int MOST_CREW = 32;
        constexpr int MOST_SPLITS = 64;  // one block merges them all
        float tiles = 0;
        float reads = 0;  // of a tile, by a group
        int groups = 0;
#pragma unroll 1
        for (int span = lane(); span < spans; span += 32) {
            const Extent extent = extent_of(step, attention, span);
            tiles += extent.tiles;
            reads += (float)extent.tiles * extent.groups;
            groups += extent.groups;
        }
        tiles = warp_sum(tiles);
        reads = warp_sum(reads);
        groups = __reduce_add_sync(FULL_MASK, groups) * kv_heads;

        DecodeSchedule plan;
        const int blocks = gridDim.x;
        plan.crew = max(1, min(__float2int_rn(__fdividef(reads, tiles)), min(MOST_CREW, blocks)));
        // Where groups are few, chunks are made so large that there is a block for each. None then starts twice.
        const bool few = 2 * groups <= blocks;
        const int even = few ? __float2int_ru(__fdividef(reads * kv_heads, blocks - groups)) : 0;
        // Contexts that are split anyway are split twice as finely, if most blocks would have nothing to do.
        const float least_chunks = __fdividef(reads * kv_heads, least_chunk);
        const bool finer = least_chunks > groups && 3 * least_chunks < blocks;
        plan.chunk_tiles = max(finer ? least_chunk / 2 : least_chunk, even);
        plan.most_chunks = few ? MOST_SPLITS : 1 << 30;

        auto chunks_of_span = [&](int span) {
            const Extent extent = extent_of(step, attention, span);
            return plan.chunks_of(extent) * divide_up(extent.groups, plan.crew) * kv_heads;
        };
        const SpanScan scan(0, spans, chunks_of_span);
        plan.share = divide_up(scan.total, blocks / plan.crew);
        plan.next_chunk = blockIdx.x / plan.crew * plan.share;
        plan.end_chunk = min(plan.next_chunk + plan.share, scan.total);
        plan.place = plan.next_chunk < plan.end_chunk ? scan.find(plan.next_chunk, chunks_of_span) : SpanPiece{};
        return plan;
    }

    // One thread takes the block's next segment. It passes over streams that have no group for this block.
    DEVICE Segment next(const StepView& step, const Attention& attention, const KvCacheView& cache) {
        const int member = blockIdx.x % crew;
        while (next_chunk < end_chunk) {
            const int span = place.span;
            const Extent extent = extent_of(step, attention, span);
            const int chunks = chunks_of(extent);
            const int stream = place.offset / chunks;
            const int first = place.offset % chunks;
            const int taken = min(chunks - first, end_chunk - next_chunk);
            const int stream_start = next_chunk - first;
            next_chunk += taken;
            place.offset += taken;
            if (place.offset == chunks * divide_up(extent.groups, crew) * cache.heads) place = {span + 1, 0};

            const int group = stream / cache.heads * crew + member;
            if (group >= extent.groups) continue;
            Segment segment;
            segment.queries =
                group_of(attention, queries_of(step, attention, cache, span, stream % cache.heads), group);
            // A stream's chunks differ by at most one tile.
            auto start_of = [&](int chunk) {
                return chunk * (extent.tiles / chunks) + min(chunk, extent.tiles % chunks);
            };
            segment.first_tile = extent.first_tile + start_of(first);
            segment.end_tile = extent.first_tile + start_of(first + taken);
            const int first_crew = stream_start / share;
            segment.split = blockIdx.x / crew - first_crew;
            segment.splits = (stream_start + chunks - 1) / share - first_crew + 1;
            segment.first_block = first_crew * crew + member;
            return segment;
        }
        return {};
    }

    static DEVICE Queries group_of(const Attention& attention, Queries all, int group) {
        const int tokens = all.last_position + 1 - all.first_position;
        const int first_token = group / groups_per_token(attention) * tokens_per_group(attention);
        const int skipped_heads = group % groups_per_token(attention) * GROUP_QUERIES;
        all.first_head += skipped_heads;
        all.heads_per_token = min(attention.queries_per_kv - skipped_heads, GROUP_QUERIES);
        all.first = first_token * all.heads_per_token;
        all.count = min(tokens - first_token, tokens_per_group(attention)) * all.heads_per_token;
        return all;
    }
};

// What a block of `attention_decode` starts from.
struct alignas(16) DecodeStart {
    Segment first;
    DecodeSchedule rest;
};
static_assert(sizeof(DecodeStart) <= SCHEDULE_BYTES && sizeof(DecodeStart) % 16 == 0);

// Each block is one warp, and plans for the block of `attention_decode` that has its number. It clears that block's
// counter too, since scratch is not trusted from one step to the next.
//
// No later kernel starts until this one has written, so they may read the schedules before their `pdl_wait`.
template <int LEAST_CHUNK>
__global__ void schedule_attention(StepView step, Attention attention, KvCacheView cache, int every_span,
                                   u8* schedules) {
    const int spans = every_span ? num_spans(step) : num_decode_spans(step);
    DecodeSchedule schedule = DecodeSchedule::plan(step, attention, cache.heads, spans, LEAST_CHUNK);
    const Segment first = schedule.next(step, attention, cache);
    pdl_wait();
    if (lane() == 0) {
        ((DecodeStart*)schedules)[blockIdx.x] = {first, schedule};
        attention.counters[blockIdx.x] = 0;
        __threadfence();
    }
    __syncwarp();
    pdl_launch_dependents();
}

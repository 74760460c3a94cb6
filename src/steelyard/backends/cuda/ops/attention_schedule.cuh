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

    // A whole warp plans for the first `spans` spans, on the first `blocks` blocks.
    static DEVICE DecodeSchedule plan(const StepView& step, const Attention& attention, int kv_heads, int spans,
                                      int blocks, int least_chunk) {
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

// Prefill is bound by arithmetic and decode by memory, which some of the SMs can keep busy. So where there is little
// enough to prefill, that takes SMs of its own while the others decode. This gives their number, or 0, to a whole warp.
DEVICE int sms_for_prefill(const StepView& step, const Attention& attention, int sms) {
    // For heads of 128 on an H100, in microseconds. Only their ratios matter, and those hold for other heads.
    constexpr float DECODE_TILE = 0.0028f;  // of the whole card
    constexpr float PREFILL_KEY = 0.023f;   // of one SM, for a tile of 128 queries, while the others keep memory busy
    constexpr float PREFILL_START = 11.5f;
    constexpr float MOST = 0.5f;    // of the SMs; the others must still keep memory busy
    constexpr float LIMIT = 1.25f;  // of the SMs wanted, past which taking turns is as quick
    float decode = 0;
    float prefill = 0;
#pragma unroll 1
    for (int span = lane(); span < num_spans(step); span += 32) {
        const int tiles = DecodeSchedule::extent_of(step, attention, span).tiles;
        const int rows = step.spans[span].rows;
        const int mean_keys = max(tiles * TILE - rows / 2, 0);
        if (span < num_decode_spans(step))
            decode += DECODE_TILE * tiles;
        else
            prefill += 2 * divide_up(rows * attention.queries_per_kv, 256) * (PREFILL_START + PREFILL_KEY * mean_keys);
    }
    const float wanted = warp_sum(prefill) / warp_sum(decode);
    if (!(wanted < LIMIT * sms)) return 0;
    return 2 * __float2int_ru(fminf(wanted, MOST * sms) / 2);  // in pairs
}

// What a block of `attention_decode` starts from.
struct alignas(16) DecodeStart {
    Segment first;
    DecodeSchedule rest;
};
static_assert(sizeof(DecodeStart) <= SCHEDULE_BYTES && sizeof(DecodeStart) % 16 == 0);

// Each block is one warp, and plans for the block of `attention_decode` that has its number. It clears that block's
// counters too, since scratch is not trusted from one step to the next.
//
// No later kernel starts until this one has written, so they may read the schedules before their `pdl_wait`.
template <int LEAST_CHUNK>
__global__ void schedule_attention(StepView step, Attention attention, KvCacheView cache, int every_span,
                                   int shared_sms, u8* schedules, int* prefill_blocks, u32* prefill_counters) {
    const int spans = every_span ? num_spans(step) : num_decode_spans(step);
    const int prefill_sms = shared_sms && spans < num_spans(step) ? sms_for_prefill(step, attention, shared_sms) : 0;
    const int blocks = gridDim.x - (prefill_sms ? gridDim.x / shared_sms * prefill_sms : 0);
    DecodeSchedule schedule = DecodeSchedule::plan(step, attention, cache.heads, spans, blocks, LEAST_CHUNK);
    const Segment first = schedule.next(step, attention, cache);
    pdl_wait();
    if (lane() == 0) {
        ((DecodeStart*)schedules)[blockIdx.x] = {first, schedule};
        attention.counters[blockIdx.x] = 0;
        prefill_counters[blockIdx.x] = 0;
        if (blockIdx.x == 0) *prefill_blocks = prefill_sms;
        __threadfence();
    }
    __syncwarp();
    pdl_launch_dependents();
}

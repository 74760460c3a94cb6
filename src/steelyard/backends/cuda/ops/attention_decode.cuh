// Decode attention, where reading the cache is the cost.
//
// A block works through its segments (see attention_schedule.cuh). A segment's queries are the rows of the
// tensor-core instructions, and warps take turns over its tiles, straight from global memory. Where a stream has
// several segments, the block that finishes last merges them.
#pragma once
#include "common/hadamard.cuh"
#include "common/l2_prefetch.cuh"
#include "formats/all.cuh"
#include "ops/attention_schedule.cuh"

// Softmax in base 2 over some of the positions: the largest score, the weights' sum, four weighted channels.
struct Partial {
    float largest = NO_SCORE;
    float weight = 0;
    float4 values = {};

    DEVICE void merge(float other_largest, float other_weight, float4 others) {
        float top = fmaxf(largest, other_largest);
        float shrink = fast_exp2(largest - top);
        float other_shrink = fast_exp2(other_largest - top);
        largest = top;
        weight = weight * shrink + other_weight * other_shrink;
        values = {values.x * shrink + others.x * other_shrink, values.y * shrink + others.y * other_shrink,
                  values.z * shrink + others.z * other_shrink, values.w * shrink + others.w * other_shrink};
    }
};

// A warp has registers for 128 channels. A wider head is cut into slices, and a team of warps takes each tile.
template <int HEAD_SIZE, int WARPS, int TEAM_WARPS>
struct DecodeWarps {
    static constexpr int SLICE = HEAD_SIZE < 128 ? HEAD_SIZE : 128;
    static constexpr int SLICES = TEAM_WARPS;
    static constexpr int TEAMS = WARPS / SLICES;
    static constexpr int CHUNKS = (SLICE + 31) / 32;
    static constexpr int SLABS = (SLICE + 63) / 64;

    // Each warp's queries, and then its result. The first team's places also hold the merged values.
    alignas(16) float sums[WARPS][GROUP_QUERIES][64 * SLABS + 4];
    float largest[WARPS][GROUP_QUERIES];
    float weight[WARPS][GROUP_QUERIES];
    // The parts of a team's products. Tiles take two places in turn, so that one barrier for each is enough.
    float4 products[SLICES > 1 ? 2 * WARPS : 1][32];

    static DEVICE int team() { return warp() / SLICES; }
    static DEVICE int first_channel() { return warp() % SLICES * SLICE; }

    DEVICE float* sums_at(int team, int query, int channel) {
        return &sums[team * SLICES + channel / SLICE][query][channel % SLICE];
    }

    DEVICE float4 add_over_team(float4 own, int turn) {
        if constexpr (SLICES == 1) return own;
        auto* parts = products + turn % 2 * WARPS;
        parts[warp()][lane()] = own;
        asm volatile("bar.sync %0, %1;" ::"r"(1 + team()), "n"(32 * SLICES) : "memory");
        float4 all = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const float4 part = parts[team() * SLICES + slice][lane()];
            all = {all.x + part.x, all.y + part.y, all.z + part.z, all.w + part.w};
        }
        return all;
    }

    DEVICE Partial merged(int query, int channel) {
        Partial all;
#pragma unroll
        for (int team = 0; team < TEAMS; team++)
            all.merge(largest[team * SLICES][query], weight[team * SLICES][query],
                      *(float4*)sums_at(team, query, channel));
        return all;
    }
};

// Asks L2 for the tile that a team takes in one of its turns.
template <class Warps, class Cache>
DEVICE void prefetch_tile(const Cache& cache, const Segment& segment, int turn) {
    const int tile = segment.first_tile + turn * Warps::TEAMS + Warps::team();
    if (tile >= segment.end_tile) return;
    const u8* keys = cache.keys(segment.queries.block_table, segment.queries.kv_head, tile * TILE);
    auto prefetch_plane = [&](auto plane, const u8* page) {
        auto prefetch = [&](int first, int bytes) {
            constexpr int THREADS = 32 * Warps::SLICES;
            for (int offset = 64 * (threadIdx.x % THREADS); offset < bytes; offset += 64 * THREADS)
                prefetch_l2(page + first + offset);
        };
        prefetch(tile * TILE % PAGE * plane.PITCH, TILE * plane.PITCH);
        if (plane.SCALED) prefetch(plane.scale_offset(tile * TILE % PAGE, 0), 2 * TILE * plane.GROUPS);
    };
    prefetch_plane(cache, keys);
    prefetch_plane(typename Cache::Values{}, keys + cache.keys_to_values(segment.queries.kv_head));
}

// A load that the compiler repeats, where it would otherwise keep the value in registers.
DEVICE uint4 load_shared(const uint4* from) {
    uint4 words;
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(from))
                 : "memory");
    return words;
}

// One warp's part of a segment. It loads a tile's values while it scores, and the next tile's keys while it sums.
template <bool CAPPED, bool BIASED, class C, int HEAD_SIZE, int VALUE_SIZE, class Warps>
DEVICE void attend(const Attention& attention, const KeysAndValues<C, HEAD_SIZE, VALUE_SIZE>& cache,
                   const Segment& segment, Warps& warps) {
    constexpr int CHUNKS = Warps::CHUNKS;
    constexpr int SLABS = Warps::SLABS;
    constexpr int STRIDE = Warps::TEAMS * TILE;
    const Queries& queries = segment.queries;
    const int first_channel = Warps::first_channel();
    const int start = (segment.first_tile + Warps::team()) * TILE;
    const int end = min(segment.end_tile * TILE, queries.last_position + 1);

    auto page_of = [&](int base) { return __ldg(queries.block_table + (u32)min(base, end - 1) / PAGE); };
    // A lane's loads from the tile at `base`, the first of which is at `place` and `channel` in it.
    auto loads_from = [&](auto plane, const u8* page, int base, int place, int channel) {
        constexpr int SIZE = decltype(plane)::SIZE;
        constexpr bool PADDED = SIZE < Warps::SLICES * 64 * SLABS;
        const typename KvCache<C, SIZE>::Cursor cursor(page, (u32)base % PAGE + place, first_channel + channel);
        const int places_left = end - base - place;
        const int channels_left = SIZE - first_channel - channel;
        return [=](int places, int channels) {
            return cursor.load(places, channels, places < places_left && (!PADDED || channels < channels_left));
        };
    };
    uint4 k[2][CHUNKS];
    auto load_keys = [&](const u8* page, int base) {
        const auto load = loads_from(cache, page, base, quad(), 8 * quad_lane());
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) k[half][chunk] = load(8 * half, 32 * chunk);
        }
    };
    uint4 v[SLABS][4];
    auto load_values = [&](const u8* page, int base) {
        const u8* values = page + cache.keys_to_values(queries.kv_head);
        const auto load = loads_from(KvCache<C, VALUE_SIZE>{}, values, base, 2 * quad_lane(), 8 * quad());
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) v[slab][i] = load(i / 2 * 8 + i % 2, 64 * slab);
        }
    };
    const u8* page = cache.page_at(page_of(start), queries.kv_head);
    int next_page = page_of(start + STRIDE);
    load_keys(page, start);

    const float* q = attention.q + queries.index(attention, quad()) * HEAD_SIZE;
    uint4* query = (uint4*)warps.sums[warp()] + lane();  // which spares registers for loads
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int channel = first_channel + 32 * chunk + 8 * quad_lane();
        const bool live = quad() < queries.count && channel < HEAD_SIZE;
        const uint4 pairs = live ? Vec8::load(q + channel).pack<C>() : uint4{};
        query[32 * chunk] = {pairs.x, pairs.z, pairs.y, pairs.w};
    }
    const Seen seen = queries.seen_by(attention, quad());

    // Eight queries fill half of an instruction's 16 rows, so both halves serve the same ones, for different channels.
    // sums[slab][j][i] is channel 64 * slab + 16 * quad_lane + 8 * (i % 2) + 2 * j + i / 2 of the quad's query.
    float largest = NO_SCORE;
    float weight = 0;
    float sums[SLABS][4][4] = {};
    for (int base = start; base < end; base += STRIDE) {
        load_values(page, base);
        page = cache.page_at(next_page, queries.kv_head);
        next_page = page_of(base + 2 * STRIDE);
        float biases[4];
#pragma unroll
        for (int i = 0; i < 4 * BIASED; i++) {
            const int position = base + i / 2 * 8 + 2 * quad_lane() + i % 2;
            const u64 index = queries.index(attention, min(quad(), queries.count - 1));
            biases[i] = product_bias<BIASED>(attention, index, seen.last - position);
        }

        float upper[2][4] = {};
        float lower[2][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const uint4 a = load_shared(query + 32 * chunk);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 b = cache.pairs(k[half][chunk]);
                C::mma(upper[half], a, b.x, b.y);
                C::mma(lower[half], a, b.z, b.w);
            }
        }
        const float4 products = {upper[0][0] + lower[0][2], upper[0][1] + lower[0][3], upper[1][0] + lower[1][2],
                                 upper[1][1] + lower[1][3]};
        load_keys(page, base + STRIDE);
        const float4 whole = warps.add_over_team(products, base / STRIDE);

        float scores[4] = {whole.x, whole.y, whole.z, whole.w};
        float top = largest;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int position = base + i / 2 * 8 + 2 * quad_lane() + i % 2;
            if (BIASED) scores[i] += biases[i];
            const float score = soft_capped<CAPPED>(attention, scores[i]) * attention.outer;
            scores[i] = position >= seen.first && position <= seen.last ? score : NEGATIVE_INFINITY;
            top = fmaxf(top, scores[i]);
        }
        top = warp_max<4>(top);
        const float shrink = fast_exp2(largest - top);
        largest = top;
        weight *= shrink;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = fast_exp2(scores[i] - top);
            weight += scores[i];
        }
        const u32 p[2] = {C::pack(scores[0], scores[1]), C::pack(scores[2], scores[3])};
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
            for (int i = 0; i < 4; i++) v[slab][i] = cache.pairs(v[slab][i]);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                // The instruction wants two positions of one channel in a word.
                auto paired = [&](int i, u32 selector) {
                    return __byte_perm(word(v[slab][i], j), word(v[slab][i + 1], j), selector);
                };
#pragma unroll
                for (int i = 0; i < 4; i++) sums[slab][j][i] *= shrink;
                C::mma(sums[slab][j], {p[0], 0, p[1], 0}, paired(0, 0x5410), paired(2, 0x5410));
                C::mma(sums[slab][j], {0, p[0], 0, p[1]}, paired(0, 0x7632), paired(2, 0x7632));
            }
        }
    }

    __syncwarp();
    warps.largest[warp()][quad()] = largest;
    warps.weight[warp()][quad()] = warp_sum<4>(weight);
    if (quad() >= queries.count) return;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            Vec8 channels;
#pragma unroll
            for (int j = 0; j < 8; j++) channels.at[j] = sums[slab][j / 2][j % 2 * 2 + i];
            channels.store(&warps.sums[warp()][quad()][64 * slab + 16 * quad_lane() + 8 * i]);
        }
    }
}

// Merges the warps' results, and writes them out, or else leaves them for the stream's last block to merge.
template <class T, bool SINKS, bool BIASED, int HADAMARD, OperandForm FORM, int VALUE_SIZE, int HEAD_SIZE, int WARPS,
          int TEAM_WARPS>
DEVICE void finish(const Attention& attention, const Segment& segment, int crew,
                   DecodeWarps<HEAD_SIZE, WARPS, TEAM_WARPS>& warps) {
    constexpr int THREADS = 32 * WARPS;
    constexpr bool IN_EIGHTS = HADAMARD || FORM != ROW_MAJOR;  // values pass through shared memory once more
    constexpr int MERGED_AT_ONCE = 16;
    const Queries& queries = segment.queries;
    const int values = queries.count * VALUE_SIZE;
    const int splits = segment.splits;

    // partials is [block][a stream's later split, its first][query][channels, largest, weight, two of padding].
    auto stored = [&](int split, int query) {
        const int slot = 2 * (segment.first_block + split * crew) + (split == 0);
        return attention.partials + (slot * GROUP_QUERIES + query) * (VALUE_SIZE + PARTIAL_EXTRA);
    };
    auto merged_splits = [&](int query, int channel) {
        Partial all;
        for (int first = 0; first < splits; first += MERGED_AT_ONCE) {
            float2 softmax[MERGED_AT_ONCE];
            float4 sums[MERGED_AT_ONCE];
#pragma unroll
            for (int j = 0; j < MERGED_AT_ONCE; j++) {
                const float* part = stored(min(first + j, splits - 1), query);
                softmax[j] = __ldcg((const float2*)(part + VALUE_SIZE));
                sums[j] = __ldcg((const float4*)(part + channel));
            }
#pragma unroll
            for (int j = 0; j < MERGED_AT_ONCE; j++)
                all.merge(first + j < splits ? softmax[j].x : NEGATIVE_INFINITY, softmax[j].y, sums[j]);
        }
        return all;
    };

    if (splits > 1) {
        for (int i = 4 * threadIdx.x; i < values; i += 4 * THREADS) {
            const Partial all = warps.merged(i / VALUE_SIZE, i % VALUE_SIZE);
            float* to = stored(segment.split, i / VALUE_SIZE);
            *(float4*)(to + i % VALUE_SIZE) = all.values;
            if (i % VALUE_SIZE == 0) *(float2*)(to + VALUE_SIZE) = {all.largest, all.weight};
        }
        __syncthreads();
        u32* counter = attention.counters + segment.first_block;
        if (!__syncthreads_or(threadIdx.x == 0 && count_arrival(counter, splits))) return;
    }
    for (int i = 4 * threadIdx.x; i < values; i += 4 * THREADS) {
        const int query = i / VALUE_SIZE;
        const int channel = i % VALUE_SIZE;
        const Partial all = splits > 1 ? merged_splits(query, channel) : warps.merged(query, channel);
        const int sink = BIASED ? queries.index(attention, query) : queries.head(query);
        const float share = 1 / (all.weight + sink_weight<SINKS>(attention, sink, all.largest));
        const float4 v = {all.values.x * share, all.values.y * share, all.values.z * share, all.values.w * share};
        u16* out = (u16*)attention.out.data + queries.index(attention, query) * VALUE_SIZE + channel;
        if (IN_EIGHTS)
            *(float4*)warps.sums_at(0, query, channel) = v;
        else
            *(uint2*)out = {T::pack(v.x, v.y), T::pack(v.z, v.w)};
    }
    if (!IN_EIGHTS) return;
    __syncthreads();
    for (int i = 8 * threadIdx.x; i - 8 * lane() < values; i += 8 * THREADS) {
        const int query = min(i / VALUE_SIZE, queries.count - 1);
        const int channel = i % VALUE_SIZE;
        const uint4 pairs = hadamard<HADAMARD>(Vec8::load(warps.sums_at(0, query, channel))).template pack<T>();
        const int column = queries.head(query) * VALUE_SIZE + channel;
        write_staged<T, FORM>(attention.out, i < values, queries.row(query), column, attention.heads * VALUE_SIZE,
                              pairs);
    }
}

// Short contexts leave blocks with nothing to do, and memory too, so those prefetch the weights of the MLP that
// follows.
template <class T, class C, int HEAD_SIZE, bool CAPPED, bool SINKS, bool BIASED, int VALUE_SIZE, int WARPS,
          int TEAM_WARPS, int HADAMARD, OperandForm FORM, class Gate, class Up>
__global__ __launch_bounds__(32 * WARPS, WARPS_PER_SM / WARPS) void attention_decode(StepView step, Attention attention,
                                                                                     KvCacheView cache_view,
                                                                                     const u8* schedules,
                                                                                     int after_prefill, L2Prefetch gate,
                                                                                     L2Prefetch up) {
    using Warps = DecodeWarps<HEAD_SIZE, WARPS, TEAM_WARPS>;
    const KeysAndValues<C, HEAD_SIZE, VALUE_SIZE> cache{cache_view};
    __shared__ Warps warps;
    __shared__ DecodeSchedule schedule;
    __shared__ Segment segments[2];  // this one and the next, in turn
    pdl_launch_dependents();

    const bool takes_segments = threadIdx.x == 32 * (WARPS - 1);  // the last warp has the fewest tiles
    if (takes_segments) {
        DecodeStart start;
#pragma unroll
        for (int i = 0; i < sizeof(start) / 16; i++)
            ((uint4*)&start)[i] = __ldcg((const uint4*)((const DecodeStart*)schedules + blockIdx.x) + i);
        segments[0] = start.first;
        schedule = start.rest;
    }
    __syncthreads();
    if (segments[0].end_tile - segments[0].first_tile <= 2 * Warps::TEAMS) {  // of more, the start matters little
        prefetch_tile<Warps>(cache, segments[0], 0);
        prefetch_tile<Warps>(cache, segments[0], 1);
    }
    if (!segments[0].queries.count) {
        prefetch_weights<Gate>(gate, gridDim.x - 1 - blockIdx.x, gridDim.x);
        prefetch_weights<Up>(up, gridDim.x - 1 - blockIdx.x, gridDim.x);
    }
    // A prefill kernel that runs beside this one has waited for the queries, and only then let this one start.
    const bool follows_prefill = after_prefill && num_decode_spans(step) < num_spans(step);
    if (follows_prefill)
        __threadfence();  // which drops what L1 still holds of an earlier layer's
    else
        pdl_wait();

    for (int turn = 0; segments[turn].queries.count; turn ^= 1) {
        attend<CAPPED, BIASED>(attention, cache, segments[turn], warps);
        if (takes_segments) segments[turn ^ 1] = schedule.next(step, attention, cache);
        __syncthreads();
        prefetch_tile<Warps>(cache, segments[turn ^ 1], 0);
        finish<T, SINKS, BIASED, HADAMARD, FORM, VALUE_SIZE>(attention, segments[turn], schedule.crew, warps);
        __syncthreads();
    }
    if (blockIdx.x == 0) pdl_wait();  // so that this kernel does not end before that one
}

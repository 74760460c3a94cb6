// Attention to entries that every head shares, on any card's tensor cores. entry_lists.cuh says what a block is given.
#pragma once
#include "common/entry_lists.cuh"

// Eight warps walk the list 32 entries at a time, while the next 32 arrive. For the scores, a warp has half of the
// entries and a quarter of the channels, so its part of the queries stays in registers. For the sums, it has all the
// entries and an eighth of the channels. In between, the softmax is done once, by 16 threads for each query.
template <class Tile, int SHARED_BYTES>
__global__ __launch_bounds__(ENTRY_THREADS, Tile::QUERIES == 16 ? 2 : 1) void attend_to_entries(StepView step,
                                                                                                EntryAttention op) {
    using T = typename Tile::T;
    using Copy = EntryCopy<typename Tile::Past>;
    constexpr int KEYS = 32;
    constexpr int QUERIES = Tile::QUERIES;
    constexpr int TILES = QUERIES / 16;
    constexpr int SLICES = Copy::SLABS;                       // of 16 channels, in a warp's quarter of a key
    constexpr int VALUE_SLICES = (Tile::VALUES + 127) / 128;  // and in its eighth of a value
    constexpr int PITCH = 64 * Copy::SLABS + 8;               // the padding keeps ldmatrix free of bank conflicts
    struct Shared {
        u16 entries[2][KEYS][PITCH];
        float scores[4][QUERIES][KEYS + 8];
        u16 weights[QUERIES][KEYS + 8];
        float factors[QUERIES];
    };
    static_assert(SHARED_BYTES == sizeof(Shared) && ENTRY_THREADS == 8 * KEYS && QUERIES <= KEYS);
    extern __shared__ __align__(16) u8 memory[];
    Shared& shared = *(Shared*)memory;

    pdl_launch_dependents();
    const Tile tile(step, op, KEYS);
    if (!tile.rows) return pdl_wait();
    const int key = threadIdx.x / 8;
    auto place_in = [&](int stage) {
        return [&, stage](int slab) { return &shared.entries[stage][key][64 * slab + threadIdx.x % 8 * 8]; };
    };
    Entry next = {};
    if (!op.chosen) {
        next = tile.entry(tile.begin + key);
        const int offset = threadIdx.x % 8 * 128;
        if (next.codes && offset < Tile::WIDTH * Tile::Past::CODE_BYTES) prefetch_l2(next.codes + offset);
    }
    pdl_wait();
    if (op.chosen) next = tile.entry(tile.begin + key);

    // The queries pass through the second stage on their way to registers.
    Copy copy;
    copy.start(next, op.q, place_in(0));
    if (key < QUERIES) {
#pragma unroll
        for (int slab = 0; slab < Copy::SLABS; slab++)
            tile.copy_query(place_in(1)(slab), key, 64 * slab + threadIdx.x % 8 * 8);
    }
    next = tile.entry(tile.begin + KEYS + key);
    copy.finish(place_in(0));
    cp_async_wait_all();
    const int first_channel = warp() % 4 * 16 * SLICES;
    const int first_key = warp() / 4 * 16;
    uint4 queries[TILES][SLICES];
#pragma unroll
    for (int i = 0; i < TILES * SLICES; i++) {
        const int channel = first_channel + i % SLICES * 16 + lane() / 16 * 8;
        queries[i / SLICES][i % SLICES] = ldmatrix(&shared.entries[1][i / SLICES * 16 + lane() % 16][channel]);
    }

    const int own_query = threadIdx.x / 16;  // of each tile, in the softmax
    const int own_key = threadIdx.x % 16 * 2;
    float largest[TILES], weight[TILES];
    int limit[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) {
        const float2 softmax = tile.first_softmax(16 * t + own_query);
        largest[t] = softmax.x;
        weight[t] = own_key ? 0 : softmax.y;
        limit[t] = tile.limit_of(16 * t + own_query);
    }

    const int first_value = warp() * 16 * VALUE_SLICES;
    float sums[TILES][2 * VALUE_SLICES][4] = {};
    for (int first = tile.begin, stage = 0; first < tile.end; first += KEYS, stage ^= 1) {
        cp_async_wait_all();
        const bool more = first + KEYS < tile.end;
        if (more) copy.start(next, op.q, place_in(stage ^ 1));
        next = tile.entry(first + 2 * KEYS + key);

        float scores[TILES][2][4] = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const int channel = first_channel + 16 * slice + lane() / 8 % 2 * 8;
            const uint4 b = ldmatrix(&shared.entries[stage][first_key + lane() / 16 * 8 + lane() % 8][channel]);
#pragma unroll
            for (int t = 0; t < TILES; t++) {
                T::mma(scores[t][0], queries[t][slice], b.x, b.y);
                T::mma(scores[t][1], queries[t][slice], b.z, b.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            const float* pair = scores[i / 4][i % 2] + i / 2 % 2 * 2;
            float* to = &shared.scores[warp() % 4][i / 2 * 8 + quad()][first_key + i % 2 * 8 + 2 * quad_lane()];
            *(float2*)to = {pair[0], pair[1]};
        }
        __syncthreads();

#pragma unroll
        for (int t = 0; t < TILES; t++) {
            float2 score = {};
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++) {
                const float2 part = *(const float2*)&shared.scores[quarter][16 * t + own_query][own_key];
                score = {score.x + part.x, score.y + part.y};
            }
            score.x = first + own_key < limit[t] ? score.x * op.scale : NEGATIVE_INFINITY;
            score.y = first + own_key + 1 < limit[t] ? score.y * op.scale : NEGATIVE_INFINITY;
            const float top = fmaxf(largest[t], warp_max<16>(fmaxf(score.x, score.y)));
            const float shrink = fast_exp2(largest[t] - top);
            score = {fast_exp2(score.x - top), fast_exp2(score.y - top)};
            largest[t] = top;
            weight[t] = weight[t] * shrink + score.x + score.y;
            *(u32*)&shared.weights[16 * t + own_query][own_key] = T::pack(score.x, score.y);
            if (!own_key) shared.factors[16 * t + own_query] = shrink;
        }
        __syncthreads();

        uint4 weights[TILES][2];
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            weights[i / 2][i % 2] = ldmatrix(&shared.weights[i / 2 * 16 + lane() % 16][i % 2 * 16 + lane() / 16 * 8]);
            const float shrink = shared.factors[8 * i + quad()];
#pragma unroll
            for (int n = 0; n < 4 * VALUE_SLICES; n++) sums[i / 2][n / 2][i % 2 * 2 + n % 2] *= shrink;
        }
#pragma unroll
        for (int n = 0; n < 2 * VALUE_SLICES; n++) {
            if (Tile::VALUES % 128 && first_value + 8 * n >= Tile::VALUES) continue;
            const uint4 b = ldmatrix_transposed(&shared.entries[stage][lane()][first_value + 8 * n]);
#pragma unroll
            for (int t = 0; t < TILES; t++) {
                T::mma(sums[t][n], weights[t][0], b.x, b.y);
                T::mma(sums[t][n], weights[t][1], b.z, b.w);
            }
        }
        if (more) copy.finish(place_in(stage ^ 1));
    }

    __syncthreads();
#pragma unroll
    for (int t = 0; t < TILES; t++) {
        const float total = warp_sum<16>(weight[t]);
        if (!own_key) shared.factors[16 * t + own_query] = tile.end_softmax(16 * t + own_query, largest[t], total);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        const int query = 8 * i + quad();
        if (!tile.is_live(query)) continue;
        const float factor = shared.factors[query];
        u16* to = tile.result_of(query) + first_value + 2 * quad_lane();
#pragma unroll
        for (int n = 0; n < 2 * VALUE_SLICES; n++) {
            const float* pair = sums[i / 2][n] + i % 2 * 2;
            if (first_value + 8 * n < Tile::VALUES)
                *(u32*)(to + 8 * n) = tile.pack_result(pair[0] * factor, pair[1] * factor);
        }
    }
}

// The mean of a row's splits, by their weights. The grid is (share of the heads, share of the rows). A team of threads
// takes some of the splits, eight channels to a thread.
template <class Out, class T, int VALUES, int QUERIES, int TILE_HEADS>
__global__ __launch_bounds__(ENTRY_THREADS) void merge_entry_splits(StepView step, EntryAttention op) {
    constexpr int TEAMS = ENTRY_THREADS / (VALUES / 8) < 8 ? ENTRY_THREADS / (VALUES / 8) : 8;
    constexpr int AT_ONCE = 8;
    __shared__ __align__(16) float sums[TEAMS][VALUES];
    __shared__ float2 softmaxes[TEAMS];  // a team's largest logarithm, and its weights' sum
    pdl_launch_dependents();
    const int rows = num_rows(step);
    const int team = threadIdx.x / (VALUES / 8);
    const int channel = threadIdx.x % (VALUES / 8) * 8;
    pdl_wait();

    auto sum_share = [&](int first, int count, int stride) {
        float largest = NO_ENTRY_SCORE;
        float total = 0;
        Vec8 sum = {};
        for (int start = team; start < count; start += AT_ONCE * TEAMS) {
            float logs[AT_ONCE];
            uint4 parts[AT_ONCE];
            float top = largest;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const int split = start + i * TEAMS;
                const u64 index = first + split * stride;
                logs[i] = split < count ? op.log_weights[index] : NEGATIVE_INFINITY;
                parts[i] = split < count ? *(const uint4*)(op.partials + index * VALUES + channel) : uint4{};
                top = fmaxf(top, logs[i]);
            }
            const float shrink = fast_exp2(largest - top);
            largest = top;
            total *= shrink;
            sum = sum.times(shrink);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const float share = fast_exp2(logs[i] - top);
                const Vec8 part = Vec8::unpack<T>(parts[i]);
                total += share;
#pragma unroll
                for (int j = 0; j < 8; j++) sum.at[j] += share * part.at[j];
            }
        }
        sum.store(&sums[team][channel]);
        if (!channel) softmaxes[team] = {largest, total};
    };
    auto write_mean = [&](u16* out) {
        float largest = NO_ENTRY_SCORE;
#pragma unroll
        for (const float2& softmax : softmaxes) largest = fmaxf(largest, softmax.x);
        for (int i = 2 * threadIdx.x; i < VALUES; i += 2 * ENTRY_THREADS) {
            float total = 0;
            float2 pair = {};
#pragma unroll
            for (int from = 0; from < TEAMS; from++) {
                const float share = fast_exp2(softmaxes[from].x - largest);
                total += share * softmaxes[from].y;
                pair = {pair.x + share * sums[from][i], pair.y + share * sums[from][i + 1]};
            }
            *(u32*)(out + i) = Out::pack(__fdividef(pair.x, total), __fdividef(pair.y, total));
        }
    };

    // In a large step most rows are whole, so each lane looks at one of the block's rows.
    const int own_row = blockIdx.y + lane() * gridDim.y;
    const RowSplits own = own_row < rows ? ((const RowSplits*)op.row_splits)[own_row] : RowSplits{};
    for (u32 left = __ballot_sync(FULL_MASK, own.count > 1); left; left &= left - 1) {
        const int from = __ffs(left) - 1;
        const u64 row = blockIdx.y + from * gridDim.y;
        const int count = __shfl_sync(FULL_MASK, own.count, from);
        const int first = __shfl_sync(FULL_MASK, own.first, from);
        const int stride = __shfl_sync(FULL_MASK, own.stride, from);
        for (int head = blockIdx.x; head < op.heads; head += gridDim.x) {
            if (team < TEAMS) sum_share(first + head / TILE_HEADS * QUERIES + head % TILE_HEADS, count, stride);
            __syncthreads();
            write_mean(op.out + (row * op.heads + head) * VALUES);
            __syncthreads();
        }
    }
}

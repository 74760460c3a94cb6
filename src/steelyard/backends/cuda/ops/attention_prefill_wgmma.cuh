// Prefill attention on Hopper, after FlashAttention-3 (arXiv 2407.08608).
//
// Each SM has one block, which takes one of the `PrefillTiles` after another. One warpgroup loads (see
// attention_prefill_loader.cuh), and two consumers multiply. A consumer's softmax of one round runs beside its own
// product with the last round's values, and the two take turns to start their products, so that the tensor cores always
// have one.
#pragma once
#include "ops/attention_prefill_loader.cuh"

template <int COUNT>
DEVICE void clear(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = 0;
}

// A lane has two queries, 8 apart. Element i of `scores` or `sums` is query i / 2 % 2's, as wgmma.cuh lays them out.
template <class T, bool CAPPED, bool SINKS, OperandForm FORM, class Shared>
struct Consumer {
    using C = typename Shared::Number;
    static constexpr int HEAD_SIZE = Shared::HEAD_SIZE;
    static constexpr int CLUSTER = Shared::CLUSTER;
    static constexpr int QUERIES = Shared::QUERIES;
    static constexpr int KEYS = Shared::KEYS;
    static constexpr int PARTS = Shared::PARTS;
    static constexpr int CHANNELS = Shared::WIDTH / PARTS;  // that it sums
    static constexpr int SLICES = (HEAD_SIZE + 15) / 16;
    // Weights are taken against a score that is raised only when another passes it by this much, in base 2. Sums are
    // then seldom rescaled, and a weight still fits FP16.
    static constexpr float SLACK = 8;

    Shared& shared;
    const Attention& attention;
    const int id;  // 0 or 1
    Ring<Shared::BUFFERS> ring;

    uint4 q[Shared::QUERIES_IN_REGISTERS ? SLICES : 1];
    float scores[KEYS / 2];
    uint4 weights[KEYS / 16];
    float sums[CHANNELS / 2];
    float largest[2];
    float total[2];  // of this lane's weights

    DEVICE Consumer(Shared& shared, const Attention& attention, int id)
        : shared(shared), attention(attention), id(id) {}

    DEVICE int first_query() const { return PARTS == 1 ? 64 * id : 0; }
    DEVICE int first_channel() const { return PARTS == 1 ? 0 : CHANNELS * id; }
    DEVICE int query(int half) const { return first_query() + 16 * (warp() % 4) + 8 * half + quad(); }

    DEVICE void load_queries(const Queries& queries) {
        auto row_of = [&](int query) {
            return attention.q + queries.index(attention, min(query, queries.count - 1)) * HEAD_SIZE;
        };
        if constexpr (Shared::QUERIES_IN_REGISTERS) {
            const float* rows[2] = {row_of(query(0)) + 2 * quad_lane(), row_of(query(1)) + 2 * quad_lane()};
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                q[slice] = make_words([&](int i) {
                    const int channel = 16 * slice + i / 2 * 8;
                    const float2 pair = channel < HEAD_SIZE ? *(const float2*)(rows[i % 2] + channel) : float2{};
                    return C::pack(pair.x, pair.y);
                });
            }
        } else {
            // Those that share these queries have done with the last job's, and then each run of 8 lanes takes a row.
            constexpr int THREADS = PARTS * WARPGROUP_THREADS;
            const int barrier = QUERY_BARRIER + first_query() / 64;
            sync_threads(barrier, THREADS);
#pragma unroll
            for (int first = 0; first < 64; first += THREADS / 8) {
                const int row = first_query() + first + threadIdx.x % THREADS / 8;
                const float* from = row_of(row);
#pragma unroll
                for (int slab = 0; slab < Shared::WIDTH / SLAB; slab++) {
                    const int piece = 8 * slab + threadIdx.x % 8;
                    *(uint4*)(shared.query_tile() + swizzled<QUERIES>(row, piece)) =
                        8 * piece < HEAD_SIZE ? Vec8::load(from + 8 * piece).pack<C>() : uint4{};
                }
            }
            fence_async_proxy();
            sync_threads(barrier, THREADS);
        }
    }

    // The next buffer of the ring, once it is full.
    DEVICE int take() {
        const int stage = ring.stage;
        shared.full[stage].wait(ring.parity);
        ring.advance();
        return stage;
    }
    DEVICE void release(int stage) {
        if (CLUSTER == 1 && lane() == 0) shared.empty[stage].arrive();
        if (CLUSTER > 1 && lane() < CLUSTER) shared.empty[stage].arrive_in_block(lane());
    }
    DEVICE void wait_for_turn() { sync_threads(TURN_BARRIER + id, CONSUMER_THREADS); }
    DEVICE void pass_turn() { arrive_threads(TURN_BARRIER + 1 - id, CONSUMER_THREADS); }

    DEVICE void start_scores(int stage) {
        const u64 keys = tile_descriptor(shared_address(shared.buffer(stage)));
        const u64 queries = tile_descriptor(shared_address(shared.query_tile()) + first_query() * ROW_BYTES);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const u64 b = keys + swizzled<KEYS>(0, 2 * slice) / 16;
            if constexpr (Shared::QUERIES_IN_REGISTERS)
                wgmma<C>(scores, q[slice], b, slice > 0);
            else
                wgmma<C>(scores, queries + swizzled<QUERIES>(0, 2 * slice) / 16, b, slice > 0);
        }
        wgmma_commit();
    }

    DEVICE void start_sums(int stage) {
        const u32 first_slab = shared_address(shared.buffer(stage)) + first_channel() / SLAB * KEYS * ROW_BYTES;
        const u64 values = tile_descriptor(first_slab, 8 * ROW_BYTES, KEYS * ROW_BYTES);
        wgmma_fence();
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) wgmma<C, true>(sums, weights[n], values + n * ROW_BYTES);
        wgmma_commit();
    }

    DEVICE void mask(const Job& job, int position) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Seen seen = job.queries.seen_by(attention, query(half));
#pragma unroll
            for (int page = 0; page < KEYS / PAGE; page++) {
                // The first and last columns of this page that the query sees, less this lane's first column.
                const int start = position + page * PAGE;
                const int offset = job.shift(start) - 2 * quad_lane();
                const int first = max(seen.first - start, 0) + offset;
                const int last = seen.last - start + offset;
#pragma unroll
                for (int i = 0; i < PAGE / 4; i++) {
                    const int column = i / 2 * 8 + i % 2;
                    float& score = scores[page * PAGE / 2 + i / 2 * 4 + 2 * half + i % 2];
                    score = column < first || column > last ? NEGATIVE_INFINITY : score;
                }
            }
        }
    }

    // Turns the scores of the keys from `position` on into weights. Returns whether the sums must be multiplied by
    // `shrink` before those are added.
    DEVICE bool softmax(const Job& job, Seen by_all, int position, float (&shrink)[2]) {
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) scores[i] = soft_capped<CAPPED>(attention, scores[i]);
        if (position < by_all.first || position + KEYS - 1 > by_all.last) mask(job, position);

        float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < KEYS / 2; i++) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
        const float top[2] = {fmaxf(tops[0], tops[1]) * attention.outer, fmaxf(tops[2], tops[3]) * attention.outer};
        const bool raised = __any_sync(FULL_MASK, top[0] > largest[0] + SLACK || top[1] > largest[1] + SLACK);
        if (raised) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float highest = fmaxf(largest[half], warp_max<4>(top[half]));
                shrink[half] = fast_exp2(largest[half] - highest);
                largest[half] = highest;
                total[half] *= shrink[half];
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], attention.outer, -largest[i / 2 % 2]));
            total[i / 2 % 2] += scores[i];
        }
        pin(scores);
        return raised;
    }

    DEVICE void pack_weights() {
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++)
            weights[n] = make_words([&](int i) { return C::pack(scores[8 * n + 2 * i], scores[8 * n + 2 * i + 1]); });
    }

    DEVICE void attend(const Job& job) {
        const Seen by_all = job.by_all;
        const int end = job.begin + job.rounds * KEYS;
        float shrink[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            largest[half] = NO_SCORE;
            total[half] = 0;
        }

        int keys = take();
        wait_for_turn();
        start_scores(keys);
        pass_turn();
        wgmma_wait<0>();
        pin(scores);
        release(keys);
        softmax(job, by_all, job.begin, shrink);
        pack_weights();
        clear(sums);
        pin(sums);

        for (int position = job.begin + KEYS; position < end; position += KEYS) {
            keys = take();
            const int values = take();
            wait_for_turn();
            start_scores(keys);
            start_sums(values);
            pass_turn();
            wgmma_wait<1>();
            pin(scores);
            release(keys);
            const bool raised = softmax(job, by_all, position, shrink);
            wgmma_wait<0>();
            pin(sums);
            pin(scores);
            release(values);
            pack_weights();
            if (raised) {
#pragma unroll
                for (int i = 0; i < CHANNELS / 2; i++) sums[i] *= shrink[i / 2 % 2];
            }
            pin(sums);
        }

        const int values = take();
        start_sums(values);
        wgmma_wait<0>();
        pin(sums);
        release(values);
    }

    // Whether this is the last of `splits` consumers to arrive, after which it sees what all of them wrote.
    DEVICE bool arrives_last(u32* counter, int splits) {
        sync_threads(MERGE_BARRIER + id, WARPGROUP_THREADS);
        u32 last = threadIdx.x % WARPGROUP_THREADS == 0 && count_arrival(counter, splits);
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                     : "+r"(last)
                     : "r"(MERGE_BARRIER + id), "n"(WARPGROUP_THREADS)
                     : "memory");
        return last;
    }

    // Leaves this split's results in scratch. The last split to end takes them all in order, and returns true.
    DEVICE bool merge_splits(const Job& job) {
        // partials is [block][fours of sums, and then the softmax][consumer thread].
        constexpr int FOURS = CHANNELS / 8;
        const int first_block = blockIdx.x - CLUSTER * job.split;
        auto stored = [&](int split, int four) {
            return (float4*)attention.partials +
                   ((first_block + CLUSTER * split) * (FOURS + 1) + four) * CONSUMER_THREADS +
                   threadIdx.x % CONSUMER_THREADS;
        };
#pragma unroll
        for (int n = 0; n < FOURS; n++)
            *stored(job.split, n) = {sums[4 * n], sums[4 * n + 1], sums[4 * n + 2], sums[4 * n + 3]};
        *stored(job.split, FOURS) = {largest[0], largest[1], total[0], total[1]};
        if (!arrives_last(attention.counters + 2 * first_block + id, job.splits)) return false;

        for (int split = 0; split < job.splits; split++) {
            const float4 softmax = __ldcg(stored(split, FOURS));
            largest[0] = fmaxf(largest[0], softmax.x);
            largest[1] = fmaxf(largest[1], softmax.y);
        }
        clear(sums);
        clear(total);
        for (int split = 0; split < job.splits; split++) {
            const float4 softmax = __ldcg(stored(split, FOURS));
            const float shrink[2] = {fast_exp2(softmax.x - largest[0]), fast_exp2(softmax.y - largest[1])};
            total[0] += softmax.z * shrink[0];
            total[1] += softmax.w * shrink[1];
#pragma unroll
            for (int n = 0; n < FOURS; n++) {
                const float4 four = __ldcg(stored(split, n));
                sums[4 * n] += four.x * shrink[0];
                sums[4 * n + 1] += four.y * shrink[0];
                sums[4 * n + 2] += four.z * shrink[1];
                sums[4 * n + 3] += four.w * shrink[1];
            }
        }
        return true;
    }

    // Writes one of this lane's queries' results. A quad has its row, and a lane eight of each 32 channels.
    DEVICE void store(const Queries& queries, int half) {
        constexpr int CHUNKS = CHANNELS / 32;
        const float sink = sink_weight<SINKS>(attention, queries.head(query(half)), largest[half]);
        const float share = 1 / (warp_sum<4>(total[half]) + sink);
        const int own_channel = first_channel() + 8 * quad_lane();
        const u64 at = queries.index(attention, query(half)) * HEAD_SIZE + own_channel;
        auto is_live = [&](int chunk) {
            return query(half) < queries.count && (HEAD_SIZE == Shared::WIDTH || own_channel + 32 * chunk < HEAD_SIZE);
        };
        // The sums are in fragment order, and the exchange that leads there also leads back.
        auto pairs_of = [&](int chunk) {
            const float* own = sums + 16 * chunk + 2 * half;
            const uint4 pairs = make_words([&](int p) { return T::pack(own[4 * p] * share, own[4 * p + 1] * share); });
            return FORM == FRAGMENT_ORDER ? pairs : in_fragment_order(pairs);
        };
        if constexpr (FORM != FP8_GROUPS) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const uint4 pairs = pairs_of(chunk);
                if (is_live(chunk)) *(uint4*)(attention.out.data + 2 * (at + 32 * chunk)) = pairs;
            }
        } else {
            constexpr int GROUP_CHUNKS = FP8_GROUP / 32;
#pragma unroll
            for (int first = 0; first < CHUNKS; first += GROUP_CHUNKS) {
                Vec8 values[GROUP_CHUNKS];
                float peak = 0;
#pragma unroll
                for (int i = 0; i < GROUP_CHUNKS; i++) {
                    values[i] = Vec8::unpack<T>(pairs_of(first + i));
                    peak = fmaxf(peak, Fp8Codes::peak_of(values[i]));
                }
                peak = warp_max<4>(peak);
                if (!is_live(first)) continue;
                const int group = (queries.head(query(half)) * HEAD_SIZE + own_channel + 32 * first) / FP8_GROUP;
                float* scale = attention.out.scales + group * attention.out.scales_pitch + queries.row(query(half));
#pragma unroll
                for (int i = 0; i < GROUP_CHUNKS; i++) {
                    const Fp8Codes eight = Fp8Codes::of(values[i], peak);
                    *(uint2*)(attention.out.data + at + 32 * (first + i)) = eight.codes;
                    if (i == 0 && quad_lane() == 0) *scale = eight.scale;
                }
            }
        }
    }

    DEVICE void run() {
        if (id == 1) pass_turn();
        pdl_wait();
        pdl_launch_dependents();  // no sooner, since the decode kernel that follows does not wait
        for (Ring<2> slot;; slot.advance()) {
            const Job& job = shared.jobs[slot.stage];
            shared.job_full[slot.stage].wait(slot.parity);
            if (!job.rounds) return;
            load_queries(job.queries);
            attend(job);
            if (job.splits == 1 || merge_splits(job)) {
                store(job.queries, 0);
                store(job.queries, 1);
            }
            __syncwarp();
            if (lane() == 0) shared.job_empty[slot.stage].arrive();
        }
    }
};

template <class T, class C, int HEAD_SIZE, bool CAPPED, bool SINKS, int PARTS, int CLUSTER, OperandForm FORM>
__global__ __launch_bounds__(WGMMA_THREADS, 1) void attention_prefill_wgmma(const __grid_constant__ TensorMap pages,
                                                                            StepView step, Attention attention,
                                                                            KvCacheView cache_view,
                                                                            const int* wanted_blocks) {
    using Shared = Pipeline<C, HEAD_SIZE, PARTS, CLUSTER>;
    static_assert(sizeof(Shared) <= WGMMA_SHARED_BYTES && Shared::BUFFERS >= 3);
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *(Shared*)memory;
    const KvCache<C, HEAD_SIZE> cache{cache_view};
    const int wanted = __ldcg(wanted_blocks);  // see `sms_for_prefill`
    const int blocks = wanted ? wanted : gridDim.x;
    if (blockIdx.x >= blocks) return;
    if (threadIdx.x == 0) shared.init();
    if (CLUSTER > 1)
        cluster_sync();
    else
        __syncthreads();

    // A thread starts with 168 registers.
    constexpr int LOADER_REGISTERS = Shared::Cache::QUANTIZED ? 56 : 40;
    const int role = warpgroup();
    if (role == 0) {
        shrink_registers<LOADER_REGISTERS>();
        if (cache.QUANTIZED || warp() == 0) Loader<Shared>{shared, cache, blocks}.run(pages, step, attention);
        pdl_wait();
        pdl_launch_dependents();
    } else {
        grow_registers<(3 * 168 - LOADER_REGISTERS) / 2>();
        Consumer<T, CAPPED, SINKS, FORM, Shared>(shared, attention, role - 1).run();
        if (CLUSTER > 1) cluster_sync();  // the other block releases buffers in this one until it ends
    }
}

// The shared memory of `attention_prefill_wgmma`, and the warpgroup that fills it.
//
// Keys and values pass through one ring of buffers, in the order of their use: K0, K1, V0, K2, V1 and so on. A buffer
// is [slab of 64 channels][key][channel], swizzled. What follows a sequence's end in its last page may be NaN, which no
// mask can keep out of a product. So that page is read from before its start, where TMA gives zeros: in its part of a
// buffer, zeros come first and the keys last. Pages past the end are all zeros.
//
// The two blocks of a cluster take the halves of one tile of queries. Each reads half of every buffer, for both.
#pragma once
#include "common/attention.cuh"
#include "common/hopper.cuh"

constexpr int CONSUMER_THREADS = 2 * WARPGROUP_THREADS;
constexpr int ROW_BYTES = 2 * SLAB;

// Ids for `sync_threads`. The last three have one for each consumer.
enum NamedBarrier {
    LOADER_BARRIER = 1,
    TURN_BARRIER,
    QUERY_BARRIER = TURN_BARRIER + 2,
    MERGE_BARRIER = QUERY_BARRIER + 2
};

// A tile of queries, and the keys that it attends to: all that it sees, or one split of them.
struct Job {
    Queries queries;
    Seen by_all;
    int begin;  // these two are positions, and the first starts a page
    int end;
    int rounds;  // of KEYS keys; none after a block's last job
    int splits;  // neighbouring blocks have the tile's others
    int split;

    // The zeros before the keys of the page that starts at `position`.
    DEVICE int shift(int position) const { return max(0, min(position + PAGE - end, PAGE)); }
};

// Where eight channels of a row lie in a tile of ROWS rows.
template <int ROWS>
DEVICE int swizzled(int row, int piece) {
    return (piece / 8 * ROWS + row) * ROW_BYTES + 16 * ((piece ^ row) % 8);
}

// Each consumer has 64 queries. Where a head has two parts, both score the same ones and each sums one part.
template <class C, int HEAD, int PARTS_OF_A_HEAD, int CLUSTER_BLOCKS>
struct Pipeline {
    using Number = C;
    using Cache = KvCache<C, HEAD>;
    static constexpr int HEAD_SIZE = HEAD;
    static constexpr int PARTS = PARTS_OF_A_HEAD;
    static constexpr int CLUSTER = CLUSTER_BLOCKS;
    static constexpr int QUERIES = 128 / PARTS;
    static constexpr int WIDTH = (HEAD_SIZE + SLAB * PARTS - 1) / (SLAB * PARTS) * SLAB * PARTS;
    static constexpr int KEYS = WIDTH <= 128 ? 128 : WIDTH <= 256 ? 64 : 32;
    static constexpr int PAGES = KEYS / PAGE;
    static constexpr bool QUERIES_IN_REGISTERS = WIDTH <= 128;
    static constexpr int QUERY_BYTES = QUERIES_IN_REGISTERS ? 0 : 2 * QUERIES * WIDTH;
    static constexpr int BUFFER_BYTES = 2 * KEYS * WIDTH;
    // An 8-bit cache's pages are staged as they are stored, and widened from there.
    static constexpr int STAGES = WIDTH <= 128 ? 3 : 2;
    static constexpr int STAGE_BYTES = Cache::QUANTIZED ? PAGES * Cache::PAGE_BYTES : 16;
    static constexpr int CONTROL_BYTES = 512;  // the jobs and the barriers
    static constexpr int ROOM = WGMMA_SHARED_BYTES - CONTROL_BYTES - QUERY_BYTES - STAGES * STAGE_BYTES;
    static constexpr int BUFFERS = ROOM / BUFFER_BYTES < 8 ? ROOM / BUFFER_BYTES : 8;
    static constexpr int NUMBERS = 4;

    u8 tiles[BUFFERS * BUFFER_BYTES + QUERY_BYTES];  // the ring, and then any queries
    u8 staged[STAGES][STAGE_BYTES];
    Job jobs[2];
    Barrier full[BUFFERS];
    Barrier empty[BUFFERS];
    Barrier staged_full[STAGES];
    Barrier job_full[2];
    Barrier job_empty[2];
    // The numbers of jobs, as a cluster's first block passes them on. It is never more than two ahead.
    Barrier number_full[NUMBERS];
    int numbers[NUMBERS];

    DEVICE u8* buffer(int stage) { return tiles + stage * BUFFER_BYTES; }
    DEVICE u8* query_tile() { return buffer(BUFFERS); }

    DEVICE void init() {
        for (int i = 0; i < BUFFERS; i++) {
            full[i].init(1);
            empty[i].init(CLUSTER * CONSUMER_THREADS / 32);
        }
        for (int i = 0; i < STAGES; i++) staged_full[i].init(PAGES);
        for (int i = 0; i < 2; i++) {
            job_full[i].init(1);
            job_empty[i].init(CONSUMER_THREADS / 32);
        }
        for (int i = 0; i < NUMBERS; i++) number_full[i].init(1);
        fence_barrier_init();
    }
};

// The first warp takes jobs and starts copies. The other three help only to widen an 8-bit cache.
template <class Shared>
struct Loader {
    using Cache = typename Shared::Cache;
    static constexpr int CLUSTER = Shared::CLUSTER;
    static constexpr int QUERIES = Shared::QUERIES;
    static constexpr int KEYS = Shared::KEYS;
    static constexpr int PAGES = Shared::PAGES;
    static constexpr int SLABS = Shared::WIDTH / SLAB;

    Shared& shared;
    const Cache& cache;
    const int blocks;  // that have work
    Ring<Shared::BUFFERS> ring;
    Ring<Shared::STAGES> staging;  // the stage that is widened next
    Ring<Shared::NUMBERS> passed;

    static DEVICE int rank() { return blockIdx.x % CLUSTER; }
    DEVICE int clusters() const { return blocks / CLUSTER; }

    // What a job's buffer number `index` holds.
    struct Load {
        int position;
        bool values;
    };
    static DEVICE Load load_of(const Job& job, int index) {
        const bool values = (index > 0 && index % 2 == 0) || index == 2 * job.rounds - 1;
        return {job.begin + KEYS * (values ? (index - 1) / 2 : (index + 1) / 2), values};
    }

    // The number of a page's part for this plane and head. A page past the end stands for the last.
    DEVICE int part_of(const Job& job, Load load, int page) const {
        const int number = job.queries.block_table[min(load.position + page * PAGE, job.end - 1) / PAGE];
        return (2 * number + load.values) * cache.heads + job.queries.kv_head;
    }

    // A lane copies one slab of one page.
    DEVICE void copy(const TensorMap& pages, const Job& job) {
        const int page = lane() / SLABS;
        const int slab = lane() % SLABS;
        for (int index = 0; index < 2 * job.rounds; index++) {
            const Load load = load_of(job, index);
            const int3 from = {slab * SLAB, -job.shift(load.position + page * PAGE), part_of(job, load, page)};
            const u32 to = shared_address(shared.buffer(ring.stage)) + (slab * KEYS + page * PAGE) * ROW_BYTES;
            Barrier& full = shared.full[ring.stage];
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            if (lane() == 0) full.arrive_and_expect(Shared::BUFFER_BYTES);
            __syncwarp();
            if (CLUSTER == 1 && page < PAGES) tma_load(to, pages, from, full);
            if (CLUSTER > 1 && page < PAGES && lane() % CLUSTER == rank()) tma_multicast(to, pages, from, full, 0b11);
            ring.advance();
        }
    }

    // A warp stages one page of buffer `index`.
    DEVICE void stage(const Job& job, int index, int part, int stage) {
        if (lane() > 0 || warp() >= PAGES || index >= 2 * job.rounds) return;
        const u32 to = shared_address(shared.staged[stage]) + warp() * cache.PAGE_BYTES;
        shared.staged_full[stage].arrive_and_expect(cache.PAGE_BYTES);
        bulk_load(to, cache.data + (u64)part * cache.PAGE_BYTES, cache.PAGE_BYTES, shared.staged_full[stage]);
    }

    // Neighbouring threads widen neighbouring pieces of eight channels. A page's first key stands for any zeros.
    DEVICE void widen(const u8* from, u8* to, int first_shift) {
        constexpr int AT_ONCE = 4;
        constexpr int ROW_PIECES = Shared::WIDTH / 8;
        constexpr int PAGE_TURNS = PAGE * ROW_PIECES / WARPGROUP_THREADS;
        auto page = [&](int turn) { return turn / PAGE_TURNS; };
        auto number = [&](int turn) { return turn % PAGE_TURNS * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS; };
        auto key = [&](int turn) -> int { return number(turn) / ROW_PIECES; };
        auto piece = [&](int turn) -> int { return number(turn) % ROW_PIECES; };
#pragma unroll
        for (int first = 0; first < PAGES * PAGE_TURNS; first += AT_ONCE) {
            uint4 coded[AT_ONCE];
#pragma unroll
            for (int turn = first; turn < first + AT_ONCE; turn++) {
                const int place = max(key(turn) - max(first_shift + page(turn) * PAGE, 0), 0);
                const bool live = 8 * piece(turn) < Shared::HEAD_SIZE;
                coded[turn - first] = cache.load(from + page(turn) * cache.PAGE_BYTES, place, 8 * piece(turn), live);
            }
#pragma unroll
            for (int turn = first; turn < first + AT_ONCE; turn++)
                *(uint4*)(to + swizzled<KEYS>(page(turn) * PAGE + key(turn), piece(turn))) =
                    cache.pairs(coded[turn - first]);
        }
    }

    DEVICE void stage_and_widen(const Job& job) {
        constexpr int STAGES = Shared::STAGES;
        auto own_part = [&](int index) { return part_of(job, load_of(job, index), warp()); };
        for (int index = 0; index < STAGES; index++)
            stage(job, index, own_part(index), (staging.stage + index) % STAGES);
        for (int index = 0; index < 2 * job.rounds; index++) {
            const int later_part = own_part(index + STAGES);  // on its way while this buffer is widened
            const int first_shift = load_of(job, index).position + PAGE - job.end;
            shared.staged_full[staging.stage].wait(staging.parity);
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            if (first_shift + KEYS <= PAGE)  // no page is cut short, and a constant lets the compiler drop the shifts
                widen(shared.staged[staging.stage], shared.buffer(ring.stage), -KEYS);
            else
                widen(shared.staged[staging.stage], shared.buffer(ring.stage), first_shift);
            fence_async_proxy();
            sync_threads(LOADER_BARRIER, WARPGROUP_THREADS);
            if (threadIdx.x == 0) shared.full[ring.stage].arrive();
            stage(job, index + STAGES, later_part, staging.stage);
            ring.advance();
            staging.advance();
        }
    }

    // Job `number`, where each tile has `most_splits` of them. A tile with few keys leaves some without work.
    DEVICE Job job_of(const StepView& step, const Attention& attention, const PrefillTiles<CLUSTER * QUERIES>& tiles,
                      int number, int most_splits) const {
        constexpr int LEAST_ROUNDS = 4;  // of a split; merging costs about two
        if (number >= tiles.total * most_splits) return {};
        Queries queries = tiles.at(step, attention, cache, number / most_splits);
        const Seen by_any = queries.seen_by_any(attention);
        const int begin = by_any.first / PAGE * PAGE;
        const int rounds = (by_any.last - begin) / KEYS + 1;
        const int splits = max(1, min(rounds / LEAST_ROUNDS, most_splits));
        const int split = number % most_splits;
        if (split >= splits) return {};
        queries.first += rank() * QUERIES;
        queries.count = min(queries.count - rank() * QUERIES, QUERIES);  // none, or fewer, in an empty half
        const int skipped = rounds * split / splits;
        const int own = rounds * (split + 1) / splits - skipped;
        return {queries, queries.seen_by_all(attention), begin + skipped * KEYS, by_any.last + 1, own, splits, split};
    }

    // A cluster's first job has its own number. Where tiles are fewer than clusters, it has no other, and tiles may be
    // split. Otherwise the first counter deals out the rest to one thread, and wraps to zero as they end.
    DEVICE int next_number(const Attention& attention, int tiles) {
        if (tiles <= clusters()) return clusters();
        int& number = shared.numbers[passed.stage];
        Barrier& full = shared.number_full[passed.stage];
        if (rank() == 0) {
            number = clusters() + atomicInc(attention.counters, tiles - 1);
            if (CLUSTER > 1) store_in_block(1, number, number, full);
        } else {
            full.arrive_and_expect(sizeof(number));
            full.wait(passed.parity);
        }
        passed.advance();
        return number;
    }

    DEVICE void run(const TensorMap& pages, const StepView& step, const Attention& attention) {
        constexpr int MOST_SPLITS = 8;  // one block merges them all
        const PrefillTiles<CLUSTER * QUERIES> tiles(step, attention, cache.heads);
        const int most_splits = max(1, min(clusters() / max(tiles.total, 1), MOST_SPLITS));
        Ring<2> slot;
        for (int number = blockIdx.x / CLUSTER;; slot.advance()) {
            Job& job = shared.jobs[slot.stage];
            if (warp() == 0) {
                const Job taken = job_of(step, attention, tiles, number, most_splits);
                shared.job_empty[slot.stage].wait(slot.parity ^ 1);
                if (lane() == 0) {
                    job = taken;
                    shared.job_full[slot.stage].arrive();
                }
            }
            sync_threads(LOADER_BARRIER, cache.QUANTIZED ? WARPGROUP_THREADS : 32);
            pdl_wait();
            pdl_launch_dependents();
            if (!job.rounds) return;
            if constexpr (Cache::QUANTIZED)
                stage_and_widen(job);
            else
                copy(pages, job);
            if (threadIdx.x == 0) number = next_number(attention, tiles.total);
            number = __shfl_sync(FULL_MASK, number, 0);
        }
    }
};

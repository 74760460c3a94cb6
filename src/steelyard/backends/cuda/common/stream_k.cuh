// Stream-K: how a matmul's pieces of output are shared among a fixed number of workers, each a block or a cluster.
//
// Workers take whole pieces in rounds. Those of the last round would leave workers idle, so their steps along the
// width are laid end to end and cut evenly. One of a piece's workers finishes it: the others hand their sums over,
// and it adds them in a fixed order.
#pragma once
#include "common/primitives.cuh"

struct Work {
    int piece;
    int first, end;  // steps
};

// The workers that have parts of one piece.
struct Team {
    int first, size;
    int finisher;
};

struct StreamK {
    int worker, workers, steps;
    int whole;     // pieces that are not cut
    int sharers;   // workers that take part in the last round
    bool aligned;  // cuts fall alike in every piece
    int shared_steps;
    int next_whole, position, stop;

    // A piece is cut `most_cuts` ways at most. Cuts fall alike in every piece if that keeps `enough` workers busy.
    DEVICE StreamK(int worker, int workers, int pieces, int steps, int most_cuts, int enough)
        : worker(worker), workers(workers), steps(steps), next_whole(worker) {
        const int rest = pieces % workers;
        const int cuts = min(workers / max(rest, 1), most_cuts);
        whole = pieces - rest;
        aligned = cuts == most_cuts || rest * cuts >= enough;
        sharers = aligned ? rest * cuts : workers;
        shared_steps = rest * steps;
        position = start_of(worker);
        stop = start_of(worker + 1);
    }
    DEVICE int start_of(int other) const { return other < sharers ? other * shared_steps / sharers : shared_steps; }

    DEVICE bool next(Work& work) {
        if (next_whole < whole) {
            work = {next_whole, 0, steps};
            next_whole += workers;
            return true;
        }
        if (position >= stop) return false;
        const int first = position % steps;
        work = {whole + position / steps, first, min(steps, first + stop - position)};
        position += work.end - work.first;
        return true;
    }

    // If all of a piece's workers end together, they share the finishing out by `part`. Otherwise the first finishes,
    // since the others began with this piece and it ends with it.
    DEVICE Team team(const Work& work, int part) const {
        auto worker_before = [&](int step) { return (step * sharers - 1) / shared_steps; };
        const int start = (work.piece - whole) * steps;
        const int first = worker_before(start + 1);
        const int size = worker_before(start + steps) - first + 1;
        return {first, size, first + (aligned ? part % size : 0)};
    }
};

// A flag holds this from when a warp's sums are written until they are read. Cleared or poisoned scratch does not.
constexpr u32 SUMS_READY = 0x5ead1a7e;

// Where warps hand sums over. A worker does so once at most, before it waits for any other. Workers are numbered from
// the grid's last block, so that blocks start in the order in which they are waited for.
template <int TILES, int COUNT>
struct Handover {
    static constexpr int VECTORS = TILES * COUNT / 4;
    using Sums = float[TILES][COUNT];

    float4* sums;  // [slot][vector][lane]
    u32* flags;    // [slot]
    int slot;      // of this warp in the first worker
    int stride;    // from it to the same warp of the next worker

    DEVICE float4* place(int worker) const { return sums + (slot + worker * stride) * VECTORS * 32 + lane(); }

    DEVICE void give(const Sums& mine, int worker) const {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const float* four = &mine[4 * i / COUNT][4 * i % COUNT];
            __stcg(place(worker) + 32 * i, float4{four[0], four[1], four[2], four[3]});
        }
        __syncwarp();
        if (lane() == 0)
            asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(flags + slot + worker * stride), "r"(SUMS_READY)
                         : "memory");
    }

    // A team has at most 32 workers, so a lane watches for each.
    DEVICE void take(Sums& mine, const Team& team) const {
        auto other = [&](int i) { return team.first + i + (team.first + i >= team.finisher); };
        if (lane() < team.size - 1) {
            u32* flag = flags + slot + other(lane()) * stride;
            u32 seen;
            do {
                asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
            } while (seen != SUMS_READY);
            *flag = 0;
        }
        __syncwarp();
#pragma unroll(VECTORS <= 8 ? 3 : VECTORS <= 16 ? 2 : 1)
        for (int helper = 0; helper < team.size - 1; helper++) {
#pragma unroll
            for (int i = 0; i < VECTORS; i++) {
                const float4 theirs = __ldcg(place(other(helper)) + 32 * i);
                float* four = &mine[4 * i / COUNT][4 * i % COUNT];
                four[0] += theirs.x;
                four[1] += theirs.y;
                four[2] += theirs.z;
                four[3] += theirs.w;
            }
        }
    }
};

// Stream-K: how a matmul's pieces of output are shared among a fixed number of workers, each a block or a cluster.
//
// Workers take whole pieces in rounds. Those of the last round would leave workers idle, so their steps along the
// width are laid end to end and cut evenly. The worker with a piece's first step finishes it: the others hand their
// sums over, and it adds them in a fixed order.
#pragma once
#include "common/hopper.cuh"

struct Work {
    int piece;
    int first, end;  // steps
};

struct StreamK {
    int worker, workers, steps;
    int whole;    // pieces that are not cut
    int sharers;  // workers that take part in the last round
    int shared_steps;
    int next_whole, position, stop;

    // A piece is cut `most_cuts` ways at most. Cuts fall alike in every piece if that keeps `enough` workers busy.
    DEVICE StreamK(int worker, int workers, int pieces, int steps, int most_cuts, int enough)
        : worker(worker), workers(workers), steps(steps), next_whole(worker) {
        const int rest = pieces % workers;
        const int cuts = min(workers / max(rest, 1), most_cuts);
        whole = pieces - rest;
        sharers = cuts == most_cuts || rest * cuts >= enough ? rest * cuts : workers;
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

    // How many of the workers after this one have the rest of a piece that it began.
    DEVICE int helpers(const Work& work) const {
        const int last_step = (work.piece - whole + 1) * steps - 1;
        return ((last_step + 1) * sharers - 1) / shared_steps - worker;
    }
};

// A flag holds this from when a warp's sums are written until they are read. Cleared or poisoned scratch does not.
constexpr u32 SUMS_READY = 0x5ead1a7e;

// Where warps hand sums over. A worker does so once at most, before it waits for any other. Workers are numbered from
// the grid's last block, so that one waits only for blocks that started before it.
template <int TILES, int COUNT>
struct Handover {
    static constexpr int VECTORS = TILES * COUNT / 4;
    using Sums = float[TILES][COUNT];

    float4* sums;  // [slot][vector][lane]
    u32* flags;    // [slot]
    int slot;      // of this warp
    int stride;    // from it to the same warp of the next worker

    DEVICE float4* place(int of_slot) const { return sums + of_slot * VECTORS * 32 + lane(); }

    DEVICE void give(const Sums& mine) const {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const float* four = &mine[4 * i / COUNT][4 * i % COUNT];
            __stcg(place(slot) + 32 * i, float4{four[0], four[1], four[2], four[3]});
        }
        __syncwarp();
        if (lane() == 0) asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(flags + slot), "r"(SUMS_READY) : "memory");
    }

    // There are at most 32 helpers, so a lane watches for each.
    DEVICE void take(Sums& mine, int helpers) const {
        if (lane() < helpers) {
            u32* flag = flags + slot + (lane() + 1) * stride;
            u32 seen;
            const u32 began = Barrier::coarse_time();
            do {
                asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
                if (Barrier::coarse_time() - began > 1) fault();
            } while (seen != SUMS_READY);
            *flag = 0;
        }
        __syncwarp();
#pragma unroll(VECTORS <= 8 ? 3 : 1)
        for (int helper = 1; helper <= helpers; helper++) {
#pragma unroll
            for (int i = 0; i < VECTORS; i++) {
                const float4 theirs = __ldcg(place(slot + helper * stride) + 32 * i);
                float* four = &mine[4 * i / COUNT][4 * i % COUNT];
                four[0] += theirs.x;
                four[1] += theirs.y;
                four[2] += theirs.z;
                four[3] += theirs.w;
            }
        }
    }
};

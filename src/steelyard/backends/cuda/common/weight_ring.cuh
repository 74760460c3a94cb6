// Rings of weights in shared memory. Each team of warps has one, and a thread that fills it through TMA.
//
// A slab is the 16 rows of a tensor-core instruction by one stride for each warp of a team. Its size depends on its
// format, so slabs lie end to end, and only their barriers have fixed slots. Teams take a block's slabs in turn.
#pragma once
#include "common/hopper.cuh"
#include "formats/layout.cuh"

constexpr int TEAMS = MATVEC_WARPS / TEAM_WARPS;

// Stands in for a `Cell`, and calls move(offset, from, bytes) for each plane's part of some blocks of a group of rows.
template <class Move>
struct GroupPlanes {
    Move move;
    const u8* plane;
    u32 count, index;  // as in a `Cell`
    u32 cells;         // that are moved
    u32 offset = 0;

    template <int COPIES, class Field>
    DEVICE void field(Field&) {
        constexpr int CELL = COPIES * sizeof(Field);
        static_assert(ROW_GROUP * CELL % 16 == 0);
        move(offset, plane + (u64)index * CELL, cells * CELL);
        offset += TEAM_WARPS * ROW_GROUP * CELL;
        plane += (u64)count * CELL;
    }
};

// Weights are read once a step, so they leave L2 to the code, the cache and the activations.
DEVICE void prefetch_weight_bytes(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
                 "l"(EVICT_FIRST));
}

struct LoadShared {
    template <class Field>
    DEVICE void operator()(Field& v, const u8* from) const {
        v = *(const Field*)__cvta_shared_to_generic(shared_address(from));
    }
};

// Eight rows of a slab. They lie in shared memory as a matrix of their own, so the format's `visit` reads them.
template <class F>
struct HalfSlab {
    static constexpr bool FLOATS = F::BLOCK == 32;
    static constexpr int COLUMNS = TEAM_WARPS * F::STRIDE;
    static constexpr int PITCH = COLUMNS + (FLOATS ? 32 : 0);  // the padding spreads the rows over the banks
    using Unit = typename F::Raw[F::STRIDE / F::BLOCK];        // what a lane multiplies

    static constexpr DEVICE u32 row_bytes(u32 columns) {
        if constexpr (FLOATS)
            return columns * sizeof(typename F::Raw) / 8;
        else
            return columns / F::BLOCK * F::STORED_BYTES;
    }
    static constexpr int BYTES = ROW_GROUP * row_bytes(PITCH);

    // Calls move(offset in the half, from, bytes) for each run of its bytes in the matrix.
    template <class Move>
    static DEVICE void each_run(const Matrix& w, int row, int column, u32 columns, Move move) {
        if constexpr (FLOATS) {
#pragma unroll 1
            for (int i = 0; i < ROW_GROUP; i++) {
                const u8* from = w.data + (u64)min(row + i, w.rows - 1) * row_bytes(w.width) + row_bytes(column);
                move(i * row_bytes(PITCH), from, row_bytes(columns));
            }
        } else {
            const u32 across = (u32)w.width / F::BLOCK;
            const u32 index = row * across + (u32)column / F::BLOCK * ROW_GROUP;
            typename F::Raw unused;
            F::fields(unused, GroupPlanes<Move>{move, w.data, w.rows * across, index, columns / F::BLOCK * ROW_GROUP});
        }
    }
    static DEVICE void read(Unit& unit, u32 from) {
        const Matrix w = {(u8*)__cvta_shared_to_generic(from), ROW_GROUP, PITCH};
        const int column = warp() % TEAM_WARPS * F::STRIDE;
#pragma unroll
        for (int block = 0; block < F::STRIDE / F::BLOCK; block++)
            F::template visit<LoadShared>(unit[block], w, quad(), column + block * F::BLOCK);
    }
};

struct RingSlots {
    static constexpr int COUNT = 8;

    Barrier full[COUNT], empty[COUNT];
    u32 places[COUNT];
};

// A thread's walk through its team's ring. A place is a number of laps, times LAP, plus an offset.
struct WeightRing {
    static constexpr u32 LAP = 1 << 18;

    RingSlots* slots;
    u32 start;  // a shared address
    u32 size;
    int team;
    int ahead;      // of the team's next slab, from the first of the present rows
    u32 place = 0;  // of that slab, unless it must go round
    u32 slab = 0;   // the number of the team's before it
    u32 freed = 0;  // how many of those the producer has seen to be read

    // All of a block's threads call this together. The rings lie one after another from `memory` on.
    DEVICE WeightRing(u8* memory, u32 size, int team) : size(size), team(team), ahead(team) {
        __shared__ RingSlots all[TEAMS];
        // A warp would initialize its lanes' barriers one after another, so all the warps share them out.
        if (lane() == 0) {
            for (int i = warp(); i < TEAMS * RingSlots::COUNT; i += MATVEC_WARPS + TEAMS) {
                all[i / RingSlots::COUNT].full[i % RingSlots::COUNT].init(1);
                all[i / RingSlots::COUNT].empty[i % RingSlots::COUNT].init(TEAM_WARPS);
            }
            fence_barrier_init();
        }
        __syncthreads();
        // Through shuffles, or the compiler would work the addresses out again at each use, from a slow register.
        slots = (RingSlots*)__cvta_shared_to_generic(__shfl_sync(FULL_MASK, shared_address(all + team), 0));
        start = __shfl_sync(FULL_MASK, shared_address(memory + team * size), 0);
    }

    static DEVICE void wait(Barrier* barriers, u32 slab) {
        barriers[slab % RingSlots::COUNT].wait(slab / RingSlots::COUNT % 2);
    }

    // Calls body(shared address, first column) for each of the team's slabs of the next 16 rows.
    template <class F, class Body>
    DEVICE void each_slab(int width, Body body) {
        constexpr u32 BYTES = 2 * HalfSlab<F>::BYTES;
        const int slabs = (u32)(width + HalfSlab<F>::COLUMNS - 1) / HalfSlab<F>::COLUMNS;
#pragma unroll 1
        for (; ahead < slabs; ahead += TEAMS) {
            if (place % LAP + BYTES > size) place += LAP - place % LAP;
            body(start + place % LAP, ahead * HalfSlab<F>::COLUMNS);
            place += BYTES;
            slab++;
        }
        ahead -= slabs;
    }

    // Whether the oldest slab that may be unread lies where the next one is to go, or has its slot.
    DEVICE bool lacks_room(u32 bytes) const {
        if (freed == slab) return false;
        return slab - freed == RingSlots::COUNT || slots->places[freed % RingSlots::COUNT] + LAP < place + bytes;
    }

    // Waits for the block's slab that comes so many before the team's next.
    DEVICE void wait_for_earlier(int distance) {
        const int earlier = slab * TEAMS + team - distance;
        if (earlier >= 0) wait(slots[earlier % TEAMS - team].full, earlier / TEAMS);
    }

    // Waits until the block has few enough slabs in flight. More than keep memory busy would only queue, and the
    // consumers' own loads behind them.
    template <int BYTES>
    DEVICE void wait_for_turn() {
        constexpr int MOST_BYTES = 40 * 1024;
        wait_for_earlier(TEAMS + 1);  // which keeps the teams in step, so that none misses a phase of another's barrier
        wait_for_earlier(TEAMS * BYTES <= MOST_BYTES ? TEAMS : TEAMS - 1);
    }

    // For the producer: copies the next 16 rows, whose halves begin at these.
    template <class F>
    DEVICE void fetch(const Matrix& upper, int upper_row, const Matrix& lower, int lower_row) {
        using Half = HalfSlab<F>;
        each_slab<F>(upper.width, [&](u32 to, int column) {
            const u32 columns = min(upper.width - column, Half::COLUMNS);
            while (lacks_room(2 * Half::BYTES)) wait(slots->empty, freed++);
            Barrier& full = slots->full[slab % RingSlots::COUNT];
            slots->places[slab % RingSlots::COUNT] = place;
            full.arrive_and_expect(2 * ROW_GROUP * Half::row_bytes(columns));
            wait_for_turn<2 * Half::BYTES>();
            auto copy = [&](u32 half, const Matrix& w, int row) {
                Half::each_run(w, row, column, columns, [&](u32 offset, const u8* from, u32 bytes) {
                    bulk_load(half + offset, from, bytes, full, EVICT_FIRST);
                });
            };
            copy(to, upper, upper_row);
            copy(to + Half::BYTES, lower, lower_row);
        });
    }

    // For a consumer warp: calls multiply(upper, lower, column) for each of its strides of the next 16 rows.
    template <class F, class Multiply>
    DEVICE void each_unit(int width, Multiply multiply) {
        using Half = HalfSlab<F>;
        each_slab<F>(width, [&](u32 from, int first_column) {
            const int column = first_column + warp() % TEAM_WARPS * F::STRIDE;
            wait(slots->full, slab);
            if (column < width) {
                typename Half::Unit upper, lower;
                Half::read(upper, from);
                Half::read(lower, from + Half::BYTES);
                multiply(upper, lower, column);
            }
            __syncwarp();
            slots->empty[slab % RingSlots::COUNT].arrive_if(lane() == 0);
        });
    }
};

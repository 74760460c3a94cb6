// A warp's own ring of weights in shared memory, which holds more bytes in flight than registers can.
#pragma once
#include "common/hopper.cuh"
#include "formats/layout.cuh"

// Weights are read once a step, so they are the first to leave L2.
DEVICE void copy_weight_bytes(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "l"(EVICT_FIRST)
                 : "memory");
}

// Stands in for a `Cell`, and starts a warp's copy of each plane's part of a group of rows at one column.
struct WarpCopy {
    u8* to;
    const u8* plane;
    u32 count, index;

    DEVICE WarpCopy(u8* to, const Matrix& w, int block_size, int row, int column) : to(to), plane(w.data) {
        const u32 blocks = (u32)w.width / block_size;
        count = w.rows * blocks;
        index = row * blocks + (u32)column / block_size * ROW_GROUP;
    }
    template <int COPIES, class Field>
    DEVICE void field(Field&) {
        constexpr int CELL = COPIES * sizeof(Field);
        constexpr int LANES = ROW_GROUP * CELL / 16;
        static_assert(1 <= LANES && LANES <= 32);
        if (lane() < LANES) copy_weight_bytes(to + 16 * lane(), plane + (u64)index * CELL + 16 * lane());
        to += ROW_GROUP * CELL;
        plane += (u64)count * CELL;
    }
};

// One stride of a group of rows, on its way through the ring. Floats lie there as each lane needs them.
template <class F, bool FLOATS = F::BLOCK == 32>
struct RingStride {
    static constexpr int BLOCKS = F::STRIDE / F::BLOCK;
    typename F::Raw lanes[BLOCKS][32];

    struct Copy {
        DEVICE void operator()(uint4& v, const u8* from) const { cp_async_or_zero(&v, from, true); }
    };
    DEVICE void fetch(const Matrix& w, int row, int column) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            F::template visit<Copy>(lanes[block][lane()], w, min(row + quad(), w.rows - 1), column + block * F::BLOCK);
    }
    DEVICE void read(typename F::Raw (&raw)[BLOCKS]) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) raw[block] = lanes[block][lane()];
    }
};

// A quantized one lies there as a matrix of one block by one whole group of rows.
template <class F>
struct RingStride<F, false> {
    static constexpr int BLOCKS = 1;
    alignas(16) u8 bytes[ROW_GROUP * F::STORED_BYTES];

    struct Read {
        template <class Field>
        DEVICE void operator()(Field& v, const u8* from) const {
            v = *(const Field*)from;
        }
    };
    DEVICE void fetch(const Matrix& w, int row, int column) {
        typename F::Raw unused;
        F::fields(unused, WarpCopy(bytes, w, F::BLOCK, row, column));
    }
    DEVICE void read(typename F::Raw (&raw)[1]) {
        F::template visit<Read>(raw[0], Matrix{bytes, ROW_GROUP, F::BLOCK}, quad(), 0);
    }
};

// From the CPU's layout to the GPU's. A block rebuilds the stored bytes of PANEL rows by SPAN units in shared memory,
// and then repacks them as loading does. cpu/stored_bits.py describes the types that say how.
#pragma once
#include "formats/all.cuh"

// One unit of one row, in a panel of `lanes` rows.
struct DealtUnit {
    const u8* planes;  // where the unit begins in the first
    const u8* side;
    u32 pitch;  // from one plane to the next
    u32 lanes, lane;
};

template <int PLANE, int OFFSET, int BYTES, u32 FLIPPED, int ROTATION, u32 MASK>
struct Term {
    static DEVICE u32 read(const DealtUnit& unit) {
        const u8* fields = (PLANE < PLANES ? unit.planes + PLANE * unit.pitch : unit.side) + OFFSET * unit.lanes;
        const u32 field = ((const typename FieldOf<BYTES>::Type*)fields)[unit.lane] ^ FLIPPED;
        return __funnelshift_l(field, field, ROTATION) & MASK;
    }
};

template <class... Terms>
struct Word {
    static DEVICE u32 read(const DealtUnit& unit) { return (0 ^ ... ^ Terms::read(unit)); }
};

template <int UNIT_BYTES, int IN_A_PLANE, class... Words>
struct StoredBits {
    static constexpr int BYTES = UNIT_BYTES;
    static constexpr int PLANE_BYTES = IN_A_PLANE;
    static constexpr int SIDE_BYTES = BYTES - PLANES * PLANE_BYTES;
    static constexpr int SHARES = sizeof...(Words) >= 16 ? 4 : 1;  // into which the warps cut a unit
    using Piece = typename FieldOf<BYTES % 4 == 0 ? 4 : BYTES % 2 == 0 ? 2 : 1>::Type;  // which keeps units aligned

    template <int SHARE>
    static DEVICE void write_share(const DealtUnit& unit, u8* stored) {
        constexpr int COUNT = sizeof...(Words);
        u32 words[COUNT];  // all the loads come before the first store
        int index = 0;
        ((words[index] = index * SHARES / COUNT == SHARE ? Words::read(unit) : 0, index++), ...);
#pragma unroll
        for (int byte = 0; byte < BYTES; byte += sizeof(Piece)) {
            if (byte / 4 * SHARES / COUNT == SHARE) *(Piece*)(stored + byte) = words[byte / 4] >> byte % 4 * 8;
        }
    }
    template <int SHARE = 0>
    static DEVICE void write(int share, const DealtUnit& unit, u8* stored) {
        if (share == SHARE) return write_share<SHARE>(unit, stored);
        if constexpr (SHARE + 1 < SHARES) write<SHARE + 1>(share, unit, stored);
    }
};

// F repacks units of COLUMNS weights, and is void for what the GPU holds row by row. The grid is (rows, span, matrix).
template <class Bits, class F, int COLUMNS, int SPAN>
__global__ __launch_bounds__(4 * PANEL) void restore(int rows, int units, int panel,
                                                     const __grid_constant__ AllEnds ends) {
    constexpr int PITCH = (SPAN * Bits::BYTES + 3) / 4 | 1;  // in words; an odd one spreads the rows over the banks
    __shared__ u32 stored[PANEL][PITCH];
    const Ends end = ends.at[blockIdx.z];
    if (end.expert && *end.expert < 0) return;
    const int first_row = blockIdx.x * PANEL;
    const int first_unit = blockIdx.y * SPAN;
    const int span = min(SPAN, units - first_unit);

    if (const int row = first_row + lane(); row < rows) {
        const int above = row / panel * panel;
        const u32 lanes = min(panel, rows - above);
        const u32 pitch = rows * units * Bits::PLANE_BYTES;
        for (int item = warp(); item < span * Bits::SHARES; item += 4) {
            const int unit = item / Bits::SHARES;
            const u64 before = (u64)above * units + (first_unit + unit) * lanes;
            const u8* side = end.source + (u64)PLANES * pitch + before * Bits::SIDE_BYTES;
            const DealtUnit dealt = {end.source + before * Bits::PLANE_BYTES, side, pitch, lanes, (u32)(row - above)};
            Bits::write(item % Bits::SHARES, dealt, (u8*)stored[lane()] + unit * Bits::BYTES);
        }
    }
    __syncthreads();

    if constexpr (SAME<F, void>) {
        using Piece = typename Bits::Piece;
        for (int row = warp(); row < min(PANEL, rows - first_row); row += 4) {
            Piece* to = (Piece*)(end.target + ((u64)(first_row + row) * units + first_unit) * Bits::BYTES);
            for (int i = lane(); i * sizeof(Piece) < span * Bits::BYTES; i += 32)
                to[i] = ((const Piece*)stored[row])[i];
        }
    } else {
        const int row = threadIdx.x / 4;
        if (first_row + row >= rows) return;
        const Matrix w = {end.target, rows, units * COLUMNS};
        for (int block = 0; block * F::BLOCK < span * COLUMNS; block++) {
            auto raw = F::from_stored((const u8*)stored[row] + block * F::STORED_BYTES);
            F::template visit<Store>(raw, w, first_row + row, first_unit * COLUMNS + block * F::BLOCK);
        }
    }
}

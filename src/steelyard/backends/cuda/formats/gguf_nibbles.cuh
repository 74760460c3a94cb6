// Q4_0, Q4_1, Q5_0 and Q5_1. Stored, for each 32 weights: a half scale, (a half to add,) (32 fifth bits,) then 16 bytes
// with weights i and i + 16 in byte i.
//
// Such blocks are too short for wide loads, so each matrix is split into what a packed format has: its codes, in cells
// of CHUNKS chunks, then a table of its scales, and then one of its offsets.
#pragma once
#include "formats/packed.cuh"

template <int BITS, class Tables, int CHUNKS>
struct Nibbles : Packed<IntegerCodes<BITS, 32 * CHUNKS>, Tables, 32> {
    using Split = Packed<IntegerCodes<BITS, 32 * CHUNKS>, Tables, 32>;
    using Raw = typename Split::Raw;
    static constexpr int HEAD_BYTES = Tables::HAS_OFFSETS ? 4 : 2;
    static constexpr int CHUNK_BYTES = HEAD_BYTES + 4 * BITS;
    static constexpr int STORED_BYTES = CHUNKS * CHUNK_BYTES;

    static DEVICE Matrix with_tables(Matrix w) {
        w.across = w.width / 32;
        w.row_shift = 0;
        w.column_shift = 5;
        w.scales.data = w.data + (u64)(w.rows * w.across) * 4 * BITS;
        w.offsets.data = w.scales.data + (u64)(w.rows * w.across) * 2;
        return w;
    }
    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& all, int row, int column) {
        const Matrix w = with_tables(all);
        Split::template visit<Move>(raw, w, row, column);
        if constexpr (SAME<Move, Store>) {
            const int first = row * w.across + column / 32;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                ((u16*)w.scales.data)[first + chunk] = raw.groups.scales.at(chunk);
                if constexpr (Tables::HAS_OFFSETS) ((u16*)w.offsets.data)[first + chunk] = raw.groups.offsets.at(chunk);
            }
        }
    }
    static DEVICE Raw from_stored(const u8* blocks) {
        Raw raw = {};
        raw.codes.put([&](int column) {
            const u8* codes = blocks + column / 32 * CHUNK_BYTES + HEAD_BYTES;
            const u32 nibble = codes[4 * (BITS - 4) + column % 16] >> column % 32 / 16 * 4 & 15;
            return BITS == 4 ? nibble : nibble | stored_field<1>(codes, column % 32) << 4;
        });
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const u8* head = blocks + chunk * CHUNK_BYTES;
            raw.groups.scales.words[chunk / 2] |= (u32)stored_half(head) << chunk % 2 * 16;
            if constexpr (Tables::HAS_OFFSETS)
                raw.groups.offsets.words[chunk / 2] |= (u32)stored_half(head + 2) << chunk % 2 * 16;
        }
        return raw;
    }
};

template <int BITS, class Tables, int CHUNKS>
struct Gemv<Nibbles<BITS, Tables, CHUNKS>> : Gemv<typename Nibbles<BITS, Tables, CHUNKS>::Split> {
    using F = Nibbles<BITS, Tables, CHUNKS>;

    template <class Move>
    static DEVICE void visit(typename Gemv::Raw& raw, const Matrix& w, int row, int column) {
        Gemv<typename F::Split>::template visit<Move>(raw, F::with_tables(w), row, column);
    }
};

template <int CHUNKS>
using Q4_0 = Nibbles<4, Symmetric<Fp16, 8>, CHUNKS>;
template <int CHUNKS>
using Q5_0 = Nibbles<5, Symmetric<Fp16, 16>, CHUNKS>;
template <int CHUNKS>
using Q4_1 = Nibbles<4, Affine<Fp16, Fp16>, CHUNKS>;
template <int CHUNKS>
using Q5_1 = Nibbles<5, Affine<Fp16, Fp16>, CHUNKS>;

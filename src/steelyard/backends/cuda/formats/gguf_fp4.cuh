// GGUF's MXFP4 and NVFP4. Their stored blocks are short, so a cell joins CHUNKS chunks of them and loads are wide.
#pragma once
#include "formats/e2m1.cuh"
#include "formats/gemv.cuh"

// What the two share. F supplies `scale`, as a float, and `scales`, of two neighbouring chunks as a pair of halves.
template <class F, int CHUNKS>
struct Fp4Cells : Quantized<F> {
    static constexpr int BLOCK = 32 * CHUNKS;
    static constexpr int STRIDE = CHUNKS == 1 ? 128 : 256;

    template <class Raw>
    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        return E2M1::scaled<Fp16>(raw.codes[chunk], broadcast_half(F::scales(raw, chunk / 2), chunk % 2));
    }
    template <class Raw>
    static DEVICE Vec8 values(const Raw& raw, int chunk) {
        return E2M1::values(raw.codes[chunk], F::scale(raw, chunk));
    }
};

// Stored, for each chunk: an E8M0 scale, then 16 bytes with weights i and i + 16 in byte i.
template <int CHUNKS>
struct MXFP4 : Fp4Cells<MXFP4<CHUNKS>, CHUNKS> {
    static constexpr int STORED_BYTES = 17 * CHUNKS;
    struct Raw {
        LaneWords<CHUNKS> codes;
        ByteField<CHUNKS> exponents;
    };

    template <class C>
    static DEVICE void fields(Raw& raw, C cell) {
        raw.codes.fields(cell);
        cell.template field<1>(raw.exponents.bits);
    }
    static DEVICE Raw from_stored(const u8* blocks) {
        Raw raw = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const u8* block = blocks + 17 * chunk;
            raw.exponents.put(chunk, block[0]);
            for (int i = 0; i < 8; i++)
                E2M1::put(raw.codes[chunk], i, block[1 + quad_lane() % 2 * 8 + i] >> quad_lane() / 2 * 4);
        }
        return raw;
    }
    static DEVICE float scale(const Raw& raw, int chunk) { return e8m0_value(raw.exponents.word_of(chunk), chunk % 4); }
    static DEVICE u32 scales(const Raw& raw, int which) {
        return Fp16::pack(scale(raw, 2 * which), scale(raw, 2 * which + 1));
    }
    // A power of two is exact in BF16 too, so there is no need to go through float32.
    template <class T>
    static DEVICE uint4 decode(const Raw& raw, int chunk) {
        if (SAME<T, Fp16>) return MXFP4::halves(raw, chunk);
        return E2M1::scaled<T>(raw.codes[chunk], broadcast_half(__float_as_uint(scale(raw, chunk)), 1));
    }
};

// Stored, for each two chunks: an E4M3 scale for each 16 weights, then for each 16 weights 8 bytes with weights i and
// i + 8 in byte i. Here each half of a quad gets the scales that it uses. If SCALED, the matrix has a float32 one too.
template <int CHUNKS, bool SCALED = false>
struct NVFP4 : Fp4Cells<NVFP4<CHUNKS, SCALED>, CHUNKS> {
    static constexpr int STORED_BYTES = 18 * CHUNKS;
    struct Raw {
        LaneWords<CHUNKS> codes;
        ByteField<CHUNKS> scales;
        float whole;
    };

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        Cell<Move> cell(w, NVFP4::BLOCK, row, min(column, w.width - NVFP4::BLOCK));
        raw.codes.fields(cell);
        cell.template field<2>(raw.scales.bits);
        raw.whole = SCALED ? __ldg((const float*)w.scales.data) : 1;
    }
    static DEVICE Raw from_stored(const u8* blocks) {
        Raw raw = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const u8* block = blocks + chunk / 2 * 36;
            const int run = chunk % 2 * 2 + quad_lane() / 2;
            raw.scales.put(chunk, block[run] == 0x7f ? 0 : block[run] & 0x7f);  // as in ggml, NaN is 0 and signs go
            for (int i = 0; i < 8; i++) E2M1::put(raw.codes[chunk], i, block[4 + 8 * run + i] >> quad_lane() % 2 * 4);
        }
        return raw;
    }
    static DEVICE u32 stored_scales(const Raw& raw, int which) {
        return unsigned_e4m3_pair(raw.scales.word_of(2 * which), which % 2);
    }
    static DEVICE float scale(const Raw& raw, int chunk) {
        return Fp16::widen(stored_scales(raw, chunk / 2) >> chunk % 2 * 16) * (E4M3_UNIT * raw.whole);
    }
    static DEVICE u32 scales(const Raw& raw, int which) {
        return hmul2(stored_scales(raw, which), broadcast_half(Fp16::narrow(E4M3_UNIT * raw.whole), 0));
    }
};
template <int CHUNKS>
using SCALED_NVFP4 = NVFP4<CHUNKS, true>;

// For one token, of a matrix whose cells have two chunks or more. A lane scales the sums of two chunks, so it loads the
// scales of those alone: two bytes for each run in a chunk.
template <int CHUNKS, int RUNS_IN_CHUNK>
struct Fp4Gemv {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int RUNS = RUNS_IN_CHUNK;
    static constexpr bool HAS_MINIMA = false;
    static constexpr float EVEN_UNIT = E2M1::UNIT;
    static constexpr float ODD_UNIT = E2M1::UNIT;
    static constexpr int CELL = 32 * CHUNKS;
    struct Raw {
        LaneWords<CHUNKS> cells[BLOCK / CELL];
        u16 scales[RUNS];
        float whole;
    };

    template <class Move>
    static DEVICE Cell<Move> cell_at(const Matrix& w, int row, int first, int offset) {
        return {w, CELL, row, CELL < BLOCK ? min(first + offset, w.width - CELL) : first};
    }
    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
#pragma unroll
        for (int i = 0; i < BLOCK / CELL; i++) {
            Cell<Move> cell = cell_at<Move>(w, row, column, i * CELL);
            raw.cells[i].fields(cell);
        }
        const Cell<Move> own = cell_at<Move>(w, row, column, 64 * quad_lane());
        const u8* plane = own.plane + (u64)own.count * (CELL / 2);
        const u8* scales = element_at(plane + 2 * quad_lane() % CHUNKS, own.index, RUNS * CHUNKS);
#pragma unroll
        for (int run = 0; run < RUNS; run++) Move()(raw.scales[run], scales + run * CHUNKS);
    }
    static DEVICE u32 codes(const Raw& raw, int chunk, int p) {
        return E2M1::masked(raw.cells[chunk / CHUNKS][chunk % CHUNKS], p);
    }
};

template <int CHUNKS>
struct Gemv<MXFP4<CHUNKS>> : Fp4Gemv<CHUNKS, 1> {
    static DEVICE ScaleAndMinimum factor(const typename Gemv::Raw& raw, int run) {
        return {e8m0_value(raw.scales[0], run), 0};
    }
};

template <int CHUNKS, bool SCALED>
struct Gemv<NVFP4<CHUNKS, SCALED>> : Fp4Gemv<CHUNKS, 2> {
    template <class Move>
    static DEVICE void visit(typename Gemv::Raw& raw, const Matrix& w, int row, int column) {
        Fp4Gemv<CHUNKS, 2>::template visit<Move>(raw, w, row, column);
        raw.whole = SCALED ? __ldg((const float*)w.scales.data) : 1;
    }
    static DEVICE ScaleAndMinimum factor(const typename Gemv::Raw& raw, int run) {
        const u32 of_both_chunks = unsigned_e4m3_pair(raw.scales[run % 2], 0);
        return {Fp16::widen(of_both_chunks >> run / 2 * 16) * (E4M3_UNIT * raw.whole), 0};
    }
};

// The codes of the packed formats: a lane's share of one block of BLOCK columns, and how it becomes pairs of halves.
//
// Each type has `visit`, which moves it, and `pair`, which gives pair p of a chunk less a zero point and divided by
// UNIT. Those that loading rearranges have `put`, which takes a function from a column of the block to its code.
#pragma once
#include "formats/e2m1.cuh"
#include "formats/layout.cuh"

// A byte for each code. They stay row-major, which is how TMA and cuBLAS want FP8.

struct UnsignedBytes {
    static constexpr float UNIT = 1;
    static DEVICE u32 pair(u32 bytes, int i, u32 zero) { return byte_pair(bytes, i, zero); }
};

struct SignedBytes {
    static constexpr float UNIT = 1;
    static DEVICE u32 pair(u32 bytes, int i, u32) { return byte_pair(bytes ^ 0x80808080, i, 128); }
};

// The unit keeps a small matrix's scale among F16's normal numbers.
struct E4M3Bytes {
    static constexpr float UNIT = E4M3_UNIT;
    static DEVICE u32 pair(u32 bytes, int i, u32) {
#if HAS_PDL  // every such card converts FP8 too
        u32 values;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(values) : "h"((u16)(bytes >> 16 * i)));
        return hmul2(values, 0x1c00 * BOTH);  // over 256, which is exact
#else
        // Under a half's sign, a code's other bits make a 256th of its value.
        const u32 high = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        return masked_or(high, 0x8000 * BOTH, high >> 1 & 0x3f80 * BOTH);
#endif
    }
};

template <class Bytes, int COLUMNS>
struct ByteCodes {
    static constexpr int BITS = 8;
    static constexpr int BLOCK = COLUMNS;
    static constexpr float UNIT = Bytes::UNIT;
    using Chunk = ByteCodes<Bytes, 32>;
    uint2 chunks[BLOCK / 32];

    template <class Move>
    DEVICE void visit(const Matrix& w, int row, int column) {
        u8* first = w.data + (u64)row * w.width + column + 8 * quad_lane();
#pragma unroll
        for (int chunk = 0; chunk < BLOCK / 32; chunk++) Move()(chunks[chunk], first + 32 * chunk);
    }
    template <class Move>
    static DEVICE void visit_chunk(Chunk& chunk, const Matrix& w, int row, int column) {
        chunk.template visit<Move>(w, row, column);
    }
    template <class CodeAt>
    DEVICE void put(CodeAt code_at) {
#pragma unroll
        for (int i = 0; i < BLOCK / 4; i++)
            ((u32*)chunks)[i / 4] |= code_at(i / 8 * 32 + 8 * quad_lane() + i % 8) << i % 4 * 8;
    }
    DEVICE u32 pair(int chunk, int p, u32 zero) const { return Bytes::pair(word(chunks[chunk], p / 2), p % 2, zero); }
};

// The same bytes in loads of twice the size: of each 64 columns, lane t has 16t to 16t + 15.
template <class Bytes, int COLUMNS>
struct PairedByteCodes : ByteCodes<Bytes, COLUMNS> {
    template <class Move>
    DEVICE void visit(const Matrix& w, int row, int column) {
        u8* first = w.data + (u64)row * w.width + column + 16 * quad_lane();
#pragma unroll
        for (int i = 0; i < COLUMNS / 64; i++) {
            uint4 both;
            Move()(both, first + 64 * i);
            this->chunks[2 * i] = {both.x, both.y};
            this->chunks[2 * i + 1] = {both.z, both.w};
        }
    }
};

// BITS bits of each code of a block, as a field of layout.cuh's cells. A lane's weights 2p and 2p + 1 of a chunk have
// nibble p of each half of a word, and neighbouring chunks share out a nibble's bits. Where a lane has less than a
// word, neighbouring lanes do so too.
template <int BITS, int BLOCK>
struct BitPlane {
    static constexpr int CHUNKS = BLOCK / 32;
    static constexpr int SHARERS = CHUNKS * BITS < 4 ? 4 / (CHUNKS * BITS) : 1;
    LaneWords<SHARERS * CHUNKS * BITS / 4> words;

    template <class Cell>
    DEVICE void fields(Cell& cell) {
#pragma unroll
        for (auto& part : words.parts) cell.template field<4 / SHARERS>(part);
    }
    template <class CodeAt>
    DEVICE void put(CodeAt code_at, int lowest_bit) {
#pragma unroll
        for (int slot = 0; slot < SHARERS * CHUNKS; slot++) {
            const int owner = (quad_lane() & -SHARERS) + slot / CHUNKS;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const u32 bits = code_at(slot % CHUNKS * 32 + 8 * owner + i) >> lowest_bit & ((1 << BITS) - 1);
                words[slot * BITS / 4] |= bits << (slot * BITS % 4 + i / 2 * 4 + i % 2 * 16);
            }
        }
    }
    // A chunk's word, shifted so that its first weight's bits begin at bit `to`.
    DEVICE u32 shifted(int chunk, int to) const {
        const u32 own = words[chunk * BITS / 4] >> quad_lane() % SHARERS * CHUNKS * BITS;
        const int shift = chunk * BITS % 4 - to;
        return shift < 0 ? own << -shift : own >> shift;
    }
};

// Unsigned integers of 2 to 6 bits: a plane with two or four bits of each, and one with the rest.
template <int WIDTH, int COLUMNS>
struct IntegerCodes {
    static constexpr int BITS = WIDTH;
    static constexpr int BLOCK = COLUMNS;
    static constexpr int LOW = BITS < 4 ? 2 : 4;
    static constexpr int HIGH = BITS - LOW;
    static constexpr float UNIT = 1;
    // What `masked` divides an even pair by, and an odd one.
    static constexpr float EVEN_UNIT = 0x1p24f;
    static constexpr float ODD_UNIT = 0x1p20f;
    using Chunk = IntegerCodes<BITS, 32>;
    BitPlane<LOW, BLOCK> low;
    BitPlane<HIGH ? HIGH : 1, BLOCK> high;

    template <class Move>
    DEVICE void visit(const Matrix& w, int row, int column) {
        Cell<Move> cell(w, BLOCK, row, column);
        low.fields(cell);
        if constexpr (HIGH > 0) high.fields(cell);
    }
    // Moves one chunk of a block alone.
    template <class Move>
    static DEVICE void visit_chunk(Chunk& chunk, const Matrix& w, int row, int column) {
        static_assert(BITS == 4, "only then is a lane's chunk one word");
        constexpr int PART = sizeof(low.words.parts[0]);
        const Cell<Move> cell(w, BLOCK, row, column);
        const int word = column % BLOCK / 32;
        const u64 parts_before = 4 * ((u64)(word / 4) * cell.count + cell.index) + quad_lane();
        Move()(chunk.low.words[0], w.data + parts_before * PART + word % 4 * 4);
    }
    template <class CodeAt>
    DEVICE void put(CodeAt code_at) {
        low.put(code_at, 0);
        if constexpr (HIGH > 0) high.put(code_at, LOW);
    }
    // Pair p in the mantissas of `base`. An odd one is four bits up, so one shift serves two pairs.
    DEVICE u32 masked(int chunk, int p, u32 base = 0) const {
        const int down = p / 2 * 8;
        const auto mask = [&](int count, int first) { return (((1 << count) - 1) << (first + p % 2 * 4)) * BOTH; };
        if constexpr (BITS == 3) {  // the planes fit a nibble together, so they are joined once for the whole chunk
            const u32 nibbles = select_bits(0x33333333, low.shifted(chunk, 0), high.shifted(chunk, LOW));
            return masked_or(nibbles >> down, mask(BITS, 0), base);
        }
        const u32 bits = masked_or(low.shifted(chunk, -down), mask(LOW, 0), base);
        return HIGH ? masked_or(high.shifted(chunk, LOW - down), mask(HIGH, LOW), bits) : bits;
    }
    DEVICE u32 pair(int chunk, int p, u32 zero) const {
        const u32 base = p % 2 ? PAIR_64 : PAIR_1024;
        return hsub2(masked(chunk, p, base), base + (zero << p % 2 * 4) * BOTH);
    }
};

// E2M1, with a word for each chunk.
template <int COLUMNS>
struct Fp4Codes {
    static constexpr int BITS = 4;
    static constexpr int BLOCK = COLUMNS;
    static constexpr float UNIT = 1;
    static constexpr float EVEN_UNIT = E2M1::UNIT;
    static constexpr float ODD_UNIT = E2M1::UNIT;
    LaneWords<BLOCK / 32> words;

    template <class Move>
    DEVICE void visit(const Matrix& w, int row, int column) {
        Cell<Move> cell(w, BLOCK, row, column);
        words.fields(cell);
    }
    template <class CodeAt>
    DEVICE void put(CodeAt code_at) {
#pragma unroll
        for (int i = 0; i < BLOCK / 4; i++)
            E2M1::put(words[i / 8], i % 8, code_at(i / 8 * 32 + 8 * quad_lane() + i % 8));
    }
    DEVICE u32 masked(int chunk, int p) const { return E2M1::masked(words[chunk], p); }
    // The unit is not left to the scale, which it would take out of F16's range.
    DEVICE u32 pair(int chunk, int p, u32) const { return hmul2(masked(chunk, p), 0x7400 * BOTH); }
};

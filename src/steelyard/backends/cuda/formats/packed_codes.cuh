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

// Under a half's sign, a code's other bits make a 256th of its value.
struct E4M3Bytes {
    static constexpr float UNIT = E4M3_UNIT;
    static DEVICE u32 pair(u32 bytes, int i, u32) {
        const u32 high = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        return masked_or(high, 0x8000 * BOTH, high >> 1 & 0x3f80 * BOTH);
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

// BITS bits of each code of a block, as a field of layout.cuh's cells. Where that is less than a word for each lane,
// neighbouring lanes share one. A pair has the same place in both halves of a word. An odd pair is ODD bits above the
// even pair before it, so one shift serves both.
template <int BITS, int ODD, int BLOCK>
struct BitPlane {
    static constexpr int QUAD_WORDS = BLOCK * BITS / 32;
    static constexpr int SHARERS = QUAD_WORDS < 4 ? 4 / QUAD_WORDS : 1;
    static constexpr int PAIRS = BLOCK / 8;  // of one lane
    LaneWords<QUAD_WORDS * SHARERS / 4> words;

    // Counted along the low halves of the words.
    static DEVICE int position(int pair) {
        const int slot = pair / 2 * BITS;
        return slot % ODD + slot / ODD * 2 * ODD + pair % 2 * ODD;
    }
    template <class Cell>
    DEVICE void fields(Cell& cell) {
#pragma unroll
        for (auto& part : words.parts) cell.template field<4 / SHARERS>(part);
    }
    template <class CodeAt>
    DEVICE void put(CodeAt code_at, int lowest_bit) {
#pragma unroll
        for (int pair = 0; pair < SHARERS * PAIRS; pair++) {
            const int owner = (quad_lane() & -SHARERS) + pair / PAIRS;
            const int column = pair % PAIRS / 4 * 32 + 8 * owner + pair % 4 * 2;
            const u32 both = (code_at(column) | code_at(column + 1) << 16) >> lowest_bit & ((1 << BITS) - 1) * BOTH;
            words[position(pair) / 16] |= both << position(pair) % 16;
        }
    }
    // `others`, with a pair's bits added from bit `to` of each half.
    DEVICE u32 placed(int pair, int to, u32 others) const {
        const u32 own = words[position(pair) / 16] >> position(quad_lane() % SHARERS * PAIRS);
        const int shift = position(pair) % 16 - to;
        return masked_or(shift < 0 ? own << -shift : own >> shift, (((1 << BITS) - 1) << to) * BOTH, others);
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
    static constexpr float ODD_UNIT = EVEN_UNIT / (1 << LOW);
    using Chunk = IntegerCodes<BITS, 32>;
    BitPlane<LOW, LOW, BLOCK> low;
    BitPlane<HIGH ? HIGH : 1, LOW, BLOCK> high;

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
    // Pair p in the mantissas of `base`; an odd one is LOW bits up.
    DEVICE u32 masked(int chunk, int p, u32 base = 0) const {
        const int up = p % 2 * LOW;
        const u32 bits = low.placed(4 * chunk + p, up, base);
        return HIGH ? high.placed(4 * chunk + p, up + LOW, bits) : bits;
    }
    DEVICE u32 pair(int chunk, int p, u32 zero) const {
        const int up = p % 2 * LOW;
        const u32 base = PAIR_1024 - (up << 10) * BOTH;
        return hsub2(masked(chunk, p, base), base + (zero << up) * BOTH);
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

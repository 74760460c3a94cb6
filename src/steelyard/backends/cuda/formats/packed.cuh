// The quantized formats of safetensors. Each is a type of codes with a type of tables, which packed.py chooses.
#pragma once
#include "formats/gemv.cuh"
#include "formats/packed_tables.cuh"

// Field `index` of a stream of fields of BITS bits, lowest bits first.
template <int BITS>
DEVICE u32 stored_field(const u8* stream, u32 index) {
    const u8* first = stream + index * BITS / 8;
    const int shift = index * BITS % 8;
    const u32 next = 8 % BITS && shift + BITS > 8 ? first[1] : 0;
    return (first[0] | next << 8) >> shift & ((1 << BITS) - 1);
}

// GROUP columns share a scale; a larger group is given as the block.
template <class C, class T, int GROUP>
struct Packed : Quantized<Packed<C, T, GROUP>> {
    using Codes = C;
    using Tables = T;
    static constexpr int BLOCK = Codes::BLOCK;
    static constexpr int STRIDE = BLOCK > 128 ? BLOCK : 128;
    static constexpr int STORED_BYTES = BLOCK * Codes::BITS / 8;
    struct Raw {
        Codes codes;
        typename Tables::template Run<BLOCK / GROUP> groups;
    };

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        column = min(column, w.width - BLOCK);
        raw.codes.template visit<Move>(w, row, column);
        raw.groups.template load<Move>(w, row, column >> w.column_shift);
    }
    static DEVICE Raw from_stored(const u8* block) {
        Raw raw = {};
        raw.codes.put([&](int column) { return stored_field<Codes::BITS>(block, column); });
        return raw;
    }
    // That of the lane's weights in a chunk.
    static DEVICE u32 group_of(int chunk) { return GROUP < 32 ? 2 * chunk | quad_lane() / 2 : 32 * chunk / GROUP; }

    static DEVICE uint4 halves(const Raw& raw, int chunk) {
        const u32 group = group_of(chunk);
        const u32 scale = raw.groups.scales.halves(group, Codes::UNIT);
        return make_words([&](int p) {
            const u32 pair = raw.codes.pair(chunk, p, raw.groups.zero(group));
            if constexpr (Tables::HAS_OFFSETS)
                return hfma2(pair, scale, raw.groups.offsets.halves(group));
            else
                return hmul2(pair, scale);
        });
    }
    static DEVICE Vec8 values(const Raw& raw, int chunk) {
        const u32 group = group_of(chunk);
        const uint4 pairs = make_words([&](int p) { return raw.codes.pair(chunk, p, raw.groups.zero(group)); });
        Vec8 values = Vec8::unpack<Fp16>(pairs).times(Codes::UNIT * raw.groups.scales.value(group));
        if constexpr (Tables::HAS_OFFSETS) {
#pragma unroll
            for (float& value : values.at) value += raw.groups.offsets.value(group);
        }
        return values;
    }
};

// Whether a matmul, to which the order of a block's columns is nothing, can read a format as `PairedByteCodes`.
template <class F>
constexpr bool CAN_PAIR = false;
template <class Bytes, int BLOCK, class Tables, int GROUP>
constexpr bool CAN_PAIR<Packed<ByteCodes<Bytes, BLOCK>, Tables, GROUP>> = GROUP >= 64;

template <class F>
struct Paired;
template <class Bytes, int BLOCK, class Tables, int GROUP>
struct Paired<Packed<ByteCodes<Bytes, BLOCK>, Tables, GROUP>> : Packed<PairedByteCodes<Bytes, BLOCK>, Tables, GROUP> {};
template <class F>
constexpr bool IS_PAIRED = false;
template <class F>
constexpr bool IS_PAIRED<Paired<F>> = true;

// For one token. A lane scales the sums of 64 columns, so it loads the factors of those alone.
template <class Codes, class Tables, int GROUP>
struct Gemv<Packed<Codes, Tables, GROUP>> {
    static constexpr int BLOCK = 256;
    static constexpr int STRIDE = 256;
    static constexpr int GROUPS = GROUP < 64 ? 64 / GROUP : 1;
    static constexpr int RUNS = GROUP < 32 ? 2 : 1;
    static constexpr bool HAS_MINIMA = Tables::HAS_ZEROS || Tables::HAS_OFFSETS;
    static constexpr float EVEN_UNIT = Codes::EVEN_UNIT;
    static constexpr float ODD_UNIT = Codes::ODD_UNIT;
    static_assert(Codes::BLOCK >= 64);
    struct Raw {
        Codes blocks[BLOCK / Codes::BLOCK];
        typename Tables::template Run<GROUPS> groups;
    };

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        const auto within = [&](int first, int size) {
            return Codes::BLOCK < BLOCK ? min(first, w.width - size) : first;
        };
#pragma unroll
        for (int block = 0; block < BLOCK / Codes::BLOCK; block++)
            raw.blocks[block].template visit<Move>(w, row, within(column + block * Codes::BLOCK, Codes::BLOCK));
        raw.groups.template load<Move>(w, row, within(column + 64 * quad_lane(), 64) >> w.column_shift);
    }
    static DEVICE u32 codes(const Raw& raw, int chunk, int p) {
        return raw.blocks[32 * chunk / Codes::BLOCK].masked(chunk % (Codes::BLOCK / 32), p);
    }
    static DEVICE ScaleAndMinimum factor(const Raw& raw, int run) {
        const int group = run * GROUPS / (2 * RUNS);
        const float scale = raw.groups.scales.value(group);
        if constexpr (Tables::HAS_OFFSETS)
            return {scale, -raw.groups.offsets.value(group)};
        else
            return {scale, scale * raw.groups.zero(group)};
    }
};

// GPTQ in activation order whose columns could not be sorted: see common/act_order.py. Each column looks up its own
// group, so weights are decoded as they are loaded.
template <class F>
struct Unsorted : Quantized<Unsorted<F>> {
    using Codes = typename F::Codes;
    using Tables = typename F::Tables;
    static constexpr int BLOCK = 32;
    static constexpr int STRIDE = 32;
    using Raw = Vec8;

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        column = min(column, w.width - BLOCK);
        typename Codes::Chunk codes;
        Codes::template visit_chunk<Move>(codes, w, row, column);
        if constexpr (SAME<Move, Prefetch>) return;
        raw = Vec8::unpack<Fp16>(make_words([&](int p) { return codes.pair(0, p, 0); }));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 index = __ldg((const u32*)w.groups.data + column + 8 * quad_lane() + i);
            typename Tables::template Run<1> group;
            group.template load<Move>(w, row, min(index, w.across - 1));  // a damaged file must not lead us astray
            raw.at[i] = (raw.at[i] - group.zero(0)) * group.scales.value(0);
        }
    }
    static DEVICE uint4 halves(const Raw& raw, int) { return raw.pack<Fp16>(); }
    static DEVICE Vec8 values(const Raw& raw, int) { return raw; }
};

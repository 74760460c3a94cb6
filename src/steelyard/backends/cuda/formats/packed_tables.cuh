// The scales, zero points and offsets of the packed formats, which stay in the tables in which they are stored.
//
// Each type's `Run<N>` holds what one row needs for N neighbouring groups of columns. Its `load` only loads, so that
// nothing waits for memory until a factor is used.
#pragma once
#include "formats/packed_codes.cuh"

// The types of scales that primitives.cuh lacks.
struct E8M0 {
    using Bits = u8;
    static DEVICE float widen(u32 bits) { return e8m0_value(bits, 0); }
};

// Neighbouring warps read the same lines of a table, so they go through L1. Loading never stores to one.
template <class Move, class Stored, class Held>
DEVICE void fetch(Held& value, const u8* from) {
    if constexpr (SAME<Move, Prefetch>)
        prefetch_l2(from);
    else if constexpr (!SAME<Move, Store>)
        value = __ldg((const Stored*)from);
}

// N neighbouring entries of a table that is [row >> row_shift][group].
template <class Bits, int N>
struct ByRow {
    static constexpr int SIZE = sizeof(Bits);
    LaneWords<(N * SIZE + 3) / 4> words;

    // The table is aligned to ALIGNMENT bytes.
    template <class Move, int ALIGNMENT = N * SIZE>
    DEVICE void load(const Table& table, const Matrix& w, int row, u32 group) {
        using Part = typename FieldOf<(ALIGNMENT < N * SIZE ? ALIGNMENT : N * SIZE)>::Type;
        const u8* from = element_at(table.data, (row >> w.row_shift) * w.across + group, SIZE);
        if constexpr (N * SIZE < 4) {
            fetch<Move, Part>(words[0], from);
        } else {
#pragma unroll
            for (int i = 0; i < N * SIZE / sizeof(Part); i++)
                fetch<Move, Part>(((Part*)words.parts)[i], from + i * sizeof(Part));
        }
    }
    // In the low bits, under those of its neighbours.
    DEVICE u32 at(u32 i) const { return words[i * SIZE / 4] >> i * SIZE % 4 * 8; }
};

// The same of a table that is [group][row].
template <class Bits, int N>
struct ByGroup {
    static constexpr int SIZE = sizeof(Bits);
    u32 entries[N];

    template <class Move>
    DEVICE void load(const Table& table, const Matrix& w, int row, u32 group) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const u8* from = element_at(table.data, (group + i) * w.rows + row, SIZE);
            if constexpr (SIZE == 4)
                fetch<Move, u32>(entries[i], from);
            else
                fetch<Move, Bits>(entries[i], from);
        }
    }
    DEVICE u32 at(u32 i) const { return entries[i]; }
};

// N floats of the type S.
template <class S, template <class, int> class Order, int N>
struct Floats : Order<typename S::Bits, N> {
    DEVICE float value(u32 i) const {
        if constexpr (SAME<S, Fp32>)
            return __uint_as_float(this->at(i));
        else
            return S::widen(this->at(i));
    }
    // A pair of halves that are both `unit` times the value.
    DEVICE u32 halves(u32 i, float unit = 1) const {
        if (SAME<S, Fp16> && unit == 1) return broadcast_half(this->at(i), 0);
        return Fp16::pack(unit * value(i), unit * value(i));
    }
};

// weight = (code - ZERO) * scale
template <class S, int ZERO>
struct Symmetric {
    static constexpr bool HAS_ZEROS = ZERO > 0;
    static constexpr bool HAS_OFFSETS = false;

    template <int N>
    struct Run {
        Floats<S, ByRow, N> scales;

        template <class Move>
        DEVICE void load(const Matrix& w, int row, u32 group) {
            scales.template load<Move>(w.scales, w, row, group);
        }
        DEVICE u32 zero(u32) const { return ZERO; }
    };
};

// Where each maker keeps the zero point of a row and a group, counted in fields of BITS bits. The two whose codes are
// stored column by column also say where a code is in a band of 32 columns.

// Zero points are [group][row], and a band is [word of columns][row].
template <int WIDTH>
struct GptqFields {
    static constexpr int BITS = WIDTH;
    template <class Bits, int N>
    using Order = ByGroup<Bits, N>;

    static DEVICE u32 of_zero(const Matrix& w, u32 row, u32 group) { return group * w.rows + row; }
    static DEVICE u32 of_code(int rows, u32 row, u32 column) {
        constexpr int IN_A_WORD = 32 / BITS;
        return (column / IN_A_WORD * rows + row) * IN_A_WORD + column % IN_A_WORD;
    }
};

// Zero points are [group][row], and a band is [column][row]. Of each eight rows, the even ones come first.
struct AwqFields {
    static constexpr int BITS = 4;
    template <class Bits, int N>
    using Order = ByGroup<Bits, N>;

    static DEVICE u32 place(u32 row) { return (row & -8) + row % 8 / 2 + row % 2 * 4; }
    static DEVICE u32 of_zero(const Matrix& w, u32 row, u32 group) { return group * w.rows + place(row); }
    static DEVICE u32 of_code(int rows, u32 row, u32 column) { return column * rows + place(row); }
};

// Zero points are [row / 8][group][row % 8].
struct CompressedFields {
    static constexpr int BITS = 4;
    template <class Bits, int N>
    using Order = ByRow<Bits, N>;

    static DEVICE u32 of_zero(const Matrix& w, u32 row, u32 group) {
        return (row / 8 * w.across + group) * 8 + row % 8;
    }
};

// weight = (code - zero point) * scale
template <class S, class Maker>
struct Asymmetric {
    using Fields = Maker;
    static constexpr bool HAS_ZEROS = true;
    static constexpr bool HAS_OFFSETS = false;
    static constexpr int IN_A_BYTE = 8 / Fields::BITS;

    template <int N>
    struct Run {
        Floats<S, Fields::template Order, N> scales;
        u32 zero_bytes[N];
        int shift, zero_offset;

        template <class Move>
        DEVICE void load(const Matrix& w, int row, u32 group) {
            scales.template load<Move>(w.scales, w, row, group);
#pragma unroll
            for (int i = 0; i < N; i++)
                fetch<Move, u8>(zero_bytes[i], w.zeros.data + Fields::of_zero(w, row, group + i) / IN_A_BYTE);
            shift = Fields::of_zero(w, row, 0) % IN_A_BYTE * Fields::BITS;
            zero_offset = w.zero_offset;
        }
        DEVICE u32 zero(u32 i) const { return ((zero_bytes[i] >> shift) + zero_offset) % (1 << Fields::BITS); }
    };
};

// weight = code * scale + offset
template <class S, class Offset>
struct Affine {
    static constexpr bool HAS_ZEROS = false;
    static constexpr bool HAS_OFFSETS = true;

    template <int N>
    struct Run {
        Floats<S, ByRow, N> scales;
        Floats<Offset, ByRow, N> offsets;

        template <class Move>
        DEVICE void load(const Matrix& w, int row, u32 group) {
            scales.template load<Move>(w.scales, w, row, group);
            // The offsets follow the scales, and so are aligned only as those are.
            offsets.template load<Move, N * sizeof(typename S::Bits)>(w.offsets, w, row, group);
        }
        DEVICE u32 zero(u32) const { return 0; }
    };
};

// weight = code * scale, where a scale is in E4M3, and is multiplied or divided by one float for the whole matrix.
template <bool DIVIDES>
struct TwoLevel {
    static constexpr bool HAS_ZEROS = false;
    static constexpr bool HAS_OFFSETS = false;

    template <int N>
    struct Scales {
        ByRow<u8, N> bytes;
        u32 whole_low, whole_high;  // the float follows the bytes, and so may be aligned to two only

        // The scale of a byte as E4M3Bytes gives it.
        DEVICE float whole() const {
            const float stored = __uint_as_float(whole_low | whole_high << 16);
            float inverse;
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(stored));
            return E4M3_UNIT * (DIVIDES ? inverse : stored);
        }
        // Of bytes i and i + 2, or i - 2 and i. So one conversion serves a lane's next two chunks.
        DEVICE u32 converted(u32 i) const {
            return E4M3Bytes::pair(__byte_perm(bytes.words[i / 4], 0, 0x20 + i % 2 * 0x11), 0, 0);
        }
        DEVICE float value(u32 i) const { return Fp16::widen(converted(i) >> i / 2 % 2 * 16) * whole(); }
        DEVICE u32 halves(u32 i, float unit) const {
            return broadcast_half(hmul2(converted(i), Fp16::pack(unit * whole(), unit * whole())), i / 2 % 2);
        }
    };

    template <int N>
    struct Run {
        Scales<N> scales;

        template <class Move>
        DEVICE void load(const Matrix& w, int row, u32 group) {
            scales.bytes.template load<Move>(w.scales, w, row, group);
            if constexpr (SAME<Move, Prefetch>) return;  // so many requests for one line would queue
            fetch<Move, u16>(scales.whole_low, w.whole.data);
            fetch<Move, u16>(scales.whole_high, w.whole.data + 2);
        }
        DEVICE u32 zero(u32) const { return 0; }
    };
};

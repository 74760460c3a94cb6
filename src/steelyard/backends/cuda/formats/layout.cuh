// Each weight format's one layout on the device, and how it becomes tensor-core operands.
//
// Along a row, weights come in chunks of 32, and lane t of a quad owns weights 8t to 8t + 7 of each. A format
// gives the `Raw` registers that a lane holds for one block, `visit` to move them, and `decode` for one chunk.
//
// Float formats stay row-major, as cuBLAS wants them. A quantized matrix is cut into cells, one block of one row
// each, ordered [group of 8 rows][block][row in group]; the last group may have fewer rows. Each field of the
// cells is a plane of its own, so a warp's load is contiguous and aligned. No byte is added.
#pragma once
#include "common/half2.cuh"

// One expert's matrix, given the first of the run.
DEVICE Matrix of_expert(const Matrix& all, int expert) {
    Matrix one = all;
    one.data += expert * all.stride;
    one.scales.data += expert * all.scales.stride;
    one.zeros.data += expert * all.zeros.stride;
    one.offsets.data += expert * all.offsets.stride;
    one.groups.data += expert * all.groups.stride;
    one.whole.data += expert * all.whole.stride;
    return one;
}

// What `visit` does to each field. Weights are read once a step, so loads leave L1 to the activations.
// A quad reads only 64 bytes of a float row, and memory is quicker when asked for the whole line.
struct Load {
#define LOAD "ld.global.nc.L1::no_allocate.L2::128B"
    DEVICE void operator()(uint4& v, const u8* from) const {
        asm volatile(LOAD ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    }
    DEVICE void operator()(uint2& v, const u8* from) const {
        asm volatile(LOAD ".v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
    }
    DEVICE void operator()(u32& v, const u8* from) const { asm volatile(LOAD ".u32 %0, [%1];" : "=r"(v) : "l"(from)); }
    DEVICE void operator()(u16& v, const u8* from) const { asm volatile(LOAD ".u16 %0, [%1];" : "=h"(v) : "l"(from)); }
    DEVICE void operator()(u8& v, const u8* from) const {
        u32 widened;
        asm volatile(LOAD ".u8 %0, [%1];" : "=r"(widened) : "l"(from));
        v = widened;
    }
#undef LOAD
};

struct Prefetch {
    template <class Field>
    DEVICE void operator()(Field&, const u8* from) const {
        prefetch_l2(from);
    }
};

struct Store {
    template <class Field>
    DEVICE void operator()(Field& v, u8* to) const {
        *(Field*)to = v;
    }
};

// first + index * size, in one instruction. The compiler would merge it with the sums around it, and take four.
template <class Byte>
DEVICE Byte* element_at(Byte* first, u32 index, u32 size) {
    Byte* element;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(element) : "r"(index), "r"(size), "l"(first));
    return element;
}

// Walks one cell's planes in order. Wider fields come first, which keeps every plane aligned.
// With ONE_OFFSET, the 16-byte planes share their address arithmetic. A K-quant has no registers to spare for more.
template <class Move, bool ONE_OFFSET = false>
struct Cell {
    u8* plane;
    u32 count, index;

    DEVICE Cell(const Matrix& w, int block_size, int row, int column) : plane(w.data) {
        u32 blocks = (u32)w.width / block_size;
        u32 first = row & -ROW_GROUP;
        count = w.rows * blocks;
        index = first * blocks + (u32)column / block_size * min(ROW_GROUP, w.rows - (int)first) + (row - first);
    }
    // The cell holds COPIES values of the field, which the lanes of a quad share out.
    template <int COPIES, class Field>
    DEVICE void field(Field& value) {
        const u32 copy = quad_lane() * COPIES / 4;
        if constexpr (ONE_OFFSET && sizeof(Field) == sizeof(uint4))
            Move()(value, plane + ((u64)index * COPIES + copy) * sizeof(Field));
        else
            Move()(value, element_at(plane + copy * sizeof(Field), index, COPIES * sizeof(Field)));
        plane += (u64)count * COPIES * sizeof(Field);
    }
};

// The type of a field of so many bytes, or of its parts if it has more than one load takes.
template <int BYTES>
struct FieldOf {
    using Type = uint4;
};
#define DEFINE_FIELD(TYPE)         \
    template <>                    \
    struct FieldOf<sizeof(TYPE)> { \
        using Type = TYPE;         \
    };
DEFINE_FIELD(uint2)
DEFINE_FIELD(u32)
DEFINE_FIELD(u16)
DEFINE_FIELD(u8)
#undef DEFINE_FIELD

// COUNT words of each lane, in as few fields as may be.
template <int COUNT>
struct LaneWords {
    typename FieldOf<4 * COUNT>::Type parts[(COUNT + 3) / 4];

    template <class C>
    DEVICE void fields(C& cell) {
#pragma unroll
        for (auto& part : parts) cell.template field<4>(part);
    }
    DEVICE u32& operator[](int i) { return ((u32*)parts)[i]; }
    DEVICE u32 operator[](int i) const { return word(parts[i / 4], i % 4); }
};

// A field of 1, 2, 4, 8 or 16 bytes.
template <int COUNT>
struct ByteField {
    typename FieldOf<COUNT>::Type bits;

    DEVICE void put(int i, u8 byte) { ((u8*)&bits)[i] = byte; }
    // The word that holds byte i.
    DEVICE u32 word_of(int i) const { return word(bits, i / 4); }
};

// A lane's 8 codes of a chunk: the low 4 bits of each in one word, and HIGH more bits in a word that serves
// 4 / HIGH chunks. Pair p has its nibbles at bits 4p and 16 + 4p. An odd pair's high bits sit four above the
// even pair's before it, as its nibbles do, so one shift serves both.
template <int HIGH>
struct Codes {
    static constexpr int CHUNKS_A_WORD = HIGH ? 4 / HIGH : 1;

    static DEVICE int high_position(int chunk, int pair) {
        int position = (chunk % CHUNKS_A_WORD * 2 + pair / 2) * HIGH;
        return position % 4 + position / 4 * 8 + pair % 2 * 4;
    }
    static DEVICE void put(u32& low, u32& high, int chunk, int i, u32 code) {
        low |= (code & 15) << (i / 2 * 4 + i % 2 * 16);
        high |= (code >> 4) << (high_position(chunk, i / 2) + i % 2 * 16);
    }
    // Pair p in the mantissas of `base`; an odd one is four bits up.
    static DEVICE u32 masked(u32 low, u32 high, int chunk, int p, u32 base = 0) {
        int up = p % 2 * 4;
        u32 bits = masked_or(low >> p / 2 * 8, (15 << up) * BOTH, base);
        if (HIGH) {
            int shift = high_position(chunk, p) - 4 - up;
            bits = masked_or(shift < 0 ? high << -shift : high >> shift, (((1 << HIGH) - 1) << (4 + up)) * BOTH, bits);
        }
        return bits;
    }
    static DEVICE u32 pair(u32 low, u32 high, int chunk, int p, u32 zero) {
        u32 base = p % 2 ? PAIR_64 : PAIR_1024;
        return hsub2(masked(low, high, chunk, p, base), base + (zero << p % 2 * 4) * BOTH);
    }
};

// Pairs of halves. A weight is its code times a scale, less a minimum.
struct ScalesAndMinima {
    u32 scales, minima;
};

// Stored blocks are aligned to two bytes only.
DEVICE u16 stored_half(const u8* bytes) { return *(const u16*)bytes; }
DEVICE u32 stored_word(const u8* bytes) { return stored_half(bytes) | (u32)stored_half(bytes + 2) << 16; }

// BLOCK is the weights in a `Raw`, and STRIDE how many of a row's weights a warp has in flight at once.
struct F32 {
    static constexpr int BLOCK = 32;
    static constexpr int STRIDE = 32;
    struct Raw {
        uint4 first, second;
    };

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        u8* values = w.data + 4 * ((u64)row * w.width + min(column + 8 * quad_lane(), w.width - 8));
        Move()(raw.first, values);
        Move()(raw.second, values + 16);
    }
    static DEVICE Vec8 values(const Raw& raw, int) {
        Vec8 values;
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] = __uint_as_float(word(i < 4 ? raw.first : raw.second, i % 4));
        return values;
    }
    template <class T>
    static DEVICE uint4 decode(const Raw& raw, int) {
        return values(raw, 0).pack<T>();
    }
};

template <class Stored>
struct Float16 {
    static constexpr int BLOCK = 32;
    static constexpr int STRIDE = 128;
    using Raw = uint4;

    template <class Move>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        Move()(raw, w.data + 2 * ((u64)row * w.width + min(column + 8 * quad_lane(), w.width - 8)));
    }
    static DEVICE Vec8 values(const Raw& raw, int) { return Vec8::unpack<Stored>(raw); }
    template <class T>
    static DEVICE uint4 decode(const Raw& raw, int) {
        return SAME<T, Stored> ? raw : values(raw, 0).template pack<T>();
    }
};
using F16 = Float16<Fp16>;
using BF16 = Float16<Bf16>;

// A quantized format supplies `fields`, `from_stored` and `halves`; and `values` if its scales may pass F16's range.
template <class F>
struct Quantized {
    template <class Move, class Raw>
    static DEVICE void visit(Raw& raw, const Matrix& w, int row, int column) {
        F::fields(raw, Cell<Move, F::BLOCK == 256>(w, F::BLOCK, row, min(column, w.width - F::BLOCK)));
    }
    template <class T, class Raw>
    static DEVICE uint4 decode(const Raw& raw, int chunk) {
        return SAME<T, Fp16> ? F::halves(raw, chunk) : F::values(raw, chunk).template pack<T>();
    }
    template <class Raw>
    static DEVICE Vec8 values(const Raw& raw, int chunk) {
        return Vec8::unpack<Fp16>(F::halves(raw, chunk));
    }
};

// A format as a matmul of few tokens decodes it. One with a grid is then quicker for a copy in shared memory, which all
// the threads of a block make by calling `stage`. See grid.cuh.
template <class F, class = void>
struct Staged : F {
    static DEVICE void stage() {}
};

// Where a quad works, in a kernel that passes over a whole matrix once.
struct Place {
    int row, column;
};

// A warp takes one block of 8 rows, and neighbouring warps take neighbouring blocks.
template <class F>
DEVICE Place place_of_quad(int width) {
    int blocks = (width + F::BLOCK - 1) / F::BLOCK;
    int index = blockIdx.x * (blockDim.x / 32) + warp();
    return {index / blocks * ROW_GROUP + quad(), index % blocks * F::BLOCK};
}

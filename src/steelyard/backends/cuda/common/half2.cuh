// Arithmetic on pairs of FP16 values in one word, and small integers turned into such pairs.
#pragma once
#include "common/primitives.cuh"

#define DEFINE_PAIR_OP(NAME, PTX)                                \
    DEVICE u32 NAME(u32 a, u32 b) {                              \
        u32 result;                                              \
        asm(PTX " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
        return result;                                           \
    }
DEFINE_PAIR_OP(hsub2, "sub.rn.f16x2")
DEFINE_PAIR_OP(hmul2, "mul.rn.f16x2")

// a * b - c
DEVICE u32 hfms2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("{ .reg .b32 n; neg.f16x2 n, %3; fma.rn.f16x2 %0, %1, %2, n; }" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// a * b + c
DEVICE u32 hfma2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// a * b for pairs of BF16. Before Hopper they can only be multiplied and added at once, and adding -0 changes nothing.
DEVICE u32 bf16_mul2(u32 a, u32 b) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000));
    return result;
}

// A pair whose halves are both the low (0) or the high (1) half of `pair`.
DEVICE u32 broadcast_half(u32 pair, int half) {
    u32 result;
    if (half)
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
    else
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
    return result;
}

// (bits & mask) | base, in one instruction.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 base) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(base));
    return result;
}

// The bits of `inside` where the mask is set, and those of `outside` elsewhere, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 inside, u32 outside) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(inside), "r"(outside));
    return result;
}

// Four of the eight bytes, which the low nibbles of `selectors` choose. A nibble's top bit asks for its byte's top bit,
// eight times over. `__byte_perm` clears those bits, which for selectors that vary costs an instruction.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// An integer written into the mantissa of 1024 (or, four bits up, of 64) is that much more. Subtracting is exact.
constexpr u32 BOTH = 0x00010001;
constexpr u32 PAIR_1024 = 0x6400 * BOTH;
constexpr u32 PAIR_64 = 0x5400 * BOTH;

// Bytes 2i and 2i + 1 of a word, less `zero`.
DEVICE u32 byte_pair(u32 bytes, int i, u32 zero) {
    return hsub2(__byte_perm(bytes, 0x64646464, i ? 0x4342 : 0x4140), PAIR_1024 + zero * BOTH);
}

// The integers in `count` bits of each half, from bit `first` up to bit 9 at most, less `zero`.
DEVICE u32 bit_field_pair(u32 bits, int first, int count, u32 zero) {
    const u32 base = PAIR_1024 - (first << 10) * BOTH;
    return hsub2(masked_or(bits, (((1 << count) - 1) << first) * BOTH, base), base + (zero << first) * BOTH);
}

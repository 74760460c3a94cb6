// Number types, tensor-core instructions, reductions and launch ordering.
//
// No CUDA header is included, so NVRTC is enough. The structs, enums and constants that Python shares with kernels are
// declared before this file, by a header that compiler.py generates.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define NEGATIVE_INFINITY __int_as_float(0xff800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

constexpr u32 FULL_MASK = 0xffffffff;

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// In tensor-core fragments a warp is 8 quads of 4 lanes: a quad has a row, and its lanes share out the columns.
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int quad() { return lane() / 4; }
DEVICE int quad_lane() { return lane() % 4; }

// Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it still runs. A kernel
// is launched that way exactly if its compiled code holds `pdl_wait`; see compiler.py. Before that call it may read
// only weights, the step table and what earlier steps kept, and write nothing. Every thread must make the call before
// it exits, so that one kernel's end implies the end of all before it.
DEVICE void pdl_launch_dependents() {
#if HAS_PDL
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if HAS_PDL
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes to shared memory, or of zeros unless `live`.
DEVICE void cp_async_or_zero(void* to, const void* from, bool live) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(live ? 16 : 0));
}

// The two 16-bit types, as pairs in a word with the first in the low half.
// `pack` never saturates: a value out of range becomes infinite, and the sampler then gives no token.
// `mma` is c += a (16 x 16) @ b (16 x 8), accumulated in float32.
#define DEFINE_PAIR_TYPE(NAME, PTX, WIDEN)                                                  \
    struct NAME {                                                                           \
        using Bits = u16;                                                                   \
        static DEVICE u32 pack(float first, float second) {                                 \
            u32 pair;                                                                       \
            asm("cvt.rn." PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first)); \
            return pair;                                                                    \
        }                                                                                   \
        static DEVICE u16 narrow(float value) { return pack(value, 0); }                    \
        static DEVICE float widen(u16 bits) {                                               \
            float value;                                                                    \
            asm(WIDEN : "=f"(value) : "h"(bits));                                           \
            return value;                                                                   \
        }                                                                                   \
        static DEVICE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {                    \
            asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX "." PTX                        \
                ".f32 "                                                                     \
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                            \
                : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                \
        }                                                                                   \
    };
DEFINE_PAIR_TYPE(Fp16, "f16", "cvt.f32.f16 %0, %1;")
DEFINE_PAIR_TYPE(Bf16, "bf16", "mov.b32 %0, {0, %1};")

struct Fp32 {
    using Bits = float;
    static DEVICE float widen(float value) { return value; }
};

// Word i of a value that is one, two or four words wide.
DEVICE u32 word(const uint4& words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }
DEVICE u32 word(const uint2& words, int i) { return i == 0 ? words.x : words.y; }
DEVICE u32 word(u32 only, int) { return only; }

// The four words that `pair` gives for 0 to 3.
template <class Pair>
DEVICE uint4 make_words(Pair pair) {
    return {pair(0), pair(1), pair(2), pair(3)};
}

// Eight neighbouring values: what a lane moves in one 16-byte access of a 16-bit type.
struct Vec8 {
    float at[8];

    static DEVICE Vec8 load(const float* from) {
        float4 a = ((const float4*)from)[0];
        float4 b = ((const float4*)from)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    template <class T>
    static DEVICE Vec8 unpack(uint4 pairs) {
        Vec8 values;
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] = T::widen(word(pairs, i / 2) >> 16 * (i % 2));
        return values;
    }
    template <class T>
    DEVICE uint4 pack() const {
        return {T::pack(at[0], at[1]), T::pack(at[2], at[3]), T::pack(at[4], at[5]), T::pack(at[6], at[7])};
    }
    DEVICE Vec8 times(float factor) const {
        Vec8 scaled;
#pragma unroll
        for (int i = 0; i < 8; i++) scaled.at[i] = at[i] * factor;
        return scaled;
    }
    DEVICE void store(float* to) const {
        ((float4*)to)[0] = {at[0], at[1], at[2], at[3]};
        ((float4*)to)[1] = {at[4], at[5], at[6], at[7]};
    }
};

// Element i of a vector, or `otherwise` if it is absent.
DEVICE float load_value(const Vector& vector, int i, float otherwise) {
    if (!vector.data) return otherwise;
    if (vector.type == TYPE_FP32) return ((const float*)vector.data)[i];
    u16 bits = ((const u16*)vector.data)[i];
    return vector.type == TYPE_FP16 ? Fp16::widen(bits) : Bf16::widen(bits);
}

// Elements i to i + 7 of a vector, or zeros if it is absent.
DEVICE Vec8 load_vec8(const Vector& vector, int i) {
    if (!vector.data) return {};
    if (vector.type == TYPE_FP32) return Vec8::load((const float*)vector.data + i);
    uint4 pairs = *(const uint4*)((const u16*)vector.data + i);
    return vector.type == TYPE_FP16 ? Vec8::unpack<Fp16>(pairs) : Vec8::unpack<Bf16>(pairs);
}

// The factor of channel i of a norm, which is 1 if the norm is absent.
DEVICE float norm_scale(const Norm& norm, int i) { return load_value(norm.scale, i, 1) + norm.offset; }

// One column of a row-major buffer.
struct Column {
    float* top;
    int pitch;

    DEVICE float& operator[](u64 row) const { return top[row * pitch]; }
};

// Column `index` of buffers that are taken to lie side by side.
DEVICE Column column_of(const Pieces& pieces, int index) {
    Column found = {};
#pragma unroll
    for (int piece = 0; piece < MAX_PIECES; piece++) {
        if (index >= 0 && index < pieces.widths[piece]) found = {pieces.data[piece] + index, pieces.widths[piece]};
        index -= pieces.widths[piece];
    }
    return found;
}

// The step's live counts. In a graph, grids are only upper bounds on them.
DEVICE const StepHeader& header_of(const StepView& step) { return *(const StepHeader*)step.words; }
DEVICE int num_rows(const StepView& step) { return header_of(step).rows; }
DEVICE int num_outputs(const StepView& step) { return header_of(step).outputs; }
DEVICE int num_spans(const StepView& step) { return header_of(step).spans; }
DEVICE const SpanKinds& kinds_of(const StepView& step) { return *(const SpanKinds*)(&header_of(step) + 1); }
DEVICE int num_decode_spans(const StepView& step) { return kinds_of(step).decode_spans; }
DEVICE int num_decode_rows(const StepView& step) { return kinds_of(step).decode_rows; }

template <Activation A>
DEVICE float apply_activation(float x) {
    if (A == IDENTITY) return x;
    if (A == SOFTPLUS) return x > 20 ? x : log1pf(expf(x));
    if (A == GELU) return x / 2 * (1 + erff(x * 0.70710678f));
    if (A == RELU || A == RELU_SQUARED) return (x < 0 ? 0 : x) * (A == RELU ? 1 : x);
    if (A == OFFSET_SWIGLU) return __fdividef(x, 1 + __expf(-1.702f * x));
    float y = A == GELU_TANH ? 1.59576912f * (x + 0.044715f * x * x * x) : x;  // tanh as a sigmoid
    return __fdividef(A == SIGMOID ? 1 : x, 1 + __expf(-y));
}

// activation(gate) * up, with the gate at most `limit` and up within it. A NaN stays one.
template <Activation A>
DEVICE float gated_product(float gate, float up, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-limit));
    return apply_activation<A>(gate) * up;
}

// Reductions over each run of LANES neighbouring lanes. Every lane gets its run's result.
template <int LANES = 32>
DEVICE float warp_sum(float value) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(FULL_MASK, value, step);
    return value;
}

template <int LANES = 32>
DEVICE float warp_max(float value) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, step));
    return value;
}

DEVICE float block_sum(float value) {
    __shared__ float sums[32];
    value = warp_sum(value);
    __syncthreads();
    if (lane() == 0) sums[warp()] = value;
    __syncthreads();
    return warp_sum(lane() < blockDim.x / 32 ? sums[lane()] : 0);
}

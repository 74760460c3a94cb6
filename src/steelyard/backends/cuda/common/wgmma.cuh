// Hopper's warpgroup matmul. Four neighbouring warps compute d (64 x N) += a (64 x K) @ b (K x N) in the background,
// where K is 32 bytes of the operands' type. b is in shared memory, and a is there too or in registers.
//
// Warp w of the group has rows 16w to 16w + 15. Its registers of a, and each four of d, are laid out as `mma`'s are:
// d[4j + i] is row quad() + 8 * (i / 2) and column 8j + 2 * quad_lane() + i % 2.
#pragma once
#include "common/primitives.cuh"

constexpr int WARPGROUP_THREADS = 128;

// Through a shuffle, so that the compiler knows that a whole warp has the same answer.
DEVICE int warpgroup() { return __shfl_sync(FULL_MASK, threadIdx.x / WARPGROUP_THREADS, 0); }

// The 8-bit type, four to a word.
struct E4m3 {
    using Bits = u8;
};

// Names a tile in shared memory whose rows are SWIZZLE bytes long (32, 64 or 128), as a tensor map with that swizzle
// writes them: piece p of 16 bytes in row r lies at piece p ^ r % 8, where SWIZZLE is 128. The tile is aligned to
// eight rows, and `address` may lie some steps of K into it. `stride` is the bytes from eight rows to the next eight.
//
// A row runs along K, unless the operand is transposed. Then it runs along N, and `leading` is the bytes to the tile
// that has the next SWIZZLE bytes of N.
template <int SWIZZLE = 128>
DEVICE u64 tile_descriptor(u32 address, u32 stride = 8 * SWIZZLE, u32 leading = 16) {
    constexpr u32 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
    u32 low = (address & 0x3ffff) >> 4 | leading >> 4 << 16;
    u32 high = stride >> 4 | MODE << 30;
    return (u64)high << 32 | low;
}

// The same tile from `bytes` further on, a multiple of 16.
DEVICE u64 moved(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32)descriptor + (u32)bytes / 16; }

// Comes before the first wgmma that uses registers which other instructions have written.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of wgmmas.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups still run.
template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point, such as to before a `wgmma_wait`.
template <int COUNT>
DEVICE void pin(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <int COUNT>
DEVICE void pin(uint4 (&a)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w)::"memory");
}

// The parts of the instruction that depend on the type. Only a 16-bit b can be transposed.
template <class T>
constexpr char WGMMA_TYPES[] = "k16.f32.f16.f16";
template <>
constexpr char WGMMA_TYPES<Bf16>[] = "k16.f32.bf16.bf16";
template <>
constexpr char WGMMA_TYPES<E4m3>[] = "k32.f32.e4m3.e4m3";

enum WgmmaFlags { NO_FLAGS, B_PLAIN, B_TRANSPOSED, BOTH_PLAIN, ONLY_B_TRANSPOSED };
template <WgmmaFlags>
constexpr char WGMMA_FLAGS[] = "";
template <>
constexpr char WGMMA_FLAGS<B_PLAIN>[] = ", 0";
template <>
constexpr char WGMMA_FLAGS<B_TRANSPOSED>[] = ", 1";
template <>
constexpr char WGMMA_FLAGS<BOTH_PLAIN>[] = ", 0, 0";
template <>
constexpr char WGMMA_FLAGS<ONLY_B_TRANSPOSED>[] = ", 0, 1";

// The instruction names each of its N / 2 sums, and the operands after them are numbered from there.
#define FOUR_SUMS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EIGHT_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192                                                                      \
    NAMES_128                                                                          \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256                                                                                  \
    NAMES_192                                                                                      \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8 FOUR_SUMS(0)
#define SUMS_16 SUMS_8, FOUR_SUMS(4)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_96 SUMS_64, EIGHT_SUMS(32), EIGHT_SUMS(40)
#define SUMS_128 SUMS_96, EIGHT_SUMS(48), EIGHT_SUMS(56)
#define SUMS_192 SUMS_128, EIGHT_SUMS(64), EIGHT_SUMS(72), EIGHT_SUMS(80), EIGHT_SUMS(88)
#define SUMS_256 SUMS_192, EIGHT_SUMS(96), EIGHT_SUMS(104), EIGHT_SUMS(112), EIGHT_SUMS(120)

// wgmma<T>(d, a, b): a is four registers or a descriptor, and b a descriptor. Unless `accumulate`, d is overwritten.
#define DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6, I7)                                                           \
    template <class T, bool TRANSPOSE_B = false>                                                                  \
    DEVICE void wgmma(float (&d)[N / 2], uint4 a, u64 b, bool accumulate = true) {                                \
        constexpr WgmmaFlags FLAGS = SAME<T, E4m3> ? NO_FLAGS : TRANSPOSE_B ? B_TRANSPOSED : B_PLAIN;             \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #I6   \
                     " {" NAMES_##N "}, {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1%" #I7 "; }"   \
                     : SUMS_##N                                                                                   \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)accumulate), "C"(WGMMA_TYPES<T>), \
                       "C"(WGMMA_FLAGS<FLAGS>));                                                                  \
    }                                                                                                             \
    template <class T, bool TRANSPOSE_B = false>                                                                  \
    DEVICE void wgmma(float (&d)[N / 2], u64 a, u64 b, bool accumulate = true) {                                  \
        constexpr WgmmaFlags FLAGS = SAME<T, E4m3> ? NO_FLAGS : TRANSPOSE_B ? ONLY_B_TRANSPOSED : BOTH_PLAIN;     \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I2 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #I3   \
                     " {" NAMES_##N "}, %" #I0 ", %" #I1 ", p, 1, 1%" #I4 "; }"                                   \
                     : SUMS_##N                                                                                   \
                     : "l"(a), "l"(b), "r"((int)accumulate), "C"(WGMMA_TYPES<T>), "C"(WGMMA_FLAGS<FLAGS>));       \
    }
DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

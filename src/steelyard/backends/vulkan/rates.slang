// The kernels that measure a device's bandwidth and arithmetic.
#include "common/primitives.slang"

#ifdef KERNEL_pass_over
KERNEL void pass_over(uint3 group: SV_GroupID) {
    uint4 seen = 0;
    [ForceUnroll] for (int i = 0; i < PIECES; i++) {
        const uint index = (group.x * PIECES + i) * THREADS + thread();
#if WRITES
        const uint4 noise = (index ^ index >> 7) * uint4(0x9e3779b1, 0x85ebca6b, 0xc2b2ae35, 0x27d4eb2f);
        storeAligned<16>(p.pieces + index, noise);
#else
        seen |= loadAligned<16>(p.pieces + index);
#endif
    }
    if (WRITES == 0 && all(seen == 1)) *p.pieces = seen;  // never, but the loads must count for something
}
#endif

#ifdef KERNEL_multiply
using namespace linalg;

typealias Sum = CoopMat<float, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>;

KERNEL void multiply(uint3 group: SV_GroupID) {
    let a = CoopMat<half, MemoryScope.Subgroup, M, K, CoopMatMatrixUse.MatrixA>(half(0.37 + subgroup()));
    let b = CoopMat<half, MemoryScope.Subgroup, K, N, CoopMatMatrixUse.MatrixB>(half(0.11 + group.x));
    Sum sums[SUMS];
    [ForceUnroll] for (int i = 0; i < SUMS; i++) sums[i] = Sum(float(i));
    for (int round = 0; round < ROUNDS; round++) {
        [ForceUnroll] for (int i = 0; i < SUMS; i++) sums[i] = coopMatMulAdd<float, false>(a, b, sums[i]);
    }
    [ForceUnroll] for (int i = 1; i < SUMS; i++) sums[0] = sums[0] + sums[i];
    sums[0].Store<CoopMatMatrixLayout.RowMajor>(p.out + (group.x * SUBGROUPS + subgroup()) * M * N, 0, N);
}
#endif

// Tensor-core operands from shared memory, and the other small steps of kernels that stage their tiles there.
#pragma once
#include "common/primitives.cuh"

// Four 8 x 8 matrices, one to a word. Lanes 8i to 8i + 7 give the rows of the i-th.
DEVICE uint4 ldmatrix(const u16* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

DEVICE uint4 ldmatrix_transposed(const u16* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

// Waits for the whole block's copies.
DEVICE void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// The sum of `value` over this lane and those before it.
DEVICE int warp_prefix_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(FULL_MASK, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// Runs of neighbouring values, which a thread moves in as few accesses as their type allows.
#pragma once
#include "common/primitives.cuh"

// Eight values from element `at` on, of a buffer whose type is T: Fp32, Fp16 or Bf16.
template <class T>
DEVICE Vec8 load_as(const void* buffer, u64 at) {
    if constexpr (SAME<T, Fp32>)
        return Vec8::load((const float*)buffer + at);
    else
        return Vec8::unpack<T>(*(const uint4*)((const u16*)buffer + at));
}

template <class T>
DEVICE void store_as(void* buffer, u64 at, const Vec8& values) {
    if constexpr (SAME<T, Fp32>)
        values.store((float*)buffer + at);
    else
        *(uint4*)((u16*)buffer + at) = values.template pack<T>();
}

// N values, where N is 4 if every width and offset is a multiple of 4, and otherwise 1.
template <int N>
struct alignas(4 * N) Run {
    float at[N];

    template <class T = Fp32>
    static DEVICE Run load(const void* buffer, u64 first) {
        if constexpr (SAME<T, Fp32>) {
            return *(const Run*)((const float*)buffer + first);
        } else {
            static_assert(N == 4, "an operand's width is a multiple of 8");
            const uint2 pairs = *(const uint2*)((const u16*)buffer + first);
            return {{T::widen(pairs.x), T::widen(pairs.x >> 16), T::widen(pairs.y), T::widen(pairs.y >> 16)}};
        }
    }
    template <class T = Fp32>
    DEVICE void store(void* buffer, u64 first) const {
        if constexpr (SAME<T, Fp32>) {
            *(Run*)((float*)buffer + first) = *this;
        } else if constexpr (N == 1) {
            ((u16*)buffer)[first] = T::narrow(at[0]);
        } else {
            *(uint2*)((u16*)buffer + first) = {T::pack(at[0], at[1]), T::pack(at[2], at[3])};
        }
    }
    // The run whose value i is value(i).
    template <class Value>
    static DEVICE Run of(Value value) {
        Run run;
#pragma unroll
        for (int i = 0; i < N; i++) run.at[i] = value(i);
        return run;
    }
};

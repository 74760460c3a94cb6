// KV cache pages and state slots, between the CPU's layout in host memory and the GPU's in the window.
#pragma once
#include "common/primitives.cuh"

// The grid is (page or slot in the list, piece of it). A thread has 16 bytes that are neighbours on the host, since
// scattered accesses cost far more over the link than on the device.
template <class T, bool TO_HOST>
__global__ void move_kept(const int* list, Tiles tiles, unsigned char* device, unsigned char* host) {
    constexpr int COUNT = sizeof(uint4) / sizeof(T);
    const u32 tile_size = tiles.rows * tiles.columns * tiles.run;
    const u32 first = (blockIdx.y * blockDim.x + threadIdx.x) * COUNT;
    const u32 tile = first / tile_size;
    if (tile >= tiles.count) return;
    const u64 start = (u64)list[blockIdx.x] * tiles.unit_bytes;
    uint4* on_host = (uint4*)((T*)(host + start) + (u64)tile * tiles.host_pitch + first % tile_size);
    T* on_device = (T*)(device + start) + (u64)tile * tile_size;

    alignas(uint4) T values[COUNT];
    if (!TO_HOST) *(uint4*)values = *on_host;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const u32 place = first % tile_size + i;
        const u32 row = place / tiles.run % tiles.rows;
        const u32 column = place / tiles.run / tiles.rows;
        T& there = on_device[(row * tiles.columns + column) * tiles.run + place % tiles.run];
        if (TO_HOST)
            values[i] = there;
        else
            there = values[i];
    }
    if (TO_HOST) *on_host = *(uint4*)values;
}

// Copies whose addresses and sizes the host writes for each step. The grid is (workgroups, orders).
#include "common/primitives.slang"

KERNEL void transfer(uint3 group: SV_GroupID) {
    const Order order = p.orders[group.y];
    for (uint i = group.x * THREADS + thread(); i < order.words; i += WORKGROUPS * THREADS)
        order.to[i] = order.source[i];
}

// The two launches around experts that are in host memory. See host_experts.py.
#include "common/primitives.slang"

#ifdef KERNEL_drop_misses
KERNEL void drop_misses(uint3 group: SV_GroupID) {
    if (group.x >= *p.live_rows) return;
    Choice* choices = p.routes + group.x * p.top_k;
    for (int i = thread(); i < p.top_k; i += THREADS)
        if (choices[i].expert >= p.slots) choices[i] = Choice(-1, 0);
}
#endif

#ifdef KERNEL_add_misses
KERNEL void add_misses(uint3 group: SV_GroupID) {
    const int column = group.y * THREADS + thread();
    if (group.x < *p.live_rows && column < p.width)
        row_of(p.out, group.x, p.width)[column] += row_of(p.sums, group.x, p.width)[column];
}
#endif

// The choice of experts, with a workgroup for each row.
#include "products/choice.slang"

KERNEL void route_top_k(uint3 workgroup: SV_GroupID) {
    const uint row = workgroup.x;
    if (row >= *p.live_rows) return;
    choose_experts(p.rule, row, thread());
    if (thread() < TOP_K) p.routes[row * TOP_K + thread()] = choice_at(p.rule, thread());
}

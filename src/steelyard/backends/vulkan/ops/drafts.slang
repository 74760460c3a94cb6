// The ops that only drafts have. A workgroup takes a row.
// Hidden states are held as [page][place][channel], in BF16 whatever the KV cache's type.
#include "common/primitives.slang"

#if defined(KERNEL_keep_recent) || defined(KERNEL_recall_previous)
uint16_t* state_at(RowEntry row, int position) {
    const int64_t page = p.step.words[row.block_table + position / PAGE];
    return p.recent + (page * RECENT + position % RECENT) * p.width;
}
#endif

#ifdef KERNEL_keep_recent
KERNEL void keep_recent(uint3 group: SV_GroupID) {
    const int index = group.x;
    if (index >= p.step.header.rows) return;
    const RowEntry row = p.step.rows[index];
    const SpanEntry span = p.step.spans[row.span];
    const bool is_replaced = index + RECENT < span.first_row + span.rows && row.position % PAGE + RECENT < PAGE;
    if (is_replaced) return;
    uint16_t* state = state_at(row, row.position);
    for (int i = thread(); i < p.width; i += THREADS) state[i] = uint16_t(to_bf16(row_of(p.x, index, p.width)[i]));
}
#endif

#ifdef KERNEL_recall_previous
KERNEL void recall_previous(uint3 group: SV_GroupID) {
    const int index = group.x;
    if (index >= p.step.header.rows) return;
    const RowEntry row = p.step.rows[index];
    const bool is_first = index == p.step.spans[row.span].first_row;
    for (int i = thread(); i < p.width; i += THREADS) {
        float value = 0;
        if (!is_first)
            value = row_of(p.x, index - 1, p.width)[i];
        else if (row.position >= p.lag)
            value = from_bf16(state_at(row, row.position - p.lag)[i]);
        row_of(p.out, index, p.width)[i] = value;
    }
}
#endif

#ifdef KERNEL_scatter_logits
KERNEL void scatter_logits(uint3 group: SV_GroupID) {
    if (group.x >= p.step.header.outputs) return;
    float* out = row_of(p.out, group.x, p.vocabulary);
    for (int token = thread(); token < p.vocabulary; token += THREADS) store_in_workgroup(out + token, p.unlisted);
    memory_barrier();
    for (int i = thread(); i < p.listed; i += THREADS) {
        const int64_t token = i + p.offsets[i];
        if (0 <= token && token < p.vocabulary) store_in_workgroup(out + token, row_of(p.x, group.x, p.listed)[i]);
    }
}
#endif

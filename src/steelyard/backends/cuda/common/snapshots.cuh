// The slots to which a span writes its recurrent state: its own, a snapshot, and those that draft tokens roll back to.
#pragma once
#include "common/primitives.cuh"

// The slot that gets a snapshot of the state after a row of the step, or -1. See step_table.py.
DEVICE int slot_after(const StepView& step, int row) { return ((const int*)(step.rows + num_rows(step)))[1 + row]; }

// Calls keep(slot, rows) for each slot that gets the state after so many of the span's rows. The slot that the span
// started from comes last, so every call can still read it.
template <class Keep>
DEVICE void each_kept_state(const StepView& step, const SpanEntry& span, Keep keep) {
    int source_rows = 0;
    auto visit = [&](int slot, int rows) {
        if (slot == span.source_slot)
            source_rows = rows;
        else
            keep(slot, rows);
    };
    visit(span.own_slot, span.rows);
    int rows = 1;
#pragma unroll 1
    for (; rows < span.rows && slot_after(step, span.first_row + rows - 1) >= 0; rows++)
        visit(slot_after(step, span.first_row + rows - 1), rows);
    if (span.snapshot_rows >= rows) visit(span.snapshot_slot, span.snapshot_rows);
    if (source_rows) keep(span.source_slot, source_rows);
}

// The token of a row, for the kernels that look it up in a table.
#pragma once
#include "common/primitives.cuh"

// A carried token is among the `last` step's results. If it lacks its stamps there, the row has none, and gets -1.
DEVICE int token_of_row(const StepView& step, const ResultEntry* last, int row) {
    const int token = step.rows[row].token;
    if (token >= 0) return token;
    const ResultEntry& carried = last[-1 - token];
    const SpanEntry span = step.spans[step.rows[row].span];
    return carried.step == span.carried_step && carried.owner == span.carried_owner ? carried.token : -1;
}

// The token of a row, for the kernels that look it up in a table.
#pragma once
#include "common/primitives.cuh"

// A carried token is among the `last` step's results. If it lacks its stamps there, the row has none, and gets -1.
// A draft token gets 0 instead, as on the host: it is only a guess, and a row of NaN could spoil the others.
DEVICE int token_of_row(const StepView& step, const ResultEntry* last, int row) {
    const int token = step.rows[row].token;
    if (token >= 0) return token;
    const ResultEntry& carried = last[-1 - token];
    const SpanEntry span = step.spans[step.rows[row].span];
    const bool is_stamped = carried.step == span.carried_step && carried.owner == span.carried_owner;
    return max(is_stamped ? carried.token : -1, row == span.first_row ? -1 : 0);
}

// A workgroup for each row. A carried token that lacks its stamps makes the row NaN, so that it samples no token.
#include "common/primitives.slang"

KERNEL void embed(uint3 group: SV_GroupID) {
    const int row = group.x;
    if (row >= p.step.header.rows) return;
    const int token = p.step.token_of_row(p.last, row);
    float* out = row_of(p.out, row, p.width);
    for (int i = thread(); i < p.width; i += THREADS)
        out[i] = token < 0 ? NOT_A_NUMBER : p.scale * p.table.at(max(token, 0) * p.width + i);
}

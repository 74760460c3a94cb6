// A workgroup for each row. A carried token that lacks its stamps makes the row NaN, so that it samples no token.
#include "formats/matrix.slang"

KERNEL void embed(uint3 workgroup: SV_GroupID) {
    const int row = workgroup.x;
    if (row >= p.step.header.rows) return;
    start_decoding(thread());
    const int token = p.step.token_of_row(p.last, row);
    const uint groups = p.width / GROUP;
    float* out = row_of(p.out, row, p.width);
    for (uint group = thread(); group < groups; group += THREADS) {
        const Group weights = Group(p.table, max(token, 0) * groups + group);
        [ForceUnroll] for (uint quad = 0; quad < GROUP / 4; quad++) {
            store4(out + group * GROUP + 4 * quad, token < 0 ? NOT_A_NUMBER : p.scale * weights.values(quad));
        }
    }
}

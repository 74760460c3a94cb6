// The kernels that move a piece of a stored matrix from staging into the layout of `matrix.slang`. They run once, so
// one of each serves every format. Threads stride over the piece.
#include "common/primitives.slang"

#ifdef KERNEL_repack_field
// Word `word` of a block's field of codes.
uint gather_codes(uint8_t* field, uint word) {
    const uint per_byte = 8 / p.bits;
    const uint span_shift = firstbitlow(p.span);
    const uint byte_shift = firstbitlow(per_byte);
    uint result = 0;
    for (uint quad = 0; quad < per_byte; quad++) {
        const uint4 weights = 4 * (word * per_byte + quad) + uint4(0, 2, 1, 3);
        const uint4 layers = weights >> span_shift;
        const uint4 at = (layers >> byte_shift << span_shift) + (weights & (p.span - 1));
        const uint4 bytes = uint4(field[at.x], field[at.y], field[at.z], field[at.w]);
        const uint4 codes = bytes >> (layers & (per_byte - 1)) * p.bits & ((1 << p.bits) - 1);
        result |= (codes.x | codes.y << 8 | codes.z << 16 | codes.w << 24) << quad * p.bits;
    }
    return result;
}

// A thread writes a word of codes, or a byte of a side field.
KERNEL void repack_field(uint3 thread: SV_DispatchThreadID) {
    for (uint index = thread.x; index < p.blocks * p.items; index += p.threads) {
        uint8_t* field = p.stored + index / p.items * p.block_bytes;
        if (p.span == 0)
            p.plane[index] = field[index % p.items];
        else
            ((uint*)p.plane)[index] = gather_codes(field, index % p.items);
    }
}
#endif

#ifdef KERNEL_transpose_piece
// The piece is [matrix][line][row], where a line is a column. Elements are of one 16-bit part, or of two.
KERNEL void transpose_piece(uint3 thread: SV_DispatchThreadID) {
    for (uint index = thread.x; index < p.matrices * p.rows * p.lines; index += p.threads) {
        const uint line = index % p.lines;
        const uint row = index / p.lines; // through all the matrices
        const uint from = (row / p.rows * p.lines + line) * p.rows + row % p.rows;
        const uint64_t to = uint64_t(row) * p.width + line;
        for (uint part = 0; part < p.parts; part++) p.result[to * p.parts + part] = p.stored[from * p.parts + part];
    }
}
#endif

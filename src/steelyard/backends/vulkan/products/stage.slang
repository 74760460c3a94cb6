// The kernels that write a product's input to scratch, in the form that it multiplies.
#include "formats/matrix.slang"

static uint* staged_row;

#ifdef KERNEL_stage_bytes
#include "products/operand.slang"

void put(uint column, float4 values) {
    const Quantized quantized = Quantized(column, values);
    staged_row[quantized.codes_at] = quantized.codes;
    if (quantized.has_factor) staged_row[quantized.factor_at] = asuint(quantized.factor);
}

// The grid is (row, part).
KERNEL void stage_bytes(uint3 workgroup: SV_GroupID) {
    const uint thread = ::thread();
    const uint64_t row = workgroup.x;
    if (row >= *p.live_rows) return;
    staged_row = p.staged + row * (COLUMNS / GROUP * GROUP_VECTORS * 4);
    put_part(p.x + row * COLUMNS, {}, workgroup.y * PART, thread);
}
#endif

#ifdef KERNEL_stage_halves
#include "products/operand.slang"

static float factor;
groupshared uint largest[THREADS / TEAM];

void put(uint column, float4 values) { storeAligned<8>((uint2*)staged_row + column / 4, four_halves(values * factor)); }

// One workgroup for each row, which it pads with zeros to `PITCH`. The row is scaled by a power of two that brings its
// largest value under 2^11, so no input can overflow a half, even if a rotation makes it 16 times larger.
KERNEL void stage_halves(uint3 workgroup: SV_GroupID) {
    const uint thread = ::thread();
    const uint64_t row = workgroup.x * p.rows_per_token + workgroup.y;
    if (workgroup.x >= *p.live_rows) return;
    float* x = p.x + row * COLUMNS;
    uint top = asuint(1e-30);
    [unroll] for (uint first = 0; first < COLUMNS; first += 4 * THREADS) {
        top = max(top, largest_magnitude(load4(x + min(first + 4 * thread, COLUMNS - 4))));
    }
    top = team_max<TEAM>(top);
    if (thread % TEAM == 0) largest[thread / TEAM] = top;
    barrier();
    for (uint team = 0; team < THREADS / TEAM; team++) top = max(top, largest[team]);

    const uint exponent = (top >> 23) - 10;
    factor = asfloat((254 - exponent) << 23);
    if (thread == 0) p.scales[row] = asfloat(exponent << 23);
    staged_row = p.staged + row * (PITCH / 2);
    for (uint first = 0; first < COLUMNS; first += PART) put_part(x, {}, first, thread);
    for (uint word = COLUMNS / 2 + thread; word < PITCH / 2; word += THREADS) staged_row[word] = 0;
}
#endif

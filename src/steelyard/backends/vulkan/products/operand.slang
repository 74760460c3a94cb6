// A product's input, on its way from float32 to the form that the weights multiply.
//
// The includer defines `COLUMNS`, and `put(column, values)`, which takes four of them. A norm's scale and a format's
// Hadamard rotation are applied first.
#pragma once
#include "formats/matrix.slang"
#include "common/team.slang"

// A team takes a span of columns, and each of its lanes a quad from every 32 of them.
static const uint SPAN_QUADS = ROTATION > 32 ? ROTATION / 32 : 1;
static const uint ALL_SPANS = 4 * THREADS * SPAN_QUADS;
static const uint SPANS_IN_ROW = (COLUMNS + ALL_SPANS - 1) / ALL_SPANS;
static const uint SPANS = SPANS_IN_ROW * SPAN_QUADS < 8 ? SPANS_IN_ROW : 8 / SPAN_QUADS; // a team's, in a part
static const uint PART = SPANS * ALL_SPANS; // the columns that a workgroup loads at once

// Its bits order as its size does, with NaN above all.
uint largest_magnitude(float4 values) {
    const uint4 bits = asuint(values) & 0x7FFFFFFF;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

int dot_bytes(uint a, uint b, int sum) {
#if INTEGER_DOT
    return dot4add_i8packed(a, b, sum);
#else
    const int4 products = (int4(a << uint4(0, 8, 16, 24)) >> 24) * (int4(b << uint4(0, 8, 16, 24)) >> 24);
    return sum + products.x + products.y + products.z + products.w;
#endif
}

#if ROTATION
static const uint SIGNS[8] = {ROTATION_SIGNS};

void rotate(inout float4 quads[SPAN_QUADS], uint lane) {
    [ForceUnroll] for (uint i = 0; i < SPAN_QUADS; i++) {
        const uint4 negated = SIGNS[i] >> (4 * lane + uint4(0, 1, 2, 3)) << 31;
        float4 v = asfloat(asuint(quads[i]) ^ negated) * rsqrt(float(ROTATION));
        v = v.xxzz + float4(1, -1, 1, -1) * v.yyww;
        v = v.xyxy + float4(1, 1, -1, -1) * v.zwzw;
        [ForceUnroll] for (uint bit = 1; bit < TEAM; bit *= 2) v = of_partner(v, bit) + ((lane & bit) == 0 ? v : -v);
        quads[i] = v;
    }
    [ForceUnroll] for (uint bit = 1; bit < SPAN_QUADS; bit *= 2) {
        const float4 before[SPAN_QUADS] = quads;
        [ForceUnroll] for (uint i = 0; i < SPAN_QUADS; i++) {
            quads[i] = before[i ^ bit] + ((i & bit) == 0 ? before[i] : -before[i]);
        }
    }
}
#endif

#if NORMALIZES
float4 norm_scale(Norm norm, uint column) {
    norm.scale.type = NORM_TYPE; // a constant, so that no branch stands between the loads
    return norm.weight4(column);
}
#endif

// Puts the `PART` of a row that starts at a column. Gives the sum of the squares of the values that this thread read.
float put_part(float* row, Norm norm, uint first, uint thread) {
    const uint lane = thread % TEAM;
    first += thread / TEAM * 32 * SPAN_QUADS + 4 * lane;
    float4 quads[SPANS][SPAN_QUADS];
    float squares = 0;
    [ForceUnroll] for (uint span = 0; span < SPANS; span++) {
        [ForceUnroll] for (uint i = 0; i < SPAN_QUADS; i++) {
            const uint column = first + span * ALL_SPANS + 32 * i;
            const float4 values = load4(row + min(column, COLUMNS - 4));
            squares += column < COLUMNS ? dot(values, values) : 0;
            quads[span][i] = values;
#if NORMALIZES
            quads[span][i] *= norm_scale(norm, min(column, COLUMNS - 4));
#endif
        }
    }
    [ForceUnroll] for (uint span = 0; span < SPANS; span++) {
        if (first + span * ALL_SPANS >= COLUMNS) continue;
#if ROTATION
        rotate(quads[span], lane);
#endif
        [ForceUnroll] for (uint i = 0; i < SPAN_QUADS; i++) put(first + span * ALL_SPANS + 32 * i, quads[span][i]);
    }
    return squares;
}

// In the form for `matvec`, a group of columns is `GROUP_VECTORS` of uint4. For floats they are the values. Otherwise
// two hold signed bytes, in the order of a matrix's quads, and the third has a scale and a sum for each of the two.
static const uint GROUP_VECTORS = FORMAT == FLOATS ? 2 : 3;

// One lane's share of 16 columns in that form.
struct Quantized {
    uint codes;
    uint codes_at; // in words
    float factor;  // the first lane's is the scale, and the second's the sum
    uint factor_at;
    bool has_factor;

    __init(uint column, float4 values) {
        const uint lane = column / 4 % 4;
        const float top = asfloat(max(team_max<4>(largest_magnitude(values)), asuint(1e-30)));
        const uint4 bytes = asuint(values * (127 / top) + 0x1.8p23) & 255; // the sum rounds to an integer
        codes = bytes.x | bytes.z << 8 | bytes.y << 16 | bytes.w << 24;
        const float sum = team_sum<4>(dot_bytes(codes, EACH_BYTE, 0));
        factor = top / 127 * (lane == 0 ? 1 : sum);
        codes_at = column / 32 * 12 + column / 4 % 8;
        factor_at = column / 32 * 12 + 8 + column / 16 % 2 + 2 * lane;
        has_factor = lane < 2;
    }
};

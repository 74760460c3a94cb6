// RoPE, and the store into the KV cache. The grid is (head, row), with q's heads first, then k's, then v's. A thread
// has one pair of channels, which RoPE turns together.
#include "common/kv_cache.slang"

groupshared float head_values[KEY_SIZE];

// The cosine and the sine. Vulkan promises those only between -pi and pi, so whole turns are first taken off, in two
// parts, of which the larger is exact.
float2 turn_by(float angle) {
    const float turns = round(angle * 0.15915494309);
    precise float left = angle - turns * 6.28125;
    precise float within = left - turns * 0.0019353071796;
    return float2(cos(within), sin(within));
}

float2 turn_of(RowEntry row, uint pair) {
    RopeFactors factors = p.rope.factors;
    const bool has_long = uint64_t(p.rope.long_factors.frequencies) != 0;
    if (has_long && p.step.spans[row.span].long_rope != 0) factors = p.rope.long_factors;
    precise float frequency = factors.frequencies[pair] / factors.divisors.at_or(pair, 1);
    return p.rope.magnitude * turn_by(row.position * frequency);
}

float2 unit_rms(float2 x, uint size, float eps) { return x * rsqrt(workgroup_sum(dot(x, x)) / size + eps); }

// Moves the head from shared memory to its place in a plane.
void store_head(uint8_t* plane, uint size, uint place) {
    const uint octet = thread();
    if (8 * octet >= size) return;
    Octet values;
    [ForceUnroll] for (uint i = 0; i < 4; i++) {
        values.low[i] = head_values[8 * octet + i];
        values.high[i] = head_values[8 * octet + 4 + i];
    }
    uint peak = 0;  // as an integer, NaN is the largest
#ifdef CACHE_INT8
    for (uint i = 0; i < 32; i++) peak = max(peak, asuint(head_values[min(octet / 4 * 32 + i, size - 1)]) & 0x7fffffff);
#endif
    store_octet(plane, size, octet, place, values, asfloat(peak));
}

KERNEL void rope_and_cache(uint3 group: SV_GroupID) {
    if (group.y >= p.step.header.rows) return;
    const RowEntry row = p.step.rows[group.y];
    const bool is_q = group.x < p.query_heads;
    const bool is_v = group.x >= p.query_heads + p.cache.heads;
    const uint head = group.x - (is_q ? 0 : p.query_heads) - (is_v ? p.cache.heads : 0);
    const uint size = is_v ? VALUE_SIZE : KEY_SIZE;
    float* x = row_of(is_q ? p.q : is_v ? p.v : p.k, group.y * (is_q ? p.query_heads : p.cache.heads) + head, size);

    const bool live = thread() < size / 2;
    const uint pair = min(thread(), size / 2 - 1);
    const bool turns = !is_v && pair < p.rope.pairs;
    const uint2 channels = turns && p.rope.interleaved == 0 ? uint2(pair, pair + p.rope.pairs) : 2 * pair + uint2(0, 1);
    float2 values = 0;
    if (live) values = float2(x[channels.x], x[channels.y]);
    float2 turn = float2(1, 0);
    if (turns) turn = turn_of(row, pair);
    uint page = 0;
    if (!is_q) page = p.cache.block_table(p.step, row)[row.position / PAGE];

    Norm norm = p.k_norm;
    if (is_q) norm = p.q_norm;
    if (is_v) {
        if (NORMS_VALUES != 0) values = unit_rms(values, size, p.v_eps);
    } else {
        if (norm.scale.present) {
            const float2 weights = float2(norm.weight(channels.x), norm.weight(channels.y));
            values = weights * unit_rms(values, size, norm.eps);
        }
        values = float2(values.x * turn.x - values.y * turn.y, values.y * turn.x + values.x * turn.y);
        if (NORMS_LATE != 0) values = unit_rms(values, size, p.late_eps);
    }

    if (is_q) {
        if (live) x[channels.x] = values.x;
        if (live) x[channels.y] = values.y;
        return;
    }
    if (live) head_values[channels.x] = values.x;
    if (live) head_values[channels.y] = values.y;
    barrier();
    const Page planes = p.cache.page(page, head);
    store_head(is_v ? planes.values : planes.keys, size, row.position % PAGE);
}
